"""Counts the runs of words that several conversations share, one length at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clm_engine.mining.corpus import BREAK, Corpus, Ints

MAX_WORDS = 32
"""Longer phrases are grown from a run of this length."""
ORDERS = 5
"""Runs up to this length say how predictable their last word is."""

_WORTH_IF_COPIED = np.array([1.0, 0.7, 0.25], dtype=np.float32)


@dataclass
class Repeats:
    run_ids: Ints
    """[n - 1, position]: the run of n words that ends there, or 0 if it does not recur."""
    lead: NDArray[np.float32]
    """By run id: its frequency over that of the most frequent run with another last word."""
    fresh: NDArray[np.float32]
    """By run id: how much of its last word the conversation's own text does not already give."""
    frequency: NDArray[np.float32]
    """By run id."""
    starts: Ints
    lengths: Ints
    counts: Ints
    """These three list the runs that cannot be made longer without losing an occurrence."""


@dataclass
class _Level:
    """The recurring runs of one length."""

    starts: Ints
    ids: Ints
    """For each start."""
    counts: Ints
    first: Ints
    """For each id, one start."""
    parents: Ints
    """For each id, the id of the run without its last word."""


def find_repeats(
    corpus: Corpus, usable: NDArray[np.bool_], min_conversations: int, step: Callable[[float], None]
) -> Repeats:
    """Only runs of `usable` positions count. A run recurs only if its beginning does."""
    words = np.where(usable, corpus.words, np.int32(BREAK))
    run_ids = np.zeros((ORDERS, len(words)), dtype=np.int32)
    lead, fresh, frequency = [np.zeros(1)], [np.ones(1)], [np.zeros(1)]
    maximal: list[NDArray[np.integer]] = [np.empty((3, 0), dtype=np.int32)]
    starts = np.flatnonzero(words).astype(np.int32)
    level = _lengthen(corpus, words, starts, np.zeros_like(starts), 1, min_conversations)
    for length in range(1, MAX_WORDS + 1):
        if not len(level.starts):
            break
        if length <= ORDERS:
            ends = level.starts + (length - 1)
            run_ids[length - 1, ends] = level.ids + sum(map(len, lead))
            lead.append(_lead(level))
            worth = _WORTH_IF_COPIED[corpus.copied[ends]]
            fresh.append(np.bincount(level.ids, worth) / level.counts)
            frequency.append(level.counts.astype(np.float64))
        longer = _lengthen(corpus, words, level.starts, level.ids, length + 1, min_conversations)
        keep = ~_same_word_before(level, words)
        if length < MAX_WORDS:
            keep[longer.parents[longer.counts == level.counts[longer.parents]]] = False
        lengths = np.full(np.count_nonzero(keep), length)
        maximal.append(np.stack([level.first[keep], lengths, level.counts[keep]]))
        level = longer
        step(length / MAX_WORDS)
    starts, lengths, counts = np.concatenate(maximal, axis=1).astype(np.int32)
    return Repeats(
        run_ids=run_ids,
        lead=np.concatenate(lead, dtype=np.float32),
        fresh=np.concatenate(fresh, dtype=np.float32),
        frequency=np.concatenate(frequency, dtype=np.float32),
        starts=starts,
        lengths=lengths,
        counts=counts,
    )


def _lengthen(
    corpus: Corpus, words: Ints, starts: Ints, ids: Ints, length: int, min_conversations: int
) -> _Level:
    last = words[starts + (length - 1)]
    inside = last != BREAK
    keys = ids[inside].astype(np.int64) << 32 | last[inside]
    # Stable, so that the starts of one run ascend and its conversations lie together.
    order = np.argsort(keys, kind="stable")
    keys, starts = keys[order], starts[inside][order]
    opens_run = np.diff(keys, prepend=-1) != 0
    runs = np.cumsum(opens_run, dtype=np.int32) - 1
    opens_conversation = opens_run | (np.diff(corpus.conversation[starts], prepend=-1) != 0)
    recurs = np.bincount(runs[opens_conversation]) >= min_conversations
    counts = np.bincount(runs)[recurs].astype(np.int32)
    return _Level(
        starts=starts[recurs[runs]],
        ids=np.repeat(np.arange(len(counts), dtype=np.int32), counts),
        counts=counts,
        first=starts[opens_run][recurs],
        parents=(keys[opens_run][recurs] >> 32).astype(np.int32),
    )


def _lead(level: _Level) -> NDArray[np.float64]:
    most = np.zeros(level.parents[-1] + 1, dtype=np.int32)
    np.maximum.at(most, level.parents, level.counts)
    return np.divide(level.counts, most[level.parents], dtype=np.float64)


def _same_word_before(level: _Level, words: Ints) -> NDArray[np.bool_]:
    before = words[level.starts - 1]
    groups = np.cumsum(level.counts) - level.counts
    lowest = np.minimum.reduceat(before, groups)
    same: NDArray[np.bool_] = (lowest == np.maximum.reduceat(before, groups)) & (lowest != BREAK)
    return same
