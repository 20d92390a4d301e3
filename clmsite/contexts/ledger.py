"""What every change to contexts goes through, and the removal of what has ended."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from django.db import transaction
from django.utils import timezone

from clmsite.contexts.models import (
    IN_USE,
    Content,
    Context,
    Ledger,
    PurgeOrder,
    Version,
    VersionState,
)
from clmsite.contexts.snapshot import KEEP_PURGES
from clmsite.tenants.models import Tenant
from clmsite.workers import manifest

PURGE_TOKENS = 64
"""A purge takes all that continues its prefix, so it need keep no more of a deleted text."""
MAX_PURGES = 200
"""For one tenant. Then one purge of all its unheld KV stands for them."""


@contextmanager
def changing() -> Iterator[None]:
    """One writer at a time. This server sees the change at once, and others within a second."""
    with transaction.atomic():
        ledger = Ledger.objects.select_for_update().get_or_create(pk=1)[0]
        yield
        ledger.stamp = secrets.token_hex(16)
        ledger.save()
        transaction.on_commit(manifest.deliver, robust=True)


def retire(version: Version, state: VersionState, error: str = "") -> None:
    """Its text and its KV go. Its row stays, as the context's history."""
    _purge_version(version)
    Content.objects.filter(pk=version.pk).delete()
    Version.objects.filter(pk=version.pk).update(state=state, error=error)


def end(context: Context) -> None:
    for version in context.versions.filter(content__isnull=False):
        _purge_version(version)
    if context.scattered:
        order_purge(context.tenant)
    Content.objects.filter(version__context=context).delete()
    # Their sizes and times stay, for what the context has cost.
    context.versions.filter(state__in=IN_USE).update(state=VersionState.REPLACED)
    context.versions.update(filename="", fingerprint="", warnings=[])
    context.ended, context.cache_salt = context.held_until(timezone.now()), ""
    context.save(update_fields=["ended", "cache_salt"])


def purge_tenant(tenant: Tenant) -> None:
    """End its contexts and remove all its KV. Call it in the transaction that deletes the tenant
    or switches its text storage off."""
    with changing():
        for context in tenant.contexts.filter(ended=None):
            end(context)
        tenant.contexts.update(name="")
        order_purge(tenant)


def order_purge(tenant: Tenant, prefix: Sequence[int] = ()) -> None:
    """Of a prefix, or else of all that no hold needs."""
    PurgeOrder.objects.filter(issued__lt=timezone.now() - KEEP_PURGES).delete()
    earlier = PurgeOrder.objects.filter(cache_identity=tenant.cache_identity)
    tokens = list(prefix[:PURGE_TOKENS]) if earlier.count() < MAX_PURGES else []
    (earlier.filter(tokens=tokens) if tokens else earlier).delete()
    PurgeOrder.objects.create(cache_identity=tenant.cache_identity, tokens=tokens)


def _purge_version(version: Version) -> None:
    for prefix in Content.objects.filter(pk=version.pk).values_list("prefix", flat=True):
        order_purge(version.context.tenant, json.loads(prefix))
