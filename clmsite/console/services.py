"""Changes to the console's users."""

import secrets

from axes.utils import reset as reset_lockouts
from django.core.exceptions import ValidationError
from django.db import transaction

from clmsite.console.models import Role, User


def new_password() -> str:
    return secrets.token_hex(10)


def create_user(username: str, role: Role, password: str) -> User:
    user = User(username=username, role=role)
    user.set_password(password)
    user.full_clean()
    user.save()
    return user


def reset_password(user: User) -> str:
    """Give the user a new password, which ends their sessions and lifts a lockout."""
    password = new_password()
    user.set_password(password)
    user.save(update_fields=["password"])
    reset_lockouts(username=user.username)
    return password


@transaction.atomic
def update_user(user: User, *, role: Role, is_active: bool) -> None:
    others = User.objects.select_for_update().filter(is_active=True).exclude(pk=user.pk)
    stays_admin = is_active and role == Role.ADMIN
    if not stays_admin and not any(other.is_admin for other in others):
        raise ValidationError("The console needs one active admin. Appoint another one first.")
    # `createsuperuser` makes an admin whatever the role says; from here on the role decides.
    user.role, user.is_active, user.is_superuser = role, is_active, False
    user.save(update_fields=["role", "is_active", "is_superuser"])
