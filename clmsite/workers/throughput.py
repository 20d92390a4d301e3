import time
from collections import deque

WINDOW_SECONDS = 10


class Throughput:
    """The recent rate of a running total. One thread counts, and any may read."""

    def __init__(self) -> None:
        self._total = 0
        self._gains: deque[tuple[float, int]] = deque()

    def count(self, total: int) -> None:
        now = time.monotonic()
        self._gains.append((now, total - self._total))
        self._total = total
        while self._gains[0][0] < now - WINDOW_SECONDS:
            self._gains.popleft()

    def per_second(self) -> float:
        since = time.monotonic() - WINDOW_SECONDS
        return sum(gain for at, gain in self._gains.copy() if at >= since) / WINDOW_SECONDS
