"""A decaying count of each prefix's uses, which outlives its place in the cache."""

import math
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from clm_engine.cache.reuse import ReuseOdds

DEFAULT_DECAY = 3600.0
"""Seconds."""
REMEMBERED_CAPACITIES = 32
MOST_REMEMBERED = 131_072
"""Or twice the capacity, if that is more."""

_BAND_EDGES = (1.5, 2.5, 4.5, 8.5, 32.0)
_LEVELS = len(_BAND_EDGES) + 1
# A known entry is banded by its heat. A new one has no heat to tell it from other new ones, so it
# is banded by that of the entry that it continues: a conversation, or a busy system prompt.
_RESEMBLES = [*[0] * _LEVELS, 0, *range(_LEVELS, 2 * _LEVELS - 1)]


@dataclass(eq=False, slots=True, kw_only=True)
class Heated:
    name: int | None = None
    """Of the prefix that it ends. Without one, it is not remembered once it is evicted."""
    heat: float = 0.0
    """As of `used`. Zero until its first use."""
    used: float = 0.0
    decay: float = DEFAULT_DECAY
    band: int = 0
    epoch: int = 0

    def heat_at(self, now: float) -> float:
        return _faded(self.heat, now - self.used, self.decay)


class HeatHistory:
    def __init__(self, capacity: int) -> None:
        horizon = min(REMEMBERED_CAPACITIES * capacity, max(MOST_REMEMBERED, 2 * capacity))
        self.odds = ReuseOdds(_RESEMBLES, capacity, horizon)
        # Heat, time, decay, band and epoch, oldest first. The garbage collector skips plain tuples.
        self._last_uses: OrderedDict[int, tuple[float, float, float, int, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._last_uses)

    def use(self, path: Sequence[Heated], now: float, decay: float) -> None:
        """Count one use of each entry of a prefix."""
        last_uses, epoch = self._last_uses, self.odds.epoch
        reused: list[tuple[int, int]] = []
        watched: list[int] = []
        added = level = 0
        for entry in path:
            added += not entry.heat
            name = entry.name
            if name is not None and (last := last_uses.pop(name, None)):
                entry.heat, entry.used, entry.decay = last[:3]
                reused.append(last[3:])
            if entry.heat:
                entry.heat = 1 + _faded(entry.heat, now - entry.used, entry.decay)
                level = bisect_right(_BAND_EDGES, entry.heat)
                entry.band = _LEVELS + level
            else:
                entry.heat, entry.band = 1.0, level
            entry.used, entry.decay, entry.epoch = now, decay, epoch
            if name is not None:
                last_uses[name] = (entry.heat, now, decay, entry.band, epoch)
                watched.append(entry.band)
        for (band, since), count in Counter(reused).items():
            self.odds.note_reuse(band, since, count)
        for band, count in Counter(watched).items():
            self.odds.watch(band, count)
        self.odds.advance(added)
        oldest = self.odds.epoch - self.odds.horizon
        while last_uses and next(iter(last_uses.values()))[4] <= oldest:
            last_uses.popitem(last=False)


def _faded(heat: float, seconds: float, decay: float) -> float:
    return heat * math.exp(-max(seconds, 0) / decay)
