"""Chooses the phrases that save the most passes beyond those already chosen."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from clm_engine.mining.corpus import Corpus, Ints
from clm_engine.mining.growth import Grower, Span
from clm_engine.mining.repeats import ORDERS, Repeats

_MAX_RUNS = 60_000
_TRUST = np.array([0.0, 0.5, 0.8, 0.95, 1.0], dtype=np.float32)[:, None]
_ORDER = np.arange(ORDERS)[:, None]
_DISCOUNT = 1.0
_OVERHEAD = 20
_SHARP = 2.0
_SPREAD = 0.0


class Coverage:
    """Which runs of words the chosen phrases contain.

    The drafter enters a phrase anywhere, so a phrase also serves every reply that shares a few
    words with it, and a second phrase earns nothing for those words.
    """

    def __init__(self, corpus: Corpus, repeats: Repeats) -> None:
        self._corpus = corpus
        self._repeats = repeats
        self._covered = np.zeros(len(repeats.lead), dtype=np.bool_)
        self._lead = repeats.lead**_SHARP

    def _runs(self, positions: Ints, offsets: Ints) -> Ints:
        return np.where(offsets >= _ORDER, self._repeats.run_ids[:, positions], np.int32(0))

    def cover(self, positions: Ints, offsets: Ints) -> None:
        self._covered[self._runs(positions, offsets)] = True
        self._covered[0] = False

    def cover_words(self, words: list[int]) -> None:
        """The same for a text that may not occur in the log as a whole."""
        for start in range(len(words)):
            for length in range(min(ORDERS, len(words) - start), 0, -1):
                if len(found := self._corpus.find(words[start : start + length])):
                    offsets = np.arange(length, dtype=np.int32)
                    self.cover(found[0] + offsets, offsets)
                    break

    def clear(self) -> NDArray[np.bool_]:
        return self._covered

    def saving(self, positions: Ints, offsets: Ints, count: float) -> float:
        """Passes saved in `count` occurrences."""
        runs = self._runs(positions, offsets)
        covered = self._covered[runs]
        chances = self._lead[runs] * _TRUST
        gained = chances.max(axis=0) - (chances * covered).max(axis=0)
        costs = self._corpus.token_costs[self._corpus.words[positions]]
        # A word's first token gives the rest away, more surely when the word was expected.
        saved = gained * np.minimum(costs, 1) + np.maximum(costs - 1, 0) * (
            gained * 0.5 + 0.25 * ~covered[0] + 0.25 * ~covered[1]
        )
        longest = runs[np.minimum(offsets, ORDERS - 1), np.arange(len(offsets))]
        saved *= self._repeats.fresh[longest]
        if _SPREAD:
            third = runs[np.minimum(offsets, 2), np.arange(len(offsets))]
            saved *= (np.maximum(self._repeats.frequency[third], count) / count) ** _SPREAD
        return float(saved.sum()) * count


def select(corpus: Corpus, repeats: Repeats, coverage: Coverage, grower: Grower) -> Iterator[Span]:
    """Best first. The caller covers each span that it keeps before it asks for the next.

    A saving only falls as more is covered, so only the top of the heap is ever worked out again.
    """
    sums = np.concatenate([[0], np.cumsum(corpus.token_costs[corpus.words], dtype=np.float64)])
    tokens = sums[repeats.starts + repeats.lengths] - sums[repeats.starts]
    costs = tokens + _OVERHEAD
    bounds = (tokens - 1) * (repeats.counts - _DISCOUNT) / costs * (1 + 10 * _SPREAD)
    best = np.argsort(-bounds, kind="stable")[:_MAX_RUNS]
    heap = [(-float(bounds[index]), int(index)) for index in best if tokens[index] >= 2]
    while heap:
        _, index = heapq.heappop(heap)
        offsets = np.arange(repeats.lengths[index], dtype=np.int32)
        positions = repeats.starts[index] + offsets
        saving = coverage.saving(positions, offsets, repeats.counts[index] - _DISCOUNT)
        if saving < 1:
            continue
        merit = saving / costs[index]
        if heap and merit < -heap[0][0] * 0.95:
            heapq.heappush(heap, (-merit, index))
            continue
        starts = corpus.find(corpus.words[positions].tolist())
        yield grower.grow(Span(starts[:, None], (len(offsets),)))
