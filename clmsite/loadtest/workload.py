"""What a load test sends, and when. The same plan and seed give the same traffic."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from random import Random

from clm_engine.mining.logs import Conversation
from clmsite.loadtest.models import LoadTest

Messages = list[dict[str, str]]

SHORT_PAUSES = (0, 1, 2, 5, 10, 20)
AROUND_TTL = (0, 0.1, 0.25, 0.5, 0.8, 1.2, 1.5)

_WORDS = (
    "account address answer balance basket board box branch card change charge check city "
    "claim code copy cost cover credit date day desk detail door driver file form gift group "
    "hour item letter limit line list market month name note number office order owner page "
    "paper part place plan point price rate record report room rule sale service shop size "
    "stock store table team term ticket time total train unit value week weight year"
)


def question(seed: int, prefix: str, number: int, words: int) -> Messages:
    """A long system prompt, which `prefix` names, and a short question that is new."""
    vocabulary = _WORDS.split()
    notes = " ".join(Random(f"{seed} {prefix}").choices(vocabulary, k=words))
    asked = " ".join(Random(f"{seed} {prefix} {number}").choices(vocabulary, k=6))
    return [
        {"role": "system", "content": f"{prefix}: {notes}."},
        {"role": "user", "content": f"{number}. What do the notes say about {asked}?"},
    ]


def pauses(plan: LoadTest, ttl: int | None) -> list[float]:
    if plan.pauses:
        return sorted(set(plan.pauses))
    fits = ttl and AROUND_TTL[-1] * ttl <= 0.8 * plan.max_seconds
    if ttl and fits:
        return [share * ttl for share in AROUND_TTL]
    return [pause for pause in SHORT_PAUSES if pause <= plan.max_seconds / 5]


def zipf_traffic(plan: LoadTest) -> Iterator[tuple[float, Iterator[Messages]]]:
    """Each arrival's second, with its one request."""
    random, ranks = Random(plan.seed), range(1, plan.prefixes + 1)
    weights = list(accumulate(rank**-plan.zipf for rank in ranks))
    for number, at in zip(range(plan.requests), _poisson(random, plan.rate), strict=False):
        [rank] = random.choices(ranks, cum_weights=weights)
        yield at, iter([question(plan.seed, f"Prefix {rank}", number, plan.prefix_words)])


def replayed_traffic(
    plan: LoadTest, log: Sequence[Conversation]
) -> Iterator[tuple[float, Iterator[Messages]]]:
    """Each conversation's first second, with its requests, which wait for one another."""
    chosen, left = [], plan.requests
    for conversation in log:
        roles = [message.role for message in conversation.messages]
        if ends := [at for at, role in enumerate(roles) if at and role == "assistant"][:left]:
            chosen.append((conversation, ends))
            left -= len(ends)
    rate = plan.rate * len(chosen) / max(plan.requests - left, 1)
    for (conversation, ends), at in zip(chosen, _poisson(Random(plan.seed), rate), strict=False):
        yield at, _turns(conversation, ends)


def _turns(conversation: Conversation, ends: list[int]) -> Iterator[Messages]:
    # A log has calls as text, so their results have no call to answer.
    messages = [
        {"role": "user" if role == "tool" else role, "content": content}
        for role, content in conversation.messages
    ]
    return (messages[:end] for end in ends)


def _poisson(random: Random, rate: float) -> Iterator[float]:
    at = 0.0
    while True:
        yield at
        at += random.expovariate(rate)
