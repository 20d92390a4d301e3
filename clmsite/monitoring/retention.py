"""Erases message text that a tenant no longer keeps, and records that the server does not."""

from datetime import datetime, timedelta

from django.utils import timezone

from clmsite.history import services as history
from clmsite.misses import services as misses
from clmsite.monitoring.models import RequestRecord
from clmsite.tenants.models import Tenant

# Small enough that SQLite's one write lock is soon free for the recorder.
BATCH_SIZE = 500


def purge_expired_text() -> int:
    """Erase every tenant's expired text, and return the number of requests that lost theirs."""
    return sum(purge_tenant_text(tenant) for tenant in Tenant.objects.all())


def purge_tenant_text(tenant: Tenant) -> int:
    history.purge(tenant)
    misses.purge(tenant)
    expired = RequestRecord.objects.filter(tenant=tenant, messages__isnull=False).order_by()
    if tenant.store_text:
        expired = expired.filter(created__lt=timezone.now() - timedelta(days=tenant.retention_days))
    erased = 0
    while batch := list(expired.values_list("pk", flat=True)[:BATCH_SIZE]):
        erased += RequestRecord.objects.filter(pk__in=batch).update(messages=None, replies=None)
    return erased


def delete_records(*, before: datetime, up_to_id: int) -> None:
    old = RequestRecord.objects.filter(created__lt=before, pk__lte=up_to_id).order_by("created")
    while batch := list(old.values_list("pk", flat=True)[:BATCH_SIZE]):
        RequestRecord.objects.filter(pk__in=batch).only("pk").delete()
