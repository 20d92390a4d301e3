import random

import pytest

from tests.fuzz.mutation import SEED


@pytest.fixture(params=[1, pytest.param(40, marks=pytest.mark.deep)], ids=["quick", "deep"])
def rounds(request):
    """`rounds(50)` yields 50 sources of chance, or 40 times as many for `make fuzz`."""

    def rounds(count):
        return (random.Random(f"{SEED}/{number}") for number in range(count * request.param))

    return rounds
