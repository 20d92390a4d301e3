"""Which sequences advance in a step, and by how many tokens. Integers only."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from clm_engine.cache.kv_cache import KVCache, Lease
from clm_engine.cache.prefix_tree import Scope
from clm_engine.protocol import CacheOptions

OVERTAKES_ALLOWED = 4
"""After this many interactive jobs have passed it, the first batch job counts as interactive."""
BATCH_PREFILL_SHARE = 8
"""Batch jobs get at least one in this many of a step's prompt tokens."""


@dataclass(eq=False)
class Job:
    """A sequence whose known tokens are ahead of its computed ones."""

    tokens: list[int]
    scope: Scope | None
    """None to bypass the prefix cache."""
    lease: Lease = field(init=False)
    """Set while it runs."""
    preemptions: int = 0
    yields: bool = False
    """It has batch priority, and has not yet waited long enough to lose that."""
    caching: CacheOptions = field(default_factory=CacheOptions)
    loading: bool = False
    """Its KV is coming from a tier, so it is given no tokens to compute."""

    @property
    def has_lease(self) -> bool:
        return hasattr(self, "lease")

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.lease.computed


J = TypeVar("J", bound=Job)


@dataclass(frozen=True)
class StepLimits:
    running: int
    prefill_alone: int
    prefill_beside_streams: int
    """This bounds the pause that a new prompt causes in running replies."""


@dataclass
class Plan(Generic[J]):
    admitted: list[J]
    token_counts: dict[J, int]


class Scheduler(Generic[J]):
    """`on_admission` may set `loading`. `make_way` is asked to unlock pages when a job lacks room
    although it is alone, and says whether it did.
    """

    def __init__(
        self,
        cache: KVCache,
        limits: StepLimits,
        on_admission: Callable[[J], None] = lambda job: None,
        make_way: Callable[[], bool] = lambda: False,
    ) -> None:
        self._on_admission = on_admission
        self._make_way = make_way
        self._interactive: deque[J] = deque()
        self._batch: deque[J] = deque()
        self._overtakes = 0
        self.running: list[J] = []
        self.preemptions = 0
        self._cache = cache
        self._limits = limits

    @property
    def waiting(self) -> list[J]:
        return [*self._interactive, *self._batch]

    def add(self, job: J) -> None:
        self._queue_of(job).append(job)

    def remove(self, job: J, *, keep_tail: bool = True) -> None:
        if job in self.running:
            self.running.remove(job)
            self._cache.release(job.lease, keep_tail=keep_tail)
            del job.lease
        else:
            self._queue_of(job).remove(job)

    def plan(self) -> Plan[J]:
        self._cache.expire()
        preempted = self._make_room()
        admitted = [] if preempted else self._admit()
        counts = {job: 1 for job in self.running if job.gap == 1}
        budget = self._limits.prefill_beside_streams if counts else self._limits.prefill_alone
        return Plan(admitted, counts | self._share_prefill(budget))

    def _queue_of(self, job: J) -> deque[J]:
        return self._batch if job.yields else self._interactive

    def _youngest_batch_job(self) -> J | None:
        return next((job for job in reversed(self.running) if job.yields), None)

    def _preempt(self, job: J) -> None:
        self.remove(job)
        self._queue_of(job).appendleft(job)
        job.loading = False
        job.preemptions += 1
        self.preemptions += 1

    def _make_room(self) -> bool:
        """Give each running job a page for its newest token. The youngest yield, batch first."""
        before = self.preemptions
        index = 0
        while index < len(self.running):
            job = self.running[index]
            if self._cache.grow(job.lease, len(job.tokens)):
                index += 1
                continue
            if len(self.running) == 1 and self._make_way():
                continue
            victim = self._youngest_batch_job() or self.running[-1]
            index -= self.running.index(victim) < index
            self._preempt(victim)
        return self.preemptions > before

    def _admit(self) -> list[J]:
        admitted: list[J] = []
        if self._admit_from(self._interactive, admitted):
            self._admit_from(self._batch, admitted)
        return admitted

    def _admit_from(self, queue: deque[J], admitted: list[J]) -> bool:
        """False if a job is left waiting for room."""
        followers = []
        while queue:
            job = queue[0]
            victim = None if job.yields else self._youngest_batch_job()
            full = len(self.running) >= self._limits.running
            if full and victim is None:
                break
            match = self._cache.match(job.scope, job.tokens)
            if match.being_computed:
                followers.append(queue.popleft())
                continue
            # A spare page for each running job keeps an admission from causing a preemption.
            spare = len(self.running)
            lease = None if full else self._cache.acquire(job.tokens, match, spare, job.caching)
            if lease:
                job.lease = lease
                self.running.append(queue.popleft())
                admitted.append(job)
                self._count_overtake(job)
                self._on_admission(job)
            elif victim:
                self._preempt(victim)
            elif self.running or not self._make_way():
                break
        room_for_all = not queue
        queue.extendleft(reversed(followers))
        return room_for_all

    def _count_overtake(self, admitted: J) -> None:
        self._overtakes = self._overtakes + 1 if self._batch and not admitted.yields else 0
        if self._overtakes == OVERTAKES_ALLOWED:
            promoted = self._batch.popleft()
            promoted.yields = False
            self._interactive.appendleft(promoted)
            self._overtakes = -1  # Its own admission comes next, and overtakes no one.

    def _share_prefill(self, budget: int) -> dict[J, int]:
        prefilling = [job for job in self.running if job.gap > 1 and not job.loading]
        batch = [job for job in prefilling if job.yields]
        reserved = min(budget // BATCH_PREFILL_SHARE, sum(job.gap for job in batch))
        counts = _share([job for job in prefilling if not job.yields], budget - reserved)
        return counts | _share(batch, budget - sum(counts.values()))


def _share(jobs: list[J], budget: int) -> dict[J, int]:
    """Shortest first, except that the oldest gets half, so that it cannot starve."""
    if not jobs:
        return {}
    counts = dict.fromkeys(jobs, 0)
    counts[jobs[0]] = min(jobs[0].gap, budget // 2)
    budget -= counts[jobs[0]]
    for job in sorted(jobs, key=lambda job: job.gap):
        extra = min(job.gap - counts[job], budget)
        counts[job] += extra
        budget -= extra
    return {job: count for job, count in counts.items() if count}
