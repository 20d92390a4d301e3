"""Runs the web application, the local worker and the periodic jobs until a signal stops them."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from clm_engine.protocol import EngineConfig, EngineInfo
from clmsite.asgi import application
from clmsite.monitoring import recorder
from clmsite.workers import periodic, registry
from clmsite.workers.local import LocalWorker

DRAIN_SECONDS = 5
"""How long running replies may go on after a signal. Then they get an error."""


class _WebServer(uvicorn.Server):
    supervisor: "asyncio.Task[None]"

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.get_running_loop().call_later(DRAIN_SECONDS, self.supervisor.cancel)
        await super().shutdown(sockets)
        deadline.cancel()


def run(
    listener: socket.socket, engine: EngineConfig, announce: Callable[[EngineInfo], None]
) -> None:
    """`announce` is called once a reply can be served. Raises `ModelError` if none ever can."""
    config = uvicorn.Config(
        application,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        # Longer than clients and proxies keep an idle connection, so that they close it first.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=DRAIN_SECONDS + 3,
    )
    web = _WebServer(config)
    # Uvicorn raises the signal again once it has stopped, which must not cut the clean-up short.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, web.handle_exit)
    try:
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(_serve(web, listener, engine, announce))
    finally:
        registry.install(None)
        recorder.flush()


async def _serve(
    web: _WebServer,
    listener: socket.socket,
    engine: EngineConfig,
    announce: Callable[[EngineInfo], None],
) -> None:
    worker = LocalWorker(engine)
    registry.install(worker)

    async def announce_when_loaded() -> None:
        await worker.loaded.wait()
        # Full collections then skip what start-up made, and do not show in a request's time.
        gc.freeze()
        announce(worker.models()[0].info)

    announcement = asyncio.create_task(announce_when_loaded())
    web.supervisor = asyncio.create_task(worker.supervise())
    web.supervisor.add_done_callback(lambda _: setattr(web, "should_exit", True))
    try:
        with periodic.running(periodic.JOBS):
            await web.serve([listener])
    finally:
        announcement.cancel()
        if not web.supervisor.cancelling():
            web.supervisor.cancel()
        with suppress(asyncio.CancelledError):
            await web.supervisor
