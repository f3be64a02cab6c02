"""The base of all expressions. Equal nodes are one object, so comparing, hashing and sharing them is free."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_creating = threading.Lock()


class _Interned(type):
    def __call__(cls, *values: Any) -> Any:
        key = (cls, *values)
        node = _instances.get(key)
        if node is None:
            with _creating:
                node = _instances.setdefault(key, super().__call__(*values))
        return node


@dataclass(frozen=True, eq=False, repr=False)
class Node(metaclass=_Interned):
    """Subclasses are frozen dataclasses, built with positional arguments only."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def children(self) -> tuple[Any, ...]:
        """Operands: nodes, and plain integers."""
        return ()

    def rebuild(self, *children: Any) -> Any:
        """This node over other operands, simplified."""
        return self

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self._operands()), default=0)

    @cached_property
    def free(self) -> frozenset[Node]:
        """The loop variables on which the value depends."""
        return frozenset().union(*(child.free for child in self._operands()))

    @cached_property
    def lanes(self) -> int:
        """The width of the vector that the node stands for; 1 for a scalar."""
        return max((child.lanes for child in self._operands()), default=1)

    @cached_property
    def descendants(self) -> list[Node]:
        return walk(*self.children)

    def _operands(self) -> Iterator[Node]:
        return (child for child in self.children if isinstance(child, Node))


def free_in(value: object) -> frozenset[Node]:
    return value.free if isinstance(value, Node) else frozenset()


def walk(*roots: object, into: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Each distinct node under `roots`, operands first. Only nodes that pass `into` are opened."""
    seen: dict[Node, None] = {}

    def visit(node: object) -> None:
        if isinstance(node, Node) and node not in seen:
            if into(node):
                for child in node.children:
                    visit(child)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def find(kind: type[T], *roots: object) -> list[T]:
    """Each distinct node of this kind under `roots`, operands first."""
    nodes = (node for root in roots if isinstance(root, Node) for node in (*root.descendants, root))
    return list({node: None for node in nodes if isinstance(node, kind)})


def contains(kinds: type | tuple[type, ...], *roots: object) -> bool:
    return any(isinstance(node, kinds) for node in find(Node, *roots))


def rewrite(root: T, rule: Callable[[Any], Any], given: Mapping[Any, Any] | None = None) -> T:
    """Rebuild `root` from the leaves up. `rule` returns a node's replacement, or None to keep it.

    The nodes in `given` are replaced as they stand, and not opened. `root` may be a tuple of nodes.
    """
    done = dict(given or {})

    def visit(node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        if node not in done:
            before = node.children
            after = tuple(map(visit, before))
            new = node if after == before else node.rebuild(*after)
            replacement = rule(new)
            done[node] = new if replacement is None else replacement
        return done[node]

    return cast(T, tuple(map(visit, root)) if isinstance(root, tuple) else visit(root))


def substitute(root: T, replacements: Mapping[Any, Any]) -> T:
    """Make all the replacements at once."""
    return rewrite(root, lambda _: None, replacements) if replacements else root
