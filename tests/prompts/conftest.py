import pytest

from clmsite.prompts import drafting, services
from tests.site.conftest import sign_in, tenant  # noqa: F401


@pytest.fixture
def reviewer(sign_in):  # noqa: F811
    return sign_in("reviewer")


@pytest.fixture
def support(tenant):  # noqa: F811
    draft = drafting.draft(tenant, "Be kind.\nName: {{ name }}", [{"name": "name"}])
    version = services.create_template(tenant, "setup", "support", draft)
    services.publish(version, "setup")
    return version.template
