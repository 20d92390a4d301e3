"""Reads of prices and spend."""

from dataclasses import fields

from clmsite.costs.models import PriceList
from clmsite.costs.pricing import Prices

PRICE_FIELDS = [field.name for field in fields(Prices)]


def current_prices() -> Prices:
    return Prices(**PriceList.objects.order_by("pk").values(*PRICE_FIELDS).last() or {})
