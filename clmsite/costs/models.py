from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

from clmsite.costs.pricing import Prices

_PRICE_RANGE = [MinValueValidator(0), MaxValueValidator(1_000_000_000)]


def _price(default: float, help_text: str) -> "models.FloatField[float, float]":
    return models.FloatField(default=default, validators=_PRICE_RANGE, help_text=help_text)


class PriceList(models.Model):
    """One row for each edit. The newest prices all usage, past usage too."""

    currency = models.CharField(
        max_length=8, default=Prices.currency, help_text="Only a label, such as USD or CNY."
    )
    input = _price(Prices.input, "For a million prompt tokens that are computed and not kept.")
    cache_write = _price(
        Prices.cache_write, "For a million that are computed and kept, in place of the input price."
    )
    cache_read = _price(Prices.cache_read, "For a million that come from the cache.")
    storage = _price(Prices.storage, "For keeping 1 GB of a named context's KV for 30 days.")
    author = models.CharField(max_length=150, editable=False)
    created = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Prices of {self.created:%Y-%m-%d}"
