"""Fills a starting engine's pool with the hottest prefixes that its tiers have."""

import time
from collections.abc import Sequence

from clm_engine.cache.identity import root_key
from clm_engine.cache.kv_cache import KVCache
from clm_engine.protocol import CacheOptions
from clm_engine.tiers.pages import FOREVER, Label, pages_of
from clm_engine.tiers.saver import Saver
from clm_engine.tiers.store import READERS, Store
from clm_kernels.backend import Backend
from clm_kernels.batch import PAGE_TOKENS


def hottest_prefixes(labels: Sequence[Label], pages: int) -> list[list[Label]]:
    """Chains from a first page on, hottest first, with at most so many pages among them."""
    now, chosen = time.time(), dict[str, Label]()
    for label in sorted(labels, key=lambda label: -label.rank):
        reachable = label.parent in chosen or label.parent == root_key((label.tenant, label.salt))
        if len(chosen) < pages and reachable and (label.held or label.expires > now):
            chosen.setdefault(label.key, label)
    parents = {label.parent for label in chosen.values()}
    chains = [[label] for label in chosen.values() if label.key not in parents]
    for chain in chains:
        while parent := chosen.get(chain[-1].parent):
            chain.append(parent)
    return [chain[::-1] for chain in chains]


class Preloader:
    def __init__(self, backend: Backend, cache: KVCache, store: Store, saver: Saver) -> None:
        self._backend, self._cache, self._store, self._saver = backend, cache, store, saver
        self._tokens: dict[str, list[int]] = {}

    def load(self, pages: int, deadline: float) -> None:
        for chain in hottest_prefixes(self._store.labels().result(), pages):
            self._load_chain(chain, deadline)

    def _load_chain(self, chain: list[Label], deadline: float) -> None:
        """An entry has its tokens, so a prefix is learnt as it is read."""
        cache, last = self._cache, chain[-1]
        scope, known = (last.tenant, last.salt), [x for x in chain if x.key in self._tokens]
        tokens = [token for label in known for token in self._tokens[label.key]]
        match = cache.match(scope, [*tokens, -1])
        lease = cache.acquire(tokens, match) if match.length == len(tokens) else None
        if lease is None:
            return
        life = None if last.held or last.expires == FOREVER else last.expires - time.time()
        lease.caching = CacheOptions(ttl=life)
        page = self._saver.content(lease.pages[-1]) if known else None
        for start in range(len(known), len(chain), 2 * READERS):
            some = chain[start : start + 2 * READERS]
            reads = [self._store.read(label.key, self._store.tiers) for label in some]
            for label, read in zip(some, reads, strict=True):
                found = read.result()
                if found is None or time.monotonic() > deadline or not cache.free:
                    cache.release(lease)
                    return
                tokens += found.tokens
                page = next(pages_of(scope, tokens, after=page))
                cache.grow(lease, len(tokens))
                self._backend.write_page(lease.pages[-1], found.kv)
                cache.advance(lease, lease.computed + PAGE_TOKENS)
                self._saver.note(lease.pages[-1], page)
                self._tokens[label.key] = found.tokens
        cache.release(lease)
