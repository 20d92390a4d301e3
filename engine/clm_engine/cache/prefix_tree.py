"""Which tokens each cached page holds, and which page to give up next."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from clm_engine.cache.identity import PrefixJournal, page_name, root_name
from clm_kernels.batch import PAGE_TOKENS

Scope = tuple[str, str]
"""Tenant and salt. Nothing is shared between scopes."""

_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Node:
    """One page. A page that is not full is always a leaf, and is copied, never shared."""

    scope: Scope
    parent: "Node | None" = None
    tokens: tuple[int, ...] = ()
    page: int = -1
    children: list["Node"] = field(default_factory=list)
    """Sorted, so that the best match for any tokens is beside their insertion point."""
    users: int = 0
    name: int | None = None
    """Of a full page, in a tree that keeps a journal."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))


class PrefixTree:
    def __init__(self) -> None:
        self._roots: dict[Scope, Node] = {}
        # Oldest first. Paths are unlocked from the leaf up, so the first node is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self.journal: PrefixJournal | None = None
        """Set it while the tree is empty, to learn which full pages come and go."""

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    def match(self, scope: Scope, tokens: Sequence[int], limit: int) -> list[Node]:
        """The root, then the full pages that hold a prefix of `tokens[:limit]`."""
        path = [self._roots.get(scope) or Node(scope)]
        for start in range(0, limit - PAGE_TOKENS + 1, PAGE_TOKENS):
            page_tokens = tuple(tokens[start : start + PAGE_TOKENS])
            children = path[-1].children
            at = bisect_left(children, page_tokens, key=_tokens)
            if at == len(children) or children[at].tokens != page_tokens:
                break
            path.append(children[at])
        return path

    def nearest_child(self, node: Node, tokens: tuple[int, ...]) -> tuple[Node | None, int]:
        """The child that begins with the most of `tokens`, and how many those are."""
        at = bisect_left(node.children, tokens, key=_tokens)
        neighbours = node.children[max(at - 1, 0) : at + 1]
        matches = [(child, common_length(child.tokens, tokens)) for child in neighbours]
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def insert(self, parent: Node, tokens: tuple[int, ...], page: int) -> tuple[Node, int | None]:
        """Offer a page below a locked node. Returns its node, and any page made redundant."""
        nearest, shared = self.nearest_child(parent, tokens)
        if nearest and shared == len(tokens):
            return nearest, page
        at = bisect_left(parent.children, tokens, key=_tokens)
        before = parent.children[at - 1] if at else None
        if before and before.tokens == tokens[: len(before.tokens)]:
            redundant = before.page
            before.tokens, before.page = tokens, page
            self._announce(before, parent)
            return before, redundant
        node = Node(parent.scope, parent, tokens, page)
        parent.children.insert(at, node)
        self._idle[node] = None
        self._announce(node, parent)
        return node, None

    def lock(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            node.users += 1
            self._idle.pop(node, None)
            if node.parent is None:
                self._roots[node.scope] = node

    def unlock(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.users -= 1
            if node.parent is None:
                self._drop_if_empty(node)
            elif not node.users:
                self._idle[node] = None

    def touch(self, node: Node) -> None:
        """Count a use of a node whose parent is locked."""
        if node in self._idle:
            self._idle.move_to_end(node)

    def evict(self) -> int:
        """Give up the least recently used page."""
        node, _ = self._idle.popitem(last=False)
        assert node.parent is not None
        siblings = node.parent.children
        del siblings[bisect_left(siblings, node.tokens, key=_tokens)]
        if node.parent.parent is None:
            self._drop_if_empty(node.parent)
        if self.journal and node.name is not None:
            self.journal.note(node.name, cached=False)
        return node.page

    def __iter__(self) -> Iterator[Node]:
        pending = [child for root in self._roots.values() for child in root.children]
        while pending:
            node = pending.pop()
            pending += node.children
            yield node

    def _announce(self, node: Node, parent: Node) -> None:
        if self.journal and len(node.tokens) == PAGE_TOKENS:
            if parent.name is None:
                parent.name = root_name(self.journal.model, parent.scope)
            node.name = page_name(parent.name, node.tokens)
            self.journal.note(node.name, cached=True)

    def _drop_if_empty(self, root: Node) -> None:
        if not root.users and not root.children:
            del self._roots[root.scope]
