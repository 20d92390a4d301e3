"""The texts that this server's chats have needed, kept in memory."""

import threading
from collections import OrderedDict

from clmsite.contexts import selectors, snapshot
from clmsite.contexts.models import Version
from clmsite.contexts.retrieval import Index

MAX_TOKENS = 10_000_000
"""About 200 MB, with the indexes."""

_indexes: OrderedDict[str, tuple[Index, int]] = OrderedDict()
_lock = threading.Lock()


def cached(version: Version) -> Index | None:
    with _lock:
        if version.hold_id not in _indexes:
            return None
        _indexes.move_to_end(version.hold_id)
        return _indexes[version.hold_id][0]


def load(version: Version) -> Index:
    """Raises `ContextError` if the version has gone."""
    if index := cached(version):
        return index
    index = Index(selectors.document_of(version))
    with _lock:
        index = _indexes.setdefault(version.hold_id, (index, version.tokens))[0]
        while len(_indexes) > 1 and sum(size for _, size in _indexes.values()) > MAX_TOKENS:
            _indexes.popitem(last=False)
    return index


def forget_ended() -> None:
    in_use = snapshot.latest().holds
    with _lock:
        for key in [key for key in _indexes if key not in in_use]:
            del _indexes[key]
