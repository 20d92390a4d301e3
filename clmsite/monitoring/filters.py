"""The request log's filters, shared by its page and its API."""

import json
from datetime import UTC, datetime, timedelta

import django_filters as filters
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db.models import F, Func, Q, QuerySet, TextField, Value
from django.db.models.functions import Cast, Replace
from django.utils import timezone

from clmsite.console.models import Role
from clmsite.console.roles import has_role
from clmsite.monitoring.models import RequestRecord, Source, Status
from clmsite.tenants.models import Tenant

Records = QuerySet[RequestRecord]

PERIODS = {
    "hour": timedelta(hours=1),
    "day": timedelta(days=1),
    "week": timedelta(days=7),
    "month": timedelta(days=30),
}
# In the JSON of every request, so a search for "user" or "content" must not see it.
MESSAGE_STRUCTURE = [
    '"content": ',
    *(f'"role": "{role}"' for role in ("system", "user", "assistant")),
]
CACHE_OUTCOMES = {
    "hit": Q(prompt_tokens__gt=0, prompt_tokens__lte=F("cached_tokens") * 2),
    "partial": Q(cached_tokens__gt=0, prompt_tokens__gt=F("cached_tokens") * 2),
    "miss": Q(cached_tokens=0, prompt_tokens__gt=0),
}
# Those that have a date in UTC.
_MOMENTS = [
    MinValueValidator(datetime.min.replace(tzinfo=UTC)),
    MaxValueValidator(datetime.max.replace(tzinfo=UTC)),
]


class RequestFilter(filters.FilterSet):  # type: ignore[misc]
    q = filters.CharFilter(
        label="Search",
        method="search",
        max_length=500,
        help_text="A request id. For reviewers and admins, also text in a message or reply.",
    )
    tenant = filters.ModelChoiceFilter(
        queryset=Tenant.objects.all(), to_field_name="slug", empty_label="All"
    )
    status = filters.ChoiceFilter(choices=Status.choices, empty_label="All")
    cache = filters.ChoiceFilter(
        label="Prompt reused",
        method="by_cache_outcome",
        choices=[("hit", "Half or more"), ("partial", "Under half"), ("miss", "Nothing")],
        empty_label="All",
    )
    source = filters.ChoiceFilter(choices=Source.choices, empty_label="All")
    period = filters.ChoiceFilter(
        label="Period",
        method="within",
        choices=[(name, f"Past {name}") for name in PERIODS],
        empty_label="All",
    )
    slower_than = filters.NumberFilter("total_ms", "gt", label="Slower than, ms", min_value=0)
    miss_reason = filters.CharFilter()
    habit = filters.CharFilter("reuse__miss__habit", label="Habit")
    conversation = filters.CharFilter()
    key = filters.NumberFilter("key_id", min_value=1, max_value=2**62, decimal_places=0)
    after = filters.IsoDateTimeFilter("created", "gte", validators=_MOMENTS)
    before = filters.IsoDateTimeFilter("created", "lt", validators=_MOMENTS)

    class Meta:
        model = RequestRecord
        fields: list[str] = []

    def search(self, records: Records, name: str, text: str) -> Records:
        by_id = records.filter(request_id=text)
        if not has_role(self.request.user, Role.REVIEWER) or by_id.exists():
            return by_id
        as_stored = json.dumps(text, ensure_ascii=False)[1:-1]
        asked: Func = Cast("messages", TextField())
        for part in MESSAGE_STRUCTURE:
            asked = Replace(asked, Value(part), output_field=TextField())
        records = records.alias(
            stored=Cast("messages", TextField()), asked=asked, replied=Cast("replies", TextField())
        )
        # The first condition spares most rows the second, which copies their text four times.
        in_messages = Q(stored__icontains=as_stored) & Q(asked__icontains=as_stored)
        return records.filter(Q(replied__icontains=as_stored) | in_messages)

    def by_cache_outcome(self, records: Records, name: str, outcome: str) -> Records:
        return records.filter(CACHE_OUTCOMES[outcome])

    def within(self, records: Records, name: str, period: str) -> Records:
        return records.filter(created__gte=timezone.now() - PERIODS[period])
