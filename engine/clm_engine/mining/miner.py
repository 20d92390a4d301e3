"""Finds the phrases of a log that are most worth approving."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from clm_engine.mining.candidates import EXAMPLES, Candidate, Example, spell_out
from clm_engine.mining.corpus import Corpus
from clm_engine.mining.growth import Grower, Span
from clm_engine.mining.logs import Conversation
from clm_engine.mining.naming import suggest_id
from clm_engine.mining.personal_data import personal_data_flags
from clm_engine.mining.repeats import find_repeats
from clm_engine.mining.selection import Coverage, select
from clm_engine.mining.wording import Wordings, wording_of
from clm_engine.protocol import Pattern
from clm_engine.suffix.template import Template, TemplateError, parse

__all__ = ["Candidate", "Example", "Limits", "mine"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_patterns: int = 1000
    max_tokens: int = 20_000
    """Of fixed text in all candidates, variants included."""
    max_variants: int = 5
    """Wordings of a candidate beside its text."""
    min_conversations: int = 3
    min_tokens: int = 3

    def __post_init__(self) -> None:
        least = {"max_variants": 0, "min_conversations": 2, "min_tokens": 2}
        for name, value in vars(self).items():
            if value < least.get(name, 1):
                raise ValueError(f"{name} must be at least {least.get(name, 1)}.")


@dataclass(frozen=True)
class _Found:
    span: Span
    template: Template
    examples: list[Example]
    tokens: int
    saving: float


def mine(
    conversations: Sequence[Conversation],
    tokenizer: Tokenizer,
    approved: Sequence[Pattern] = (),
    excluded: Iterable[str] = (),
    limits: Limits | None = None,
    progress: Callable[[float], None] | None = None,
) -> list[Candidate]:
    """Candidates, the greatest saving first. The same input gives the same result.

    `excluded` holds pattern texts that must not come back, such as rejected ones. `progress` is
    called with the share that is done; an exception from it stops the work.
    """
    limits = limits or Limits()
    report = progress or (lambda share: None)
    corpus = Corpus(conversations, tokenizer, lambda share: report(0.4 * share))
    banned = [parse(text) for text in excluded]
    usable = _outside(corpus, banned)
    repeats = find_repeats(
        corpus, usable, limits.min_conversations, lambda share: report(0.4 + 0.2 * share)
    )
    coverage = Coverage(corpus, repeats)
    known = [parse(text) for pattern in approved for text in pattern.texts]
    for template in (*known, *banned):
        for literal in template.literals:
            coverage.cover_words(corpus.known_words(literal))
    queue = _Queue(corpus, tokenizer, limits, banned)
    for span in select(corpus, repeats, coverage, Grower(corpus, usable, limits.min_conversations)):
        saving = coverage.saving(*span.positions(), len(span.starts))
        if saving >= 1 and queue.offer(span, saving):
            coverage.cover(*span.positions())
            report(0.6 + 0.4 * queue.fullness)
        if queue.is_full:
            break
    candidates = queue.candidates({pattern.id for pattern in approved})
    report(1.0)
    return candidates


def _outside(corpus: Corpus, templates: list[Template]) -> NDArray[np.bool_]:
    usable = np.ones(len(corpus.words), dtype=np.bool_)
    for template in templates:
        if not template.placeholders:
            words = corpus.known_words(template.literals[0])
            usable[corpus.find(words)[:, None] + np.arange(len(words))] = False
    return usable


class _Queue:
    """Groups spans into patterns and keeps them within the limits."""

    def __init__(
        self, corpus: Corpus, tokenizer: Tokenizer, limits: Limits, banned: list[Template]
    ) -> None:
        self._corpus = corpus
        self._tokenizer = tokenizer
        self._limits = limits
        self._banned = Wordings()
        for template in banned:
            self._banned.add(wording_of(template))
        self._leaders = Wordings()
        self._groups: list[list[_Found]] = []
        self._tokens = 0
        self._refused = 0

    @property
    def fullness(self) -> float:
        return max(
            self._tokens / self._limits.max_tokens, len(self._groups) / self._limits.max_patterns
        )

    @property
    def is_full(self) -> bool:
        return self._refused > 200

    def offer(self, span: Span, saving: float) -> bool:
        template, examples = spell_out(self._corpus, span)
        try:
            parse(template.text)
        except TemplateError:
            return False
        tokens = sum(
            len(self._tokenizer.encode(l.removesuffix(" "), add_special_tokens=False))
            for l in template.literals
        )
        wording = wording_of(template)
        if tokens < self._limits.min_tokens or self._banned.has_recut_of(wording):
            return False
        group = next(
            (
                self._groups[i]
                for i in self._leaders.variants_of(wording)
                if len(self._groups[i]) <= self._limits.max_variants
            ),
            None,
        )
        if self._tokens + tokens > self._limits.max_tokens or (
            group is None and len(self._groups) == self._limits.max_patterns
        ):
            self._refused += 1
            return False
        if group is None:
            self._groups.append(group := [])
            self._leaders.add(wording)
        group.append(_Found(span, template, examples, tokens, saving))
        self._tokens += tokens
        return True

    def candidates(self, taken: set[str]) -> list[Candidate]:
        candidates = []
        for group in sorted(self._groups, key=lambda group: -sum(f.saving for f in group)):
            first, *others = group
            starts = np.unique(np.concatenate([found.span.starts[:, 0] for found in group]))
            candidate = Candidate(
                id=suggest_id(first.template.text, taken),
                text=first.template.text,
                variants=tuple(found.template.text for found in others),
                tokens=sum(found.tokens for found in group),
                occurrences=len(starts),
                conversations=self._corpus.count_conversations(starts),
                passes_saved=round(sum(found.saving for found in group), 1),
                examples=tuple(e for found in group for e in found.examples)[:EXAMPLES],
                personal_data=personal_data_flags("\n".join(f.template.text for f in group)),
            )
            taken.add(candidate.id)
            candidates.append(candidate)
        return candidates
