"""The stored form of one measure over one span of time: numbers by series and position."""

import numpy as np
from numpy.typing import NDArray

ENTRY = np.dtype([("series", "<u4"), ("position", "<u2"), ("value", "<i8")])
"""Another layout needs other names for the measures, or a migration."""

Entries = NDArray[np.void]


def unpack(stored: bytes | memoryview) -> Entries:
    return np.frombuffer(stored, ENTRY)


def merge(*parts: Entries) -> Entries:
    """One entry for each series and position, with the sum of their values."""
    entries = np.concatenate(parts)
    keys = entries["series"].astype(np.int64) << 16 | entries["position"]
    order = keys.argsort(kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    merged: NDArray[np.void] = entries[order[firsts]]
    merged["value"] = np.add.reduceat(entries["value"][order], firsts)
    return merged
