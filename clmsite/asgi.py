"""The web application that `clm serve` runs: the gateway, and Django for the console."""

from django.core.handlers.asgi import ASGIHandler

from clmsite.gateway import routes
from clmsite.gateway.http import Receive, Scope, Send

_console = ASGIHandler()


async def application(scope: Scope, receive: Receive, send: Send) -> None:
    if routes.serves(scope["path"]):
        await routes.application(scope, receive, send)
    else:
        await _console(scope, receive, send)
