"""Learns from the traffic what an entry of each band and age is worth keeping for.

Age is counted in entries added to the cache, so nothing here depends on the rate of requests.
It is kept in epochs, each a fixed number of additions.
"""

import numpy as np

EPOCHS_IN_CAPACITY = 16
MEMORY_EPOCHS = 256
"""Older observations fade with this time constant."""
PRIOR_STEP = 1.25
PRIOR_USES = 0.25
"""The prior weighs as much as watching this share of the capacity."""


class ReuseOdds:
    def __init__(self, resembles: list[int], capacity: int, horizon: int) -> None:
        """Until there is evidence, a band counts as a little better than the earlier one that it
        `resembles`. An entry is watched for `horizon` additions."""
        self._resembles = resembles
        self._epoch_size = max(capacity // EPOCHS_IN_CAPACITY, 1)
        self.horizon = epochs = max(horizon // self._epoch_size, 2)
        """In epochs."""
        self.epoch = self._added = 0
        # Spans of age that widen by about 40% each, so that old ages have enough evidence too.
        self._starts = np.unique(np.geomspace(1, epochs, 20).astype(int)) - 1
        self._widths = np.diff(self._starts, append=epochs)
        self._span_of: list[int] = np.repeat(range(len(self._starts)), self._widths).tolist()
        self._waiting = np.zeros((len(resembles), epochs))
        """Entries not used since, by band and by the epoch of their last use, in a ring."""
        self._reuses = np.zeros((len(resembles), len(self._starts)))
        self._exposure = np.zeros_like(self._reuses)
        """Epochs that entries spent waiting in each span of age."""
        self._prior_exposure = max(PRIOR_USES * capacity, 64) * self._widths
        self._worth = self._fit()

    def watch(self, band: int, count: int) -> None:
        self._waiting[band, self.epoch % self.horizon] += count

    def note_reuse(self, band: int, epoch: int, count: int) -> None:
        """Of entries watched since `epoch`, whether or not they were still cached."""
        self._waiting[band, epoch % self.horizon] -= count
        self._reuses[band, self._span_of[self.epoch - epoch]] += count

    def worth(self, band: int, epoch: int) -> float:
        """Hits to expect for each epoch of room that the entry takes from now on."""
        age = self.epoch - epoch
        return self._worth[band][self._span_of[age]] if age < self.horizon else 0.0

    def advance(self, added: int) -> None:
        epochs, self._added = divmod(self._added + added, self._epoch_size)
        for _ in range(epochs):
            by_age = self._waiting[:, (self.epoch - np.arange(self.horizon)) % self.horizon]
            self._exposure += np.add.reduceat(by_age, self._starts, axis=1)
            self._exposure *= 1 - 1 / MEMORY_EPOCHS
            self._reuses *= 1 - 1 / MEMORY_EPOCHS
            self.epoch += 1
            self._waiting[:, self.epoch % self.horizon] = 0
        if epochs:
            self._worth = self._fit()

    def _fit(self) -> list[list[float]]:
        """For each band and age, the best ratio of hits to room over any further stay."""
        exposure = self._exposure + self._reuses / 2 + self._prior_exposure
        rate = np.empty_like(exposure)
        rate[0] = 0.1 / (self._starts + EPOCHS_IN_CAPACITY)
        for band, earlier in enumerate(self._resembles):
            expected = rate[earlier] * PRIOR_STEP * self._prior_exposure
            rate[band] = (self._reuses[band] + expected) / exposure[band]
        # Capped, so that the chance to be still waiting stays within a float's range.
        fading = np.minimum(rate * self._widths, 20)
        still_waiting = np.exp(fading - np.cumsum(fading, axis=1))
        hits = still_waiting * -np.expm1(-fading)
        ahead = np.triu(np.ones((len(self._widths),) * 2))
        total_hits = np.cumsum(hits[:, None, :] * ahead, axis=2)
        total_room = np.cumsum((hits / rate)[:, None, :] * ahead, axis=2)
        worth: list[list[float]] = (total_hits / (total_room + 1e-300)).max(axis=2).tolist()
        return worth
