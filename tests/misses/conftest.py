import pytest

from tests.misses.rig import Site
from tests.site.conftest import log, new_record, sign_in, tenant  # noqa: F401


@pytest.fixture
def site():
    return Site()
