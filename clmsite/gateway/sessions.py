"""`clm.session`: the server keeps the history, and the client sends only the new turn."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import msgspec
from django.conf import settings
from django.db import Error as DatabaseFailure

from clm_engine.errors import InvalidRequestError
from clmsite.gateway import bodies
from clmsite.gateway.errors import ApiError, database_away
from clmsite.gateway.exchange import Exchange
from clmsite.gateway.messages import ChatMessage, plain_messages, stored_messages
from clmsite.gateway.schema import ChatRequest
from clmsite.history import selectors, services
from clmsite.history.database import query
from clmsite.history.models import MAX_NAME_CHARS, Session
from clmsite.tenants.access import Caller

P = ParamSpec("P")
T = TypeVar("T")

PARAM = "clm.session"
# It is part of a URL, where a name of dots alone would mean a folder.
_NAME = re.compile(rf"(?!\.+$)[\w.:@+=|-]{{1,{MAX_NAME_CHARS}}}")
_MESSAGES = msgspec.json.Decoder(list[ChatMessage])

_turn_taking: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()


@dataclass(frozen=True)
class _Turn:
    read: Session | None
    system: str
    added: list[dict[str, Any]]
    messages: list[ChatMessage]
    """The whole conversation."""


async def begin_turn(exchange: Exchange, chat: ChatRequest, name: str) -> list[ChatMessage]:
    """The whole conversation. The turn is added to the session if the exchange succeeds.

    Turns of one session wait for each other here. Across gateways, the first to finish wins.
    """
    caller = exchange.caller
    _check(caller, chat, name)
    lock = _turn_taking.setdefault((caller.tenant_id, name), asyncio.Lock())
    await lock.acquire()
    exchange.on_close.append(lock.release)
    turn = await _query(_read, caller.tenant_id, name, chat.messages)

    async def keep() -> None:
        reply = bodies.assistant_message(exchange)
        reply.pop("refusal")
        added = msgspec.json.encode([*turn.added, reply]).decode()
        try:
            await _query(
                services.add_turn,
                caller.tenant_id,
                name,
                turn.read,
                turn.system,
                added,
                **exchange.record.sender,
            )
        except services.SessionChangedError:
            message = "The session changed while this turn ran, so the turn was not kept."
            raise ApiError(409, message, code="session_conflict", param=PARAM) from None

    exchange.before_success = keep
    exchange.record.reuse["session"] = {"earlier_turns": turn.read.turn_count if turn.read else 0}
    return turn.messages


async def describe(caller: Caller, name: str) -> dict[str, Any]:
    found = await _query(selectors.stored_session, caller.tenant_id, _in_url(name))
    if found is None:
        raise _not_found(name)
    session = found.session
    return {
        "id": name,
        "object": "session",
        "created_at": int(session.created.timestamp()),
        "expires_at": int(session.expires.timestamp()),
        "messages": msgspec.json.decode(session.system) + msgspec.json.decode(found.messages),
    }


async def delete(caller: Caller, name: str) -> dict[str, Any]:
    if not await _query(services.delete_session, caller.tenant_id, _in_url(name)):
        raise _not_found(name)
    return {"id": name, "object": "session.deleted", "deleted": True}


def _in_url(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise _not_found(name)
    return name


def _check(caller: Caller, chat: ChatRequest, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"A session's id has up to {MAX_NAME_CHARS} letters, digits and `._:@+=|-`.", PARAM
        )
    if (chat.n or 1) > 1:
        raise InvalidRequestError("A session keeps one reply, so `n` must be 1.", "n")
    if not caller.store_text:
        message = "A session stores messages, and this tenant has `store_text` switched off."
        raise ApiError(403, message, code="text_storage_off", param=PARAM)


def _read(tenant_id: int, name: str, sent: list[ChatMessage]) -> _Turn:
    """System messages at the start of a turn replace the session's."""
    added = stored_messages(sent, plain_messages(sent))
    leading = next((at for at, each in enumerate(added) if each["role"] != "system"), len(added))
    found = selectors.stored_session(tenant_id, name)
    if found is None and not services.has_room_for_session(tenant_id):
        message = f"This tenant has its limit of {services.MAX_SESSIONS:,} sessions. Delete some."
        raise ApiError(429, message, code="too_many_sessions", param=PARAM, retry_after=600)
    system, earlier = (found.session.system, found.messages) if found else ("[]", "[]")
    if leading:
        system = msgspec.json.encode(added[:leading]).decode()
    messages = [*_MESSAGES.decode(system), *_MESSAGES.decode(earlier), *sent[leading:]]
    size = len(system.encode()) + len(earlier.encode()) + len(msgspec.json.encode(added[leading:]))
    most_messages, most_bytes = settings.CLM.max_messages, settings.CLM.max_body_bytes
    if len(messages) > most_messages or size > most_bytes:
        raise InvalidRequestError(
            f"A session holds {most_messages:,} messages and {most_bytes:,} bytes. Start another.",
            PARAM,
            "session_full",
        )
    return _Turn(found.session if found else None, system, added[leading:], messages)


async def _query(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return await query(work, *args, **kwargs)
    except DatabaseFailure as error:
        message = "Sessions are in the database, which is away. Nothing was changed."
        raise database_away(message, error) from None


def _not_found(name: str) -> ApiError:
    message = f"There is no session `{name[:MAX_NAME_CHARS]}`. It may have expired."
    return ApiError(404, message, code="session_not_found")
