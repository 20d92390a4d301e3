"""Approved patterns as token sequences."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from clm_engine.protocol import Pattern
from clm_engine.suffix.template import Template, TemplateError, parse

logger = logging.getLogger(__name__)

PLACEHOLDER = -1
"""Stands in a phrase's tokens for a whole value."""
MAX_VALUE_TOKENS = 64

# An opening shorter than this ("The", "I am", one Chinese character) says nothing yet.
_BEGUN_TOKENS = 3
_BEGUN_BYTES = 12
_SENTENCE_ENDS = tuple(".!?>。！？")


@dataclass(frozen=True, slots=True)
class Phrase:
    """One way in which a variant is tokenised."""

    pattern: Pattern
    variant: int
    tokens: tuple[int, ...]
    after_space: bool
    closes_sentence: bool
    begun_at: int
    """How many of the tokens a reply must match to have begun the phrase."""


def tokenize_patterns(patterns: Sequence[Pattern], tokenizer: Tokenizer) -> list[Phrase]:
    """Each variant twice, since a space before a word changes its tokens."""
    forms = [
        (pattern, variant, after_space, _literals(template, after_space))
        for pattern in patterns
        for variant, template in _templates(pattern)
        for after_space in (False, True)
        if not after_space or template.literals[0][:1].strip()
    ]
    # One at a time: the batch call wakes a thread pool that competes with the model's threads.
    encodings = {
        literal: tokenizer.encode(literal, add_special_tokens=False)
        for literal in {literal for form in forms for literal in form[-1]}
    }
    phrases = []
    for pattern, variant, after_space, literals in forms:
        tokens: list[int] = []
        begun_at = size = 0
        for literal in literals:
            encoding = encodings[literal]
            for count, (_, end) in enumerate(() if begun_at else encoding.offsets, len(tokens) + 1):
                if count >= _BEGUN_TOKENS and size + len(literal[:end].encode()) >= _BEGUN_BYTES:
                    begun_at = count
                    break
            size += len(literal.encode())
            tokens += [*encoding.ids, PLACEHOLDER]
        tokens.pop()
        closes = literals[-1].endswith(_SENTENCE_ENDS)
        begun_at = begun_at or len(tokens)
        phrases.append(Phrase(pattern, variant, tuple(tokens), after_space, closes, begun_at))
    return phrases


def _templates(pattern: Pattern) -> Iterator[tuple[int, Template]]:
    for variant, text in enumerate(pattern.texts):
        try:
            yield variant, parse(text)
        except TemplateError as error:
            # One bad pattern must not take down a worker that serves every tenant.
            logger.warning("Pattern %s is left out: %s", pattern.id, error)


def _literals(template: Template, after_space: bool) -> list[str]:
    """Literals with a placeholder between each two. Only the last can be empty."""
    *before_values, last = template.literals
    # The space before a value is part of the value's first token.
    literals = [kept for literal in before_values if (kept := literal.removesuffix(" "))]
    literals.append(last)
    if after_space:
        literals[0] = " " + literals[0]
    return literals
