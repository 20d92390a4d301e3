"""Changes to sessions and summaries. Both are text, so only tenants that store text have any."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from clmsite.history.models import Session, SessionTurn, Summary, session_lifetime
from clmsite.history.selectors import live_session
from clmsite.tenants.models import Tenant

MAX_SESSIONS = 100_000
MAX_SUMMARIES = 100_000
"""For each tenant."""
ABANDONED_AFTER = timedelta(minutes=10)
_DELETE_BATCH = 200


class SessionChangedError(Exception):
    """The session is no longer the one from which the turn was answered."""


@transaction.atomic
def add_turn(
    tenant_id: int, name: str, read: Session | None, system: str, messages: str, **sender: str
) -> Session:
    """`read` is the session as the turn found it. `system` and `messages` are JSON arrays."""
    if not _lock_if_storing(tenant_id):
        raise SessionChangedError
    sessions = Session.objects.filter(tenant_id=tenant_id, name=name)
    if read is None:
        if live_session(tenant_id, name):
            raise SessionChangedError
        sessions.delete()  # It has expired.
        session = Session(tenant_id=tenant_id, name=name)
    elif unchanged := sessions.filter(pk=read.pk, turn_count=read.turn_count).first():
        session = unchanged
    else:
        raise SessionChangedError
    session.turn_count += 1
    session.system, session.updated = system, timezone.now()
    for field, key in sender.items():
        setattr(session, field, key)
    session.save()
    SessionTurn.objects.create(session=session, number=session.turn_count, messages=messages)
    return session


def has_room_for_session(tenant_id: int) -> bool:
    return Session.objects.filter(tenant_id=tenant_id).count() < MAX_SESSIONS


@transaction.atomic
def delete_session(tenant_id: int, name: str) -> bool:
    """With its summaries. False if there was none, or it had expired."""
    _lock_if_storing(tenant_id)
    existed = live_session(tenant_id, name) is not None
    Session.objects.filter(tenant_id=tenant_id, name=name).delete()
    Summary.objects.filter(tenant_id=tenant_id, session=name).delete()
    return existed


def settled_summary(key: str) -> str | None:
    return Summary.objects.filter(key=key).values_list("text", flat=True).first()


@transaction.atomic
def settle_summary(
    tenant_id: int, session: str, key: str, candidates: Sequence[str], **sender: str
) -> str:
    """Give the cut `key` the first of the candidates that is written, or none, for good."""
    if not _lock_if_storing(tenant_id):
        return ""
    written = dict(Summary.objects.filter(key__in=candidates).values_list("key", "text"))
    text = next(filter(None, map(written.get, candidates)), "")
    fields = {"tenant_id": tenant_id, "session": session, "text": text, **sender}
    return Summary.objects.get_or_create(key=key, defaults=fields)[0].text


def claim_summary(tenant_id: int, session: str, key: str, **sender: str) -> bool:
    """Whether it falls to the caller to have this summary written."""
    summaries = Summary.objects.filter(key=key)
    abandoned = summaries.filter(ready=False, created__lt=timezone.now() - ABANDONED_AFTER)
    if summaries.exists():
        return abandoned.exists() and abandoned.update(created=timezone.now()) > 0
    with transaction.atomic():
        fields = {"tenant_id": tenant_id, "session": session, "ready": False, **sender}
        return _lock_if_storing(tenant_id) and summaries.get_or_create(key=key, defaults=fields)[1]


def finish_summary(key: str, text: str | None) -> None:
    """None gives the claim up. A claim that was erased meanwhile stays erased."""
    claim = Summary.objects.filter(key=key, ready=False)
    if text is None:
        claim.delete()
    else:
        claim.update(ready=True, text=text.replace("\0", ""))


def purge(tenant: Tenant) -> None:
    """Erase the sessions and summaries that the tenant no longer keeps."""
    sessions, summaries = tenant.chat_sessions.all(), tenant.summaries.all()
    if not tenant.store_text:
        _delete(sessions)
        _delete(summaries)
        return
    now = timezone.now()
    expired = sessions.filter(updated__lt=now - session_lifetime(tenant))
    _delete(summaries.filter(session__in=expired.values("name")))
    _delete(expired)
    _delete(summaries.filter(created__lt=now - timedelta(days=tenant.retention_days)))
    for first_too_many in summaries.order_by("-created")[MAX_SUMMARIES : MAX_SUMMARIES + 1]:
        _delete(summaries.filter(created__lte=first_too_many.created))


def _delete(rows: QuerySet[Any]) -> None:
    """In batches, so that SQLite's one write lock is soon free again."""
    while batch := list(rows.values_list("pk", flat=True)[:_DELETE_BATCH]):
        rows.filter(pk__in=batch).delete()


def _lock_if_storing(tenant_id: int) -> bool:
    """Writers of one tenant take turns, with each other and with a change to its settings."""
    return Tenant.objects.select_for_update().filter(pk=tenant_id, store_text=True).exists()
