"""The dispatcher of this process. Only `serve` has one."""

from clmsite.workers.interface import Dispatcher

_dispatcher: Dispatcher | None = None


def install(dispatcher: Dispatcher | None) -> None:
    global _dispatcher
    _dispatcher = dispatcher


def current() -> Dispatcher | None:
    return _dispatcher
