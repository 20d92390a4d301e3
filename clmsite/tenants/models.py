import hashlib
import secrets

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.urls import reverse
from simple_history.models import HistoricalRecords

from clmsite.tenants.policy import Policy

DEFAULT_SLUG = "default"
LOAD_TEST_SLUG = "clm-loadtest"
_RATE_RANGE = [MinValueValidator(1), MaxValueValidator(2_000_000_000)]


def new_cache_identity() -> str:
    return secrets.token_hex(16)


class Tenant(models.Model):
    """The privacy boundary: cached context, drafts and logs never cross it."""

    slug = models.SlugField(
        "name", unique=True, help_text="Letters, digits, hyphens and underscores."
    )
    # The engine's name for the tenant. A later tenant with the same slug inherits no cache.
    cache_identity = models.CharField(
        max_length=32, unique=True, default=new_cache_identity, editable=False
    )
    requests_per_minute = models.PositiveIntegerField(
        null=True, blank=True, validators=_RATE_RANGE, help_text="Empty for no limit."
    )
    tokens_per_minute = models.PositiveIntegerField(
        null=True, blank=True, validators=_RATE_RANGE, help_text="Empty for no limit."
    )
    cache_weight = models.FloatField(
        default=1.0,
        blank=True,
        validators=[MinValueValidator(0.01), MaxValueValidator(1000)],
        help_text="A full cache is divided among tenants by their weights. Room that one leaves "
        "unused goes to the others.",
    )
    store_text = models.BooleanField(
        "store message text",
        default=False,
        help_text="Keep messages and replies in the request log. Counts and timings are always "
        "kept.",
    )
    retention_days = models.PositiveIntegerField(
        "days to keep text",
        default=30,
        validators=[MinValueValidator(1), MaxValueValidator(36_500)],
        help_text="Older text is erased.",
    )
    context_tokens = models.PositiveIntegerField(
        "tokens in named contexts",
        null=True,
        blank=True,
        validators=[MaxValueValidator(2_000_000_000)],
        help_text="The most that are kept warm at once. Empty for as many as the workers can.",
    )
    allow_overrides = models.BooleanField(
        "let requests override the policy",
        default=False,
        help_text="Through the clm object of a chat request.",
    )
    policy_data = models.JSONField(default=dict, blank=True, editable=False)
    policy_version = models.PositiveIntegerField(default=1, editable=False)
    created = models.DateTimeField(auto_now_add=True)

    history = HistoricalRecords()

    class Meta:
        ordering = ["slug"]

    def __str__(self) -> str:
        return self.slug

    def get_absolute_url(self) -> str:
        return reverse("tenants:detail", args=[self.slug])

    def clean(self) -> None:
        # Where file names ignore case, the two would share a watched file of patterns.
        alike = Tenant.objects.filter(slug__iexact=self.slug).exclude(slug=self.slug)
        if self.pk is None and (other := alike.first()):
            raise ValidationError({"slug": f"The tenant {other} has this name, but for its case."})

    @property
    def policy(self) -> Policy:
        return Policy.model_validate(self.policy_data)

    @property
    def is_default(self) -> bool:
        return self.slug == DEFAULT_SLUG


class ApiKey(models.Model):
    tenant = models.ForeignKey(Tenant, on_delete=models.CASCADE, related_name="keys")
    name = models.CharField(max_length=100, help_text="What will use this key.")
    prefix = models.CharField(max_length=16, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created = models.DateTimeField(auto_now_add=True)
    last_used = models.DateTimeField(null=True, editable=False)
    revoked = models.DateTimeField(null=True, editable=False)
    # The ids of the only named contexts that it may use. Null for all of its tenant's.
    contexts = models.JSONField(null=True, editable=False)

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return f"{self.name} ({self.prefix}…)"


def key_digest(token: str) -> str:
    """Keys are long and random, so a fast hash protects them and allows look-up by index."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()
