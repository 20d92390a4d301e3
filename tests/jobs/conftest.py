import pytest

from tests.site.conftest import configure, sign_in, tenant  # noqa: F401


@pytest.fixture(autouse=True)
def _own_folder(configure, tmp_path):  # noqa: F811
    configure(data_dir=tmp_path)
