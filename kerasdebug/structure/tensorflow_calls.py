"""Flattens a GraphDef: the body of each function takes the place of its call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from kerasdebug.errors import UsageError
from kerasdebug.structure.nodes import CONTROL, require_within_limits

Reference = tuple[str, int]
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


@dataclass(frozen=True)
class FlatNode:
    """A NodeDef with its inputs by their flat names. A call becomes an IdentityN of its results."""

    definition: Any
    op: str
    inputs: Sequence[Reference]


class FlatGraph:
    """A graph without calls.

    Attributes:
        nodes: By name. The names in a function's body follow that of its call.
        functions: The graph's FunctionDefs, by name.
    """

    def __init__(self, graph_def: Any) -> None:
        self.nodes: dict[str, FlatNode] = {}
        self.functions = {f.signature.name: f for f in graph_def.library.function}
        self._registry = tf.Graph()
        self._signatures = {name: f.signature for name, f in self.functions.items()}
        for node in graph_def.node:
            self._add(node, node.name, list(map(reference, node.input)), 0)
        for name, node in self.nodes.items():
            for source, _ in node.inputs:
                if source not in self.nodes:
                    raise UsageError(
                        f"its node {name!r} needs {source!r}, which isn't there, so it is cut "
                        "short or damaged"
                    )

    def signature(self, op: str) -> Any:
        """An operation's OpDef, or None for a custom one."""
        if op not in self._signatures:
            try:
                self._signatures[op] = self._registry.op_def_for_type(op)
            except (tf.errors.OpError, RuntimeError, ValueError):
                self._signatures[op] = None
        return self._signatures[op]

    def output_types(self, node: Any) -> dict[str, list[int]]:
        """The dtype codes of each of a NodeDef's named outputs."""
        signature = self.signature(node.op)

        def attribute(name: str) -> Any:
            if name in node.attr:
                return node.attr[name]
            return next(each.default_value for each in signature.attr if each.name == name)

        types = {}
        for output in signature.output_arg if signature else ():
            if output.type_list_attr:
                types[output.name] = list(attribute(output.type_list_attr).list.type)
            else:
                number = attribute(output.number_attr).i if output.number_attr else 1
                require_within_limits(number, 0)
                types[output.name] = [output.type or attribute(output.type_attr).type] * number
        return types

    def _add(self, node: Any, name: str, inputs: Sequence[Reference], depth: int) -> None:
        require_within_limits(len(self.nodes), depth)
        if name in self.nodes:
            raise UsageError(f"it has two nodes named {name!r}")
        function = self.functions.get(node.attr["f"].func.name if node.op in _CALLS else node.op)
        if function is not None:
            inputs = self._inline(function, name, inputs, depth + 1)
        self.nodes[name] = FlatNode(node, node.op if function is None else "IdentityN", inputs)

    def _inline(
        self, function: Any, call: str, inputs: Iterable[Reference], depth: int
    ) -> list[Reference]:
        names = (argument.name for argument in function.signature.input_arg)
        arguments = dict(zip(names, inputs, strict=False))
        body: Mapping[str, Any] = {node.name: node for node in function.node_def}

        def resolve(text: str) -> Reference:
            name, *rest = text.removeprefix("^").split(":")
            source, position = arguments.get(name) or (f"{call}/{name}", 0)
            if text.startswith("^"):
                return source, CONTROL
            if name in arguments:
                return source, position
            # In a function, a tensor is "node:output:position", counted within that output.
            for output, types in self.output_types(body[name]).items():
                if output == rest[0]:
                    break
                position += len(types)
            return source, position + int(rest[-1])

        for name, node in body.items():
            self._add(node, f"{call}/{name}", list(map(resolve, node.input)), depth)
        return [resolve(function.ret[output.name]) for output in function.signature.output_arg]


def reference(text: str) -> Reference:
    """Read "node", "node:1" or "^node"."""
    if text.startswith("^"):
        return text[1:], CONTROL
    name, _, position = text.partition(":")
    return name, int(position or 0)
