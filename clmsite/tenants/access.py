"""From a bearer token to a caller, with no query on the hot path."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta

from asgiref.sync import sync_to_async
from django.db import Error as DatabaseFailure
from django.db import connection
from django.utils import timezone

from clmsite.tenants.models import ApiKey, Tenant, key_digest
from clmsite.tenants.policy import Policy

logger = logging.getLogger(__name__)

CACHE_SECONDS = 2.0
"""How long a change made by another process can go unnoticed."""
KNOWN_KEY_WAIT_SECONDS = 1.0
"""A database that takes longer counts as away."""
LAST_USED_PRECISION = timedelta(minutes=1)


@dataclass(frozen=True, kw_only=True)
class Caller:
    tenant_id: int
    tenant_slug: str
    cache_identity: str
    """What the engine calls this tenant."""
    key_id: int | None
    """None for a request from the console."""
    requests_per_minute: int | None
    tokens_per_minute: int | None
    store_text: bool
    retention_days: int = 30
    allow_overrides: bool
    policy: Policy
    policy_version: int
    contexts: frozenset[str] | None = None
    """The only named contexts that its key may use."""


# By key digest, with the time of expiry. Unknown tokens are never kept, so it stays small.
_callers: dict[str, tuple[float, Caller]] = {}
# A write can wait for SQLite's lock, and a request must not.
_writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="key-use")


def caller_for(tenant: Tenant, key: ApiKey | None = None) -> Caller:
    return Caller(
        tenant_id=tenant.pk,
        tenant_slug=tenant.slug,
        cache_identity=tenant.cache_identity,
        key_id=key.pk if key else None,
        requests_per_minute=tenant.requests_per_minute,
        tokens_per_minute=tenant.tokens_per_minute,
        store_text=tenant.store_text,
        retention_days=tenant.retention_days,
        allow_overrides=tenant.allow_overrides,
        policy=tenant.policy,
        policy_version=tenant.policy_version,
        contexts=frozenset(key.contexts) if key and key.contexts is not None else None,
    )


async def authenticate(token: str) -> Caller | None:
    """The caller that holds this key, or None if it is unknown or revoked.

    While the database is away, a key seen before still works, and any other raises its error.
    """
    digest = key_digest(token)
    # Taken before the query: `forget_callers` swaps it, so an overtaken answer is not kept.
    callers = _callers
    expires, caller = callers.get(digest, (0.0, None))
    if time.monotonic() < expires:
        return caller
    look_up = asyncio.ensure_future(sync_to_async(_look_up)(digest))
    look_up.add_done_callback(lambda done: done.cancelled() or done.exception())
    patience = KNOWN_KEY_WAIT_SECONDS if caller else None
    try:
        caller = await asyncio.wait_for(asyncio.shield(look_up), patience)
    except (DatabaseFailure, TimeoutError) as error:
        if caller is None:
            raise
        logger.warning("Cannot check a known key against the database: %r", error)
    if caller is None:
        callers.pop(digest, None)
    else:
        callers[digest] = (time.monotonic() + CACHE_SECONDS, caller)
    return caller


def forget_callers() -> None:
    """Make a change to a tenant or key take effect at once in this process."""
    global _callers
    _callers = {}


def _look_up(digest: str) -> Caller | None:
    if connection.connection and not connection.is_usable():
        connection.close()  # The database has restarted since the last look-up.
    try:
        key = ApiKey.objects.select_related("tenant").filter(digest=digest, revoked=None).first()
    except DatabaseFailure:
        connection.close()  # The next look-up reconnects.
        raise
    if key is None:
        return None
    now = timezone.now()
    if key.last_used is None or now - key.last_used > LAST_USED_PRECISION:
        _writer.submit(_note_use, key.pk, now)
    return caller_for(key.tenant, key)


def _note_use(key_id: int, when: datetime) -> None:
    try:
        ApiKey.objects.filter(pk=key_id).update(last_used=when)
    except DatabaseFailure as error:
        logger.warning("Cannot note the use of a key: %s", error)
    finally:
        connection.close()
