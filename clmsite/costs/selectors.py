"""Reads of prices, and of the sizes that storage is priced by."""

from dataclasses import fields

from clmsite.costs.models import KvSize, PriceList
from clmsite.costs.pricing import Prices
from clmsite.workers.selectors import served_models

PRICE_FIELDS = [field.name for field in fields(Prices)]


def current_prices() -> Prices:
    return Prices(**PriceList.objects.order_by("pk").values(*PRICE_FIELDS).last() or {})


def last_edit() -> PriceList | None:
    """None while the prices are still the examples."""
    return PriceList.objects.order_by("pk").last()


def served_kv_sizes() -> dict[str, int]:
    return {served.info.model: served.info.kv_bytes_per_token for served in served_models()}


def stored_kv_sizes() -> dict[str, int]:
    return dict(KvSize.objects.values_list("model", "bytes_per_token"))
