"""Tells the CUDA errors that a worker survives from those that it does not."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from clm_kernels.backend import DeviceLostError

# cuBLAS and the driver allocate outside torch's allocator, and report failure in their own words.
_OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Make `device` current, as Triton needs, and name what goes wrong on it.

    A lack of memory becomes `torch.OutOfMemoryError`, and a broken context `DeviceLostError`.
    """
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if not _responds(device):
            raise DeviceLostError(f"The GPU has stopped working: {error}") from error
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            raise torch.OutOfMemoryError(str(error)) from error
        raise


def _responds(device: torch.device) -> bool:
    """After a sticky error, such as an illegal address, every later CUDA call fails too."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError:
        return False
    return True
