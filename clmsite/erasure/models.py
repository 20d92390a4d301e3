from django.db import models
from django.utils import timezone

from clmsite.tenants.models import Tenant


class Kind(models.TextChoices):
    """How a client names an end user."""

    USER = "user", "user or safety_identifier"
    SESSION = "session", "clm.session"
    SALT = "salt", "cache_salt"
    CONVERSATION = "conversation", "A conversation in the request log"


class Erasure(models.Model):
    """The audit record, and the order that every server follows. It has no erased text."""

    tenant = models.ForeignKey(Tenant, on_delete=models.CASCADE, related_name="erasures")
    kind = models.CharField(max_length=16, choices=Kind)
    # A keyed hash of the identifier, by which an erasure can be shown to one who knows that.
    key = models.CharField(max_length=64)
    author = models.CharField(max_length=150)
    reference = models.CharField(max_length=100, blank=True)
    created = models.DateTimeField(default=timezone.now, db_index=True)
    # By the names in `selectors.LABELS`.
    counts = models.JSONField(default=dict)
    # The ids of reviewed patterns that had an example of theirs.
    patterns_to_review = models.JSONField(default=list, blank=True)

    # When a server had followed it, and the workers that had by then removed the KV.
    finished = models.DateTimeField(null=True, blank=True)
    workers = models.JSONField(default=list, blank=True)

    # Keyed hashes from the deleted rows, for the servers that have yet to follow. Kept for a day.
    sessions = models.JSONField(default=list, blank=True)
    conversations = models.JSONField(default=list, blank=True)

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return f"Erasure {self.pk}"
