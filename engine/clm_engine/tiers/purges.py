"""Which KV a purge means, in a tier and in the pool.

A page is useless without those before it. So a prefix is cut at its first page that no hold needs,
and all that continues that page goes with it. A prefix of less than a page takes each first page
that begins with it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from clm_engine.cache.identity import page_key, root_key
from clm_engine.cache.kv_cache import KVCache
from clm_engine.cache.prefix_tree import Scope
from clm_engine.protocol import Purge
from clm_engine.tiers.pages import Label, pages_of
from clm_kernels.batch import PAGE_TOKENS


def covers(purge: Purge, scope: Scope) -> bool:
    return scope[0] == purge.tenant and purge.cache_salt in (None, scope[1])


def cut(purge: Purge, scope: Scope, held: Set[str]) -> tuple[str, list[int]]:
    """The key from which on everything goes that is not held, and the tokens that lead to it."""
    key, length = root_key(scope), 0
    for page in pages_of(scope, purge.tokens):
        key, length = page.key, length + PAGE_TOKENS
        if key not in held:
            break
    return key, list(purge.tokens[:length])


def purged_entries(labels: Iterable[Label], purges: Sequence[Purge], held: Set[str]) -> list[str]:
    """Their ids, whichever model computed them."""
    by_scope: dict[Scope, list[Label]] = defaultdict(list)
    for label in labels:
        by_scope[label.tenant, label.salt].append(label)
    purged: set[str] = set()
    for scope, own in by_scope.items():
        family: dict[str, list[Label]] = defaultdict(list)
        for label in own:
            family[label.key].append(label)
            family[label.parent].append(label)
        for purge in (purge for purge in purges if covers(purge, scope)):
            reached = _reached(family, purge, scope, held) if purge.tokens else own
            purged.update(
                label.id
                for label in reached
                if label.key not in held and label.computed <= purge.issued
            )
    return list(purged)


def _reached(
    family: dict[str, list[Label]], purge: Purge, scope: Scope, held: Set[str]
) -> list[Label]:
    """`family` has, by key, the entries with that key and their children."""
    _, leading = cut(purge, scope, held)
    # Each page of the prefix is a start of its own, since one before it may be missing.
    keys = [root_key(scope), *(page.key for page in pages_of(scope, purge.tokens))]
    pending = keys[len(leading) // PAGE_TOKENS :]
    if not leading:
        pending = [first.key for first in family.get(keys[0], ()) if _opens(purge, first.opening)]
    seen, reached = set(pending), []
    while pending:
        for label in family.get(pending.pop(), ()):
            reached.append(label)
            if label.key not in seen:
                seen.add(label.key)
                pending.append(label.key)
    return reached


def _opens(purge: Purge, first_page: Sequence[int]) -> bool:
    return all(ours == theirs for ours, theirs in zip(purge.tokens, first_page, strict=False))


def purge_pool(cache: KVCache, purge: Purge, held: Set[str]) -> list[int]:
    """Returns the pages freed. Those that a running request uses stay."""
    tree, freed = cache.tree, []
    for scope in [scope for scope in tree.scopes if covers(purge, scope)]:
        key, leading = cut(purge, scope, held)
        path = tree.match(scope, leading, len(leading))
        if (len(path) - 1) * PAGE_TOKENS < len(leading):
            continue
        reached = [(path[-1], key)]
        for node, key in reached:
            reached += [
                (child, page_key(key, child.tokens) if len(child.tokens) == PAGE_TOKENS else "")
                for child in node.children
                if node.parent or _opens(purge, child.tokens)
            ]
        for node, key in reversed(reached):
            if node.parent and not (node.users or node.children or key in held):
                freed.append(tree.remove(node))
    cache.free += freed
    return freed
