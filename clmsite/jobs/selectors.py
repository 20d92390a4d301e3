"""Reads of runs."""

from django.db.models import QuerySet

from clmsite.jobs.models import Run


def runs() -> QuerySet[Run]:
    return Run.objects.select_related("tenant")


def last_run(kind: str) -> Run | None:
    return runs().filter(kind=kind, started__isnull=False).order_by("-started").first()
