"""Token ids of recently seen stretches of prompt text."""

import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence

_ENTRY_OVERHEAD_BYTES = 400

_Key = tuple[Hashable, str]


class PieceCache:
    """A thread-safe LRU of bounded size. An entry is found only in the scope that stored it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[_Key, tuple[Sequence[int], int]] = OrderedDict()
        self._lock = threading.Lock()
        self.used_bytes = 0

    def get(self, scope: Hashable, text: str) -> Sequence[int] | None:
        key = (scope, text)
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, scope: Hashable, text: str, token_ids: Sequence[int]) -> None:
        packed = array("I", token_ids)
        size = sys.getsizeof(text) + sys.getsizeof(packed) + _ENTRY_OVERHEAD_BYTES
        key = (scope, text)
        with self._lock:
            if size > self._max_bytes or key in self._entries:
                return
            self._entries[key] = (packed, size)
            self.used_bytes += size
            while self.used_bytes > self._max_bytes:
                _, (_, freed) = self._entries.popitem(last=False)
                self.used_bytes -= freed
