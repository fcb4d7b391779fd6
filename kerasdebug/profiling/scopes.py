"""Finds the row that an operation belongs to, from the name scopes that Keras opens."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

_FUNCTION = re.compile(r"\bp?jit\([^)]*\)")
_TRANSFORMS = re.compile(r"\w+\(|\)")
_BACKWARD = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/|\btranspose\(")
_NUMBER = re.compile(r"_\d+$")


@dataclass(frozen=True)
class LayerScope:
    """One call in a step.

    Attributes:
        name: The row's name.
        parent: The row that made the call, or None for an outermost one.
        scope: The layer's own name, or a plain operation's class name.
        is_layer: Only a layer opens a scope.
    """

    name: str
    parent: str | None
    scope: str
    is_layer: bool = True


# For each row, and None for the top: the row behind each scope that opens directly inside it.
Tree = dict[str | None, dict[str, str]]


def is_backward(operation: str) -> bool:
    return bool(_BACKWARD.search(operation))


def as_backward(operation: str) -> str:
    return f"gradients/{operation}"


class Scopes:
    """Maps operations to rows.

    Args:
        rows: In the order in which the calls finished.
        numbered: Whether a scope that is opened again gets a number, as on TensorFlow.
        operations: The names to be mapped, which show how the scopes were numbered.

    Attributes:
        merged: For each row whose operations can't be told from an earlier call's, that call.
    """

    def __init__(
        self, rows: Sequence[LayerScope], numbered: bool, operations: Collection[str]
    ) -> None:
        self.merged: dict[str, str] = {}
        self._numbered = numbered
        if numbered:
            # Older Keras opens each scope twice, and the operations are in the second.
            trees = (_numbered_tree(rows, openings) for openings in (1, 2))
            self._tree = max(trees, key=lambda tree: _rows_reached(tree, operations))
        else:
            self._tree = self._plain_tree(rows)

    def row_of(self, operation: str) -> str | None:
        if self._numbered:
            return _descend(self._tree, operation, forgives_numbers=True)
        return _descend(self._tree, _TRANSFORMS.sub("", _FUNCTION.sub("", operation)))

    def _plain_tree(self, rows: Sequence[LayerScope]) -> Tree:
        tree: Tree = {None: {}}
        children: dict[str | None, list[LayerScope]] = {}
        for row in rows:
            if row.is_layer:
                children.setdefault(row.parent, []).append(row)
        waiting = list(children.get(None, ()))
        for row in waiting:
            inside = tree.setdefault(self.merged.get(row.parent or "", row.parent), {})
            first = inside.setdefault(_TRANSFORMS.sub("", row.scope), row.name)
            if first != row.name:
                self.merged[row.name] = first
            waiting += children.get(row.name, ())
        # `stateless_call` opens no scope, so the outermost one may be missing.
        for outermost in list(tree[None].values()):
            tree[None] = tree.get(outermost, {}) | tree[None]
        return tree


def _numbered_tree(rows: Sequence[LayerScope], openings: int) -> Tree:
    """Name the scopes as a TensorFlow graph does: "dense", "dense_1" and on, ignoring case."""
    tree: Tree = {}
    taken: dict[str | None, Counter[str]] = {}
    for row in rows:
        uses = taken.setdefault(row.parent, Counter())
        for _ in range(openings if row.is_layer else 1):
            scope, number = row.scope, uses[row.scope.lower()]
            uses[scope.lower()] += 1
            if number:
                while uses[(scope := f"{row.scope}_{number}").lower()]:
                    number += 1
                uses[scope.lower()] = 1
        if row.is_layer:
            tree.setdefault(row.parent, {})[scope] = row.name
    return tree


def _rows_reached(tree: Tree, operations: Iterable[str]) -> int:
    return len({_descend(tree, operation) for operation in operations} - {None})


def _descend(tree: Tree, operation: str, forgives_numbers: bool = False) -> str | None:
    """Pass over the scopes of loops, gradients and users. The last part is the operation's own."""
    row = None
    for scope in operation.split("/")[:-1]:
        inside = tree.get(row, {})
        if scope not in inside and forgives_numbers:  # An operation may have taken the bare name.
            scope = _NUMBER.sub("", scope)
        row = inside.get(scope, row)
    return row
