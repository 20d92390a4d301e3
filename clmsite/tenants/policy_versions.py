"""Every policy that a tenant has had, from the tenant's history."""

from dataclasses import dataclass
from datetime import datetime

from clmsite.tenants.knobs import differences
from clmsite.tenants.models import Tenant
from clmsite.tenants.policy import Policy


@dataclass(frozen=True)
class PolicyVersion:
    number: int
    created: datetime
    author: str | None
    policy: Policy
    before: Policy
    """For the first version, the defaults."""

    @property
    def changes(self) -> list[tuple[str, object, object]]:
        return differences(self.before, self.policy)


def policy_versions(tenant: Tenant) -> dict[int, PolicyVersion]:
    """By number, newest first."""
    columns = ("policy_version", "history_date", "history_user__username", "policy_data")
    versions: dict[int, PolicyVersion] = {}
    before = Policy()
    for number, when, author, data in tenant.history.order_by("history_id").values_list(*columns):
        if number not in versions:
            versions[number] = PolicyVersion(number, when, author, Policy(**data), before)
            before = versions[number].policy
    return dict(reversed(versions.items()))
