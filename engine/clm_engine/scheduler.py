"""Which sequences advance in a step, and by how many tokens. Integers only."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from clm_engine.cache.kv_cache import KVCache, Lease
from clm_engine.cache.prefix_tree import Scope


@dataclass(eq=False)
class Job:
    """A sequence whose known tokens are ahead of its computed ones."""

    tokens: list[int]
    scope: Scope | None
    """None to bypass the prefix cache."""
    lease: Lease = field(init=False)
    """Set while it runs."""
    preemptions: int = 0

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
    def __init__(self, cache: KVCache, limits: StepLimits) -> None:
        self.waiting: deque[J] = deque()
        self.running: list[J] = []
        self.preemptions = 0
        self._cache = cache
        self._limits = limits

    def add(self, job: J) -> None:
        self.waiting.append(job)

    def remove(self, job: J, *, keep_tail: bool = True) -> None:
        if job in self.running:
            self.running.remove(job)
            self._cache.release(job.lease, keep_tail=keep_tail)
            del job.lease
        else:
            self.waiting.remove(job)

    def plan(self) -> Plan[J]:
        preempted = self._make_room()
        admitted = [] if preempted else self._admit()
        counts = {job: 1 for job in self.running if job.gap == 1}
        budget = self._limits.prefill_beside_streams if counts else self._limits.prefill_alone
        return Plan(admitted, counts | self._share_prefill(budget))

    def _make_room(self) -> bool:
        """Give each running job a page for its newest token. The youngest yield theirs."""
        before = self.preemptions
        index = 0
        while index < len(self.running):
            job = self.running[index]
            if self._cache.grow(job.lease, len(job.tokens)):
                index += 1
                continue
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            youngest.preemptions += 1
            self.preemptions += 1
        return self.preemptions > before

    def _admit(self) -> list[J]:
        admitted = []
        followers = []
        while self.waiting and len(self.running) < self._limits.running:
            job = self.waiting[0]
            match = self._cache.match(job.scope, job.tokens)
            if match.being_computed:
                followers.append(self.waiting.popleft())
                continue
            # A spare page for each running job keeps an admission from causing a preemption.
            lease = self._cache.acquire(job.tokens, match, spare=len(self.running))
            if lease is None:
                break
            job.lease = lease
            self.running.append(self.waiting.popleft())
            admitted.append(job)
        self.waiting.extendleft(reversed(followers))
        return admitted

    def _share_prefill(self, budget: int) -> dict[J, int]:
        """Shortest first, except that the oldest gets half, so that it cannot starve."""
        prefilling = [job for job in self.running if job.gap > 1]
        if not prefilling:
            return {}
        counts = dict.fromkeys(prefilling, 0)
        counts[prefilling[0]] = min(prefilling[0].gap, budget // 2)
        budget -= counts[prefilling[0]]
        for job in sorted(prefilling, key=lambda job: job.gap):
            extra = min(job.gap - counts[job], budget)
            counts[job] += extra
            budget -= extra
        return {job: count for job, count in counts.items() if count}
