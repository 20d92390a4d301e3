"""Finds an end user's rows."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from clmsite.contexts.models import Context
from clmsite.erasure.keys import FIELDS, key_of
from clmsite.erasure.models import Erasure, Kind
from clmsite.experiments.models import Feedback, Unit
from clmsite.history.models import Session, Summary
from clmsite.monitoring.models import RequestRecord
from clmsite.patterns.models import Example, Pattern, Status

LABELS = {
    "requests": "Requests, with their messages and replies",
    "sessions": "Sessions",
    "summaries": "Summaries",
    "examples": "Examples of patterns",
    "candidates": "Unreviewed phrases that were quoted from them",
    "feedback": "Feedback flags",
    "units": "Units of experiments",
    "contexts": "Named contexts",
}
LEEWAY = timedelta(seconds=30)
"""For requests that were under way to make their rows."""
BATCH_SIZE = 500
_SENT = ("requests", "sessions", "summaries")


@dataclass(frozen=True)
class Found:
    ids: dict[str, list[int]]
    """By the names in `LABELS`."""
    sessions: set[str]
    conversations: set[str]
    patterns_to_review: list[str]

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(self.ids[name]) for name in LABELS}


MODELS: dict[str, Any] = {
    "examples": Example,
    "candidates": Pattern,
    "units": Unit,
    "feedback": Feedback,
    "summaries": Summary,
    "sessions": Session,
    "requests": RequestRecord,
}
"""In the order of deletion. The rest is found through the requests, so they go last."""


def erasures() -> QuerySet[Erasure]:
    return Erasure.objects.select_related("tenant").defer("sessions", "conversations")


def earlier(erasure: Erasure) -> QuerySet[Erasure]:
    return erasures().filter(tenant=erasure.tenant, kind=erasure.kind, key=erasure.key)


def reach(erasure: Erasure) -> datetime:
    """A server that follows late must not take what the person has sent since."""
    end = erasure.created + LEEWAY
    return end if timezone.now() > end else datetime.max.replace(tzinfo=UTC)


def covers(erasure: Erasure, sender: Mapping[str, str]) -> bool:
    """For a request that has no row yet."""
    named = any(sender.get(field) == erasure.key for field in FIELDS[Kind(erasure.kind)])
    return named or sender.get("session_key") in erasure.sessions


def find(erasure: Erasure) -> Found:
    """A session goes whole, since each of its requests has the earlier turns."""
    tenant, fields = erasure.tenant, FIELDS[Kind(erasure.kind)]
    in_time = Q(tenant=tenant, created__lte=reach(erasure))
    tables = {name: MODELS[name].objects.filter(in_time).order_by() for name in _SENT}

    def named(rows: QuerySet[Any, Any]) -> list[Any]:
        return [row for field in fields for row in rows.filter(**{field: erasure.key})]

    sessions = set(erasure.sessions)
    for table in tables.values():
        sessions.update(named(table.values_list("session_key", flat=True)))
    sessions.discard("")

    ids, conversations = dict[str, list[int]](), set(erasure.conversations)
    for name, table in tables.items():
        columns = table.values_list("pk", "conversation")
        rows = dict([*named(columns), *_among(columns, "session_key", sessions)])
        ids[name] = sorted(rows)
        conversations.update(filter(None, rows.values()))

    flags = Feedback.objects.filter(tenant=tenant).values_list("pk", flat=True)
    ids["feedback"] = _among(flags, "conversation", conversations)
    ids["units"] = _units(ids["requests"])
    examples = Example.objects.values_list("pk", "pattern")
    quoting = dict(_among(examples, "request", ids["requests"]))
    ids["examples"] = list(quoting)
    patterns = _among(Pattern.objects.all(), "pk", set(quoting.values()))
    ids["candidates"] = [each.pk for each in patterns if _is_untouched(each)]
    ids["contexts"] = _contexts(erasure)
    reviewed = sorted(each.slug for each in patterns if not _is_untouched(each))
    return Found(ids, sessions, conversations, reviewed)


def _is_untouched(pattern: Pattern) -> bool:
    """One person can repeat a phrase often enough to have it mined. A common one is found again."""
    return pattern.from_request_log and (pattern.status, pattern.revision) == (Status.CANDIDATE, 1)


def _units(request_ids: list[int]) -> list[int]:
    places = RequestRecord.objects.order_by().values_list("reuse__experiment", flat=True)
    by_arm = defaultdict(set)
    for place in filter(None, _among(places, "pk", request_ids)):
        by_arm[place["arm"]].add(place["unit"])
    units = Unit.objects.values_list("pk", flat=True)
    return [pk for arm, keys in by_arm.items() for pk in _among(units.filter(arm=arm), "key", keys)]


def _contexts(erasure: Erasure) -> list[int]:
    """A context has a salt, but no user."""
    if erasure.kind != Kind.SALT:
        return []
    tenant, until = erasure.tenant, reach(erasure)
    kept = Context.objects.filter(tenant=tenant, ended=None, created__lte=until)
    salts = kept.values_list("pk", "cache_salt")
    return [
        pk for pk, salt in salts if key_of(tenant.cache_identity, Kind.SALT, salt) == erasure.key
    ]


def _among(rows: QuerySet[Any, Any], field: str, values: Collection[object]) -> list[Any]:
    """In batches, since a query takes only so many values."""
    listed = list(values)
    batches = (listed[at : at + BATCH_SIZE] for at in range(0, len(listed), BATCH_SIZE))
    return [row for batch in batches for row in rows.filter(**{f"{field}__in": batch})]
