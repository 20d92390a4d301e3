from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.utils.translation import gettext_lazy as _

_RANGE = [MinValueValidator(1), MaxValueValidator(7 * 86_400_000)]


class Priority(models.TextChoices):
    INTERACTIVE = "interactive", _("Interactive")
    BATCH = "batch", _("Batch")


class Objective(models.Model):
    """What the P99 of one priority should stay under. Read it with `selectors.objectives`."""

    priority = models.CharField(primary_key=True, max_length=16, choices=Priority)
    first_token_ms = models.PositiveIntegerField(_("First token, ms"), validators=_RANGE)
    total_ms = models.PositiveIntegerField(_("Total time, ms"), validators=_RANGE)

    def __str__(self) -> str:
        return self.priority

    def limit_ms(self, measure: str) -> int:
        return self.first_token_ms if measure == "first_token" else self.total_ms
