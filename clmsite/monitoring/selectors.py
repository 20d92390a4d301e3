"""Reads of the request log."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.core.cache import cache
from django.db import transaction
from django.db.models import Avg, Count, Max, Q, QuerySet, Sum
from django.utils import timezone

from clmsite.monitoring.models import RequestRecord, Status
from clmsite.tenants.models import Tenant

BUSY_DAY_REQUESTS = 10_000
REUSE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Traffic:
    requests: int
    errors: int
    refused: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    forward_passes: int
    median_first_token_ms: float | None

    @property
    def hit_rate(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    @property
    def tokens_per_pass(self) -> float | None:
        return self.completion_tokens / self.forward_passes if self.forward_passes else None


def request_log() -> QuerySet[RequestRecord]:
    """Newest first, without the text, which can be megabytes a row."""
    return RequestRecord.objects.select_related("tenant").defer("messages", "replies")


def last_record_id() -> int:
    return int(RequestRecord.objects.aggregate(last=Max("pk", default=0))["last"])


@transaction.atomic
def settled_record_id() -> int:
    """An id below which no record can appear any more, however many gateways are writing."""
    list(
        Tenant.objects.select_for_update().values_list("pk")
    )  # Recorders insert under these locks.
    return last_record_id()


def past_days_traffic() -> Traffic:
    """Every open overview asks again and again, so a sum over a busy day is kept for a while."""
    traffic: Traffic | None = cache.get("past-days-traffic")
    if traffic is None:
        traffic = traffic_since(timezone.now() - timedelta(days=1))
        if traffic.requests > BUSY_DAY_REQUESTS:
            cache.set("past-days-traffic", traffic, REUSE_SECONDS)
    return traffic


def traffic_since(start: datetime) -> Traffic:
    records = RequestRecord.objects.filter(created__gte=start)
    counts = ["prompt_tokens", "cached_tokens", "completion_tokens", "forward_passes"]
    totals = records.aggregate(
        requests=Count("pk"),
        errors=Count("pk", filter=Q(status=Status.ERROR)),
        refused=Count("pk", filter=Q(status=Status.REFUSED)),
        answered=Count("first_token_ms"),
        **{name: Sum(name, default=0) for name in counts},
    )
    answered = totals.pop("answered")
    waits = records.exclude(first_token_ms=None).order_by("first_token_ms")
    middle = waits[max(answered - 1, 0) // 2 : answered // 2 + 1]
    return Traffic(**totals, **middle.aggregate(median_first_token_ms=Avg("first_token_ms")))
