from rest_framework.routers import BaseRouter

from clmsite.patterns.api.patterns import PatternViewSet
from clmsite.patterns.api.whitelist import ChangeViewSet, VersionViewSet, WhitelistViewSet

_TENANT = r"tenants/(?P<tenant>[-\w]+)"


def register(api: BaseRouter) -> None:
    api.register(f"{_TENANT}/patterns", PatternViewSet, basename="pattern")
    api.register(f"{_TENANT}/whitelist", WhitelistViewSet, basename="whitelist")
    api.register(f"{_TENANT}/whitelist/versions", VersionViewSet, basename="version")
    api.register(f"{_TENANT}/whitelist/changes", ChangeViewSet, basename="change")
