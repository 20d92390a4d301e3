from datetime import datetime, timedelta

from django.db import models
from django.utils import timezone

from clmsite.monitoring.models import Sent
from clmsite.tenants.models import Tenant

MAX_NAME_CHARS = 128


def session_lifetime(tenant: Tenant) -> timedelta:
    """From a session's last turn. A session is stored text, so the tenant's limit on that holds."""
    return timedelta(hours=min(tenant.policy.session_hours, tenant.retention_days * 24))


class Session(Sent):
    """A conversation that the server keeps for its client."""

    tenant = models.ForeignKey(
        Tenant, on_delete=models.CASCADE, related_name="chat_sessions", db_index=False
    )
    name = models.CharField(max_length=MAX_NAME_CHARS)
    created = models.DateTimeField(default=timezone.now)
    updated = models.DateTimeField(default=timezone.now)
    turn_count = models.PositiveIntegerField(default=0)
    # JSON as text, here and in turns: PostgreSQL's own type reorders keys and refuses a NUL.
    system = models.TextField(default="[]")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "name"], name="session_by_name")]
        indexes = [models.Index(fields=["tenant", "updated"], name="session_by_age")]

    def __str__(self) -> str:
        return self.name

    @property
    def expires(self) -> datetime:
        return self.updated + session_lifetime(self.tenant)


class SessionTurn(models.Model):
    """What one request added: its messages and the reply."""

    session = models.ForeignKey(
        Session, on_delete=models.CASCADE, related_name="turns", db_index=False
    )
    number = models.PositiveIntegerField()
    messages = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["session", "number"], name="turn_by_number")]

    def __str__(self) -> str:
        return f"Turn {self.number} of session {self.session_id}"


class Summary(Sent):
    """Either a summary as the model wrote it, or the one that a cut has settled on."""

    tenant = models.ForeignKey(
        Tenant, on_delete=models.CASCADE, related_name="summaries", db_index=False
    )
    # A keyed hash of the messages that it stands for.
    key = models.CharField(max_length=32, unique=True)
    # The session's name, if any, so that the summary goes when the session does.
    session = models.CharField(max_length=MAX_NAME_CHARS, blank=True)
    created = models.DateTimeField(default=timezone.now)
    # False while a gateway is having it written.
    ready = models.BooleanField(default=True)
    text = models.TextField(blank=True)

    class Meta:
        verbose_name_plural = "summaries"
        indexes = [
            models.Index(fields=["tenant", "created"], name="summary_by_age"),
            models.Index(fields=["tenant", "session"], name="summary_by_session"),
        ]

    def __str__(self) -> str:
        return self.key
