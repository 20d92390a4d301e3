"""The description of one forward pass, in integers only."""

from collections.abc import Sequence
from dataclasses import dataclass, field

PAGE_TOKENS = 32


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence: a prefill chunk, a decode step or a draft check."""

    tokens: Sequence[int]
    start: int
    """The position of the first token. The KV of earlier positions is already in `pages`."""
    pages: Sequence[int]
    """The page table. It covers at least the positions up to `end`."""
    logit_rows: int
    """How many of the last tokens need logits."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class Batch:
    spans: list[Span]
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, target) pages, copied in this order before anything is computed."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def kv_slots(pages: Sequence[int], start: int, end: int) -> list[int]:
    """The pool slots that hold positions `start` to `end` of a page table."""
    return [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(start, end)]
