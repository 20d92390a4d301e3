"""Erases an end user.

Whoever is asked writes an `Erasure` and carries it out. Every server then carries it out again,
for its own requests under way, unwritten records and memory. Rows go by sender. Caches are shared
by prefix and know no sender, so the whole tenant's go, except what a context or template holds.
"""

import threading
import time
from datetime import timedelta

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from clmsite.contexts import ledger
from clmsite.contexts.models import Context
from clmsite.costs import services as costs
from clmsite.database import compaction
from clmsite.erasure import selectors, serving
from clmsite.erasure.keys import key_of
from clmsite.erasure.models import Erasure, Kind
from clmsite.erasure.selectors import BATCH_SIZE, MODELS, Found
from clmsite.history.embeddings import forget_embeddings
from clmsite.layers.hub import invalidate
from clmsite.misses import journal
from clmsite.misses import services as misses
from clmsite.monitoring import recorder
from clmsite.patterns import rollups as pattern_rollups
from clmsite.patterns.changes import writing
from clmsite.rollups import services as rollups
from clmsite.tenants.models import Tenant
from clmsite.workers import registry
from clmsite.workers.address import local_origin
from clmsite.workers.selectors import worker_statuses

WAIT_SECONDS = 15.0
FOLLOWED_FOR = timedelta(days=1)
"""By a server that could not reach the database meanwhile."""

_started = timezone.now()
_purges_ordered: dict[int, float] = {}
"""By the id of each erasure that this server has carried out, a Unix time."""
_following = threading.Lock()


def plan(tenant: Tenant, kind: str, identifier: str) -> Erasure:
    """An unsaved erasure, with what it would take now."""
    key = key_of(tenant.cache_identity, kind, identifier)
    if not key:
        raise ValidationError({"identifier": "Name whom to erase."})
    if kind == Kind.CONVERSATION and not (key.isascii() and key.isalnum() and len(key) <= 64):
        raise ValidationError({"identifier": "Give a `conversation` as the request log has it."})
    recorder.flush()
    erasure = Erasure(tenant=tenant, kind=kind, key=key)
    found = selectors.find(erasure)
    erasure.counts, erasure.patterns_to_review = found.counts, found.patterns_to_review
    erasure.sessions = sorted(found.sessions)
    return erasure


def erase(tenant: Tenant, author: str, kind: str, identifier: str, reference: str = "") -> Erasure:
    """Waits a while for a running server and its workers. If it is not `finished` by then, they
    finish it when they can."""
    erasure = plan(tenant, kind, identifier)
    erasure.author, erasure.reference = author, reference
    erasure.counts = dict.fromkeys(erasure.counts, 0)
    erasure.clean_fields()
    erasure.save()
    if not registry.current():
        _carry_out(erasure)
    has_server = registry.current() or settings.CLM.redis_url or local_origin()
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        follow()
        erasure.refresh_from_db()
        if erasure.finished or not has_server or time.monotonic() > deadline:
            return erasure
        time.sleep(0.1)


def follow() -> None:
    """In a server: carry out each erasure once, and note when the workers have too."""
    if not registry.current():
        return
    with _following:
        since = max(_started, timezone.now() - FOLLOWED_FOR)
        due = Erasure.objects.filter(Q(finished=None) | Q(created__gte=since)).order_by("pk")
        for pk, finished in list(due.values_list("pk", "finished")):
            if pk not in _purges_ordered:
                erasure = Erasure.objects.select_related("tenant").get(pk=pk)
                if ordered := _carry_out(erasure):
                    _purges_ordered[pk] = ordered
            if pk in _purges_ordered and not finished:
                _finish_if_purged(pk)


def prune() -> None:
    followed = Erasure.objects.filter(finished__lt=timezone.now() - FOLLOWED_FOR)
    followed.exclude(sessions=[], conversations=[]).update(sessions=[], conversations=[])


def _carry_out(erasure: Erasure) -> float | None:
    """When it ordered the KV purged. None if something must be tried again."""
    tenant = erasure.tenant
    settled = serving.stop_requests(erasure)
    settled &= recorder.flush()
    # Their requests still count in the sums, which name nobody.
    for sums in (rollups, costs, misses, pattern_rollups):
        sums.roll_up()
    found = selectors.find(erasure)
    _note(erasure, found)
    journal.erase(tenant.pk, found.conversations)
    _delete(erasure, found)
    transaction.on_commit(compaction.scrub, robust=True)
    if not (settled and invalidate(tenant.cache_identity, "L1", "L2", "L3", "L4")):
        return None
    forget_embeddings(tenant.cache_identity)
    ordered = timezone.now().timestamp()
    with ledger.changing():
        ledger.order_purge(tenant)
    return ordered


@transaction.atomic
def _note(erasure: Erasure, found: Found) -> None:
    """Before the rows go, so that whoever comes next can still follow them."""
    stored = Erasure.objects.select_for_update().get(pk=erasure.pk)
    stored.sessions = sorted({*stored.sessions, *found.sessions})
    stored.conversations = sorted({*stored.conversations, *found.conversations})
    stored.patterns_to_review = sorted({*stored.patterns_to_review, *found.patterns_to_review})
    stored.save()


def _delete(erasure: Erasure, found: Found) -> None:
    """In batches, so that SQLite's one write lock is soon free again."""
    for name, model in MODELS.items():
        ids = found.ids[name]
        for start in range(0, len(ids), BATCH_SIZE):
            with writing(erasure.tenant):
                rows = model.objects.filter(pk__in=ids[start : start + BATCH_SIZE]).only("pk")
                _count(erasure, name, rows.delete()[1].get(model._meta.label, 0))
    for pk in found.ids["contexts"]:
        with ledger.changing():
            for context in Context.objects.filter(pk=pk, ended=None):
                ledger.end(context)
                Context.objects.filter(pk=pk).update(name="")
                _count(erasure, "contexts", 1)


def _count(erasure: Erasure, name: str, deleted: int) -> None:
    stored = Erasure.objects.select_for_update().only("counts").get(pk=erasure.pk)
    stored.counts[name] += deleted
    stored.save(update_fields=["counts"])


def _finish_if_purged(pk: int) -> None:
    """A worker that is away finds the order in the manifest when it is back."""
    away = ("lost", "stopped")
    reports = {w.name: w.stats for w in worker_statuses() if w.stats and w.state not in away}
    purged = [stats.purged_until >= _purges_ordered[pk] for stats in reports.values()]
    if purged and all(purged) and compaction.empty_log():
        unfinished = Erasure.objects.filter(pk=pk, finished=None)
        unfinished.update(finished=timezone.now(), workers=sorted(reports))
