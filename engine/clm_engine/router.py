"""Which worker gets a request. It knows prefixes only by name, and needs no model.

A worker's cost is counted in prompt tokens: those it would have to compute for this request, those
it has yet to compute for others, and a charge for each request it holds.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import count

RECOMPUTE_WEIGHT = 4
"""A token computed twice delays this request and those behind it, and takes pool from others."""
REQUEST_TOKENS = 128
"""What sharing steps with one more request costs."""
NEGLIGIBLE_SHARE = 0.1
"""A worker that saves less than this share of the prompt is no better than a cold one."""
KEYED_TOKENS = 4 * REQUEST_TOKENS
"""How much busier than another worker the home of a routing key may be."""
REPORTS_TO_LEARN = 4
"""By then, a worker's reports include what a finished request left in its cache."""


@dataclass(frozen=True, kw_only=True)
class Load:
    """What a worker last reported. Requests that this router placed are left out of the counts."""

    free_tokens: int = 0
    """Pool slots that hold nothing."""
    available_tokens: int = 0
    """Pool slots that no running request holds."""
    requests: int = 0
    backlog_tokens: int = 0
    """Prompt tokens that it has yet to compute."""


@dataclass(eq=False)
class Destination:
    """A worker as one router sees it."""

    cached: set[int] = field(default_factory=set)
    """The prefix names that it has announced."""
    _load: Load = field(default_factory=Load)
    _placed: int = 0
    _backlog: int = 0
    _promised: int = 0
    """Tokens sent to it since its report."""
    _last_turn: int = 0
    _expected: Counter[int] = field(default_factory=Counter)
    """Prefixes that it has, or soon will, and may not have announced."""
    _finished: deque[list[Sequence[int]]] = field(
        default_factory=lambda: deque([] for _ in range(REPORTS_TO_LEARN))
    )

    @property
    def requests(self) -> int:
        return self._load.requests + self._placed

    def report(self, load: Load) -> None:
        self._load, self._promised = load, 0
        self._finished.append([])
        for names in self._finished.popleft():
            _discount(self._expected, names)

    def blocks_held(self, names: Sequence[int]) -> int:
        for held, name in enumerate(names):
            if name not in self.cached and name not in self._expected:
                return held
        return len(names)

    def waiting_cost(self) -> int:
        return self._load.backlog_tokens + self._backlog + REQUEST_TOKENS * self.requests

    def room(self) -> tuple[int, int, int]:
        """Among full caches, the one least in use. Then, the one that has waited longest."""
        free = max(self._load.free_tokens - self._promised, 0)
        return free, self._load.available_tokens - self._promised, -self._last_turn


@dataclass(eq=False)
class Placement:
    destination: Destination
    names: Sequence[int]
    backlog_tokens: int
    """The prompt tokens that the worker is expected to compute, until it has."""


class Router:
    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._users: Counter[int] = Counter()
        self._turns = count(1)

    def place(
        self,
        candidates: Sequence[Destination],
        names: Sequence[int],
        tokens: int,
        home: Destination | None = None,
    ) -> Placement:
        """Choose among one or more workers for a prompt of `tokens`, whose blocks have `names`.

        `home` is the candidate that the request's routing key points to.
        """
        held = {candidate: candidate.blocks_held(names) for candidate in candidates}
        savings = self._savings(names[: max(held.values())])
        costs = {worker: worker.waiting_cost() - savings[held[worker]] for worker in candidates}
        good_enough = min(costs.values()) + NEGLIGIBLE_SHARE * RECOMPUTE_WEIGHT * tokens
        chosen = max((w for w in candidates if costs[w] <= good_enough), key=Destination.room)
        if home and costs[home] <= good_enough + KEYED_TOKENS:
            chosen = home

        cold_tokens = max(tokens - held[chosen] * self._block_tokens, 0)
        chosen._placed += 1
        chosen._backlog += cold_tokens
        chosen._promised += cold_tokens
        chosen._last_turn = next(self._turns)
        chosen._expected.update(names)
        self._users.update(names)
        return Placement(chosen, names, cold_tokens)

    def prefilled(self, placement: Placement) -> None:
        placement.destination._backlog -= placement.backlog_tokens
        placement.backlog_tokens = 0

    def release(self, placement: Placement) -> None:
        """Call it once for each placement, however its request ends."""
        self.prefilled(placement)
        placement.destination._placed -= 1
        placement.destination._finished[-1].append(placement.names)
        _discount(self._users, placement.names)

    def _savings(self, names: Sequence[int]) -> list[float]:
        """What holding the first 0, 1, 2... blocks is worth.

        A second copy of a block that many requests use is paid for by all of them. So a popular
        prefix spreads early, and a conversation, whose history is its own, stays.
        """
        savings = [0.0]
        for name in names:
            share = 1 / (1 + self._users[name])
            savings.append(savings[-1] + RECOMPUTE_WEIGHT * self._block_tokens * share)
        return savings


def home_of(routing_key: str, workers: Sequence[str]) -> str:
    """The same for every router. A worker that comes or goes moves only its own keys."""
    return max(workers, key=lambda name: blake2b(f"{name}/{routing_key}".encode()).digest())


def _discount(counts: Counter[int], names: Sequence[int]) -> None:
    for name in names:
        counts[name] -= 1
        if not counts[name]:
            del counts[name]
