"""Importing this skips a test module where there is no Triton.

The kernels run in Triton's interpreter, which `tests/conftest.py` selects where there is no GPU.
"""

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is available on Linux only")

INTERPRETED = triton.knobs.runtime.interpret
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
