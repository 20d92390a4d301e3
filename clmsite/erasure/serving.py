"""The part of an erasure that happens on a server's event loop: stopping what is under way."""

import asyncio
from contextlib import suppress
from functools import partial

from clmsite.erasure.models import Erasure
from clmsite.erasure.selectors import covers, reach
from clmsite.gateway.exchange import under_way
from clmsite.history import summaries

STOP_SECONDS = 2.0

_loop: asyncio.AbstractEventLoop | None = None


def attach(loop: asyncio.AbstractEventLoop | None) -> None:
    global _loop
    _loop = loop


def stop_requests(erasure: Erasure) -> bool:
    """From another thread. True once each of the sender's requests has handed in its record."""
    if _loop is None:
        return True
    with suppress(TimeoutError):
        return asyncio.run_coroutine_threadsafe(_stop(erasure), _loop).result(2 * STOP_SECONDS)
    return False


async def _stop(erasure: Erasure) -> bool:
    is_theirs, until = partial(covers, erasure), reach(erasure)
    exchanges = [each for each in under_way(is_theirs) if each.record.created <= until]
    for exchange in exchanges:
        exchange.erase()
    with suppress(TimeoutError):
        async with asyncio.timeout(STOP_SECONDS):
            for exchange in exchanges:
                await exchange.done.wait()
    summaries.abandon(is_theirs)
    return all(exchange.done.is_set() for exchange in exchanges)
