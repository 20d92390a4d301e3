"""Feeds commands to one engine and steps it. Knows nothing of where the commands come from."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

from clm_engine.engine import Engine
from clm_engine.errors import InvalidRequestError
from clm_engine.protocol import Finish, Output
from clmsite.workers import wire

STATS_INTERVAL_SECONDS = 0.25


def drive(
    engine: Engine, inbox: SimpleQueue[wire.Command], send: Callable[[wire.Progress], None]
) -> NoReturn:
    stats_due = 0.0
    while True:
        outputs = [] if engine.has_work else _obey(engine, inbox.get())
        while not inbox.empty():
            outputs += _obey(engine, inbox.get())
        if engine.has_work:
            outputs += engine.step()

        stats = None
        if not engine.has_work or time.monotonic() >= stats_due:
            stats = engine.stats()
            stats_due = time.monotonic() + STATS_INTERVAL_SECONDS
        send(wire.Progress(outputs, stats))


def _obey(engine: Engine, command: wire.Command) -> list[Output]:
    match command:
        case wire.Submit(request):
            try:
                engine.add(request)
            except InvalidRequestError as error:
                refusal = Finish(reason="error", error=str(error))
                return [
                    Output(request_id=request.id, index=index, finish=refusal)
                    for index in range(request.sampling.n)
                ]
        case wire.Cancel(request_id):
            return engine.cancel(request_id)
        case wire.ApplyManifest(manifest):
            engine.apply_manifest(manifest)
    return []
