"""Reads sessions."""

from dataclasses import dataclass

from django.utils import timezone

from clmsite.history.models import Session


@dataclass(frozen=True)
class StoredSession:
    session: Session
    messages: str
    """A JSON array of all but the system messages."""


def live_session(tenant_id: int, name: str) -> Session | None:
    sessions = Session.objects.select_related("tenant")
    session = sessions.filter(tenant_id=tenant_id, name=name).first()
    return session if session and session.expires > timezone.now() else None


def stored_session(tenant_id: int, name: str) -> StoredSession | None:
    session = live_session(tenant_id, name)
    if session is None:
        return None
    # A turn that is added meanwhile belongs to a later `turn_count`.
    turns = session.turns.filter(number__lte=session.turn_count).order_by("number")
    arrays = turns.values_list("messages", flat=True)
    return StoredSession(session, f"[{','.join(array[1:-1] for array in arrays)}]")
