import os
import shutil

import pytest
from django.utils import translation

from tests.serving import Server

# Triton reads this when it is first imported, which Transformers may do in any test.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One real `clm serve` with the 135M model in float32, shared by all tests."""
    with Server(
        tmp_path_factory.mktemp("server"),
        api_key="clm-key-for-tests",
        admin_password="password-for-tests",
        metrics_token="metrics-token-for-tests",
    ) as started:
        yield started.wait_until_ready()


@pytest.fixture(autouse=True)
def _english():
    """A request's language stays active in the thread that served it."""
    translation.deactivate()
