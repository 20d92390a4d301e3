"""What a server needs before anyone can use it: an admin, a tenant and a key."""

import logging
from dataclasses import dataclass

from django.conf import settings
from django.db import transaction
from django.db.models import Q

from clmsite.console.models import Role, User
from clmsite.console.services import create_user, new_password
from clmsite.tenants.models import ApiKey, Tenant, key_digest
from clmsite.tenants.services import create_key, default_tenant

logger = logging.getLogger(__name__)

ADMIN_USERNAME = "admin"


@dataclass(frozen=True, kw_only=True)
class FirstStart:
    """What this start made. Only hashes are stored, so print the secrets now."""

    admin_username: str | None
    """None if the console already had an admin."""
    admin_password: str | None
    """None also if it came from CLM_ADMIN_PASSWORD: given secrets stay out of logs."""
    api_key: str | None
    """None if the default tenant already had a key, or it came from CLM_API_KEY."""


@transaction.atomic
def first_start() -> FirstStart:
    """Make whatever is missing. Safe to call at every start."""
    username, password = _ensure_admin()
    return FirstStart(
        admin_username=username, admin_password=password, api_key=_ensure_key(default_tenant())
    )


def _ensure_admin() -> tuple[str | None, str | None]:
    if User.objects.filter(Q(role=Role.ADMIN) | Q(username=ADMIN_USERNAME)).exists():
        return None, None
    given = settings.CLM.admin_password
    password = given or new_password()
    create_user(ADMIN_USERNAME, Role.ADMIN, password)
    return ADMIN_USERNAME, None if given else password


def _ensure_key(tenant: Tenant) -> str | None:
    given = settings.CLM.api_key
    if given is None:
        return None if tenant.keys.exists() else create_key(tenant, "First key")[1]
    key = ApiKey.objects.filter(digest=key_digest(given)).first()
    if key is None:
        create_key(tenant, "CLM_API_KEY", given)
    elif key.revoked:
        logger.warning("The key in CLM_API_KEY was revoked and stays so. Set another value.")
    return None
