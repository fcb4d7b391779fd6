"""Makes a graph of plain operations readable: weights and constants fold into what uses them."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from kerasdebug.structure.nodes import (
    CONTROL,
    MAX_NUMBERS,
    Names,
    Node,
    Output,
    Source,
    require_within_limits,
    value_text,
)
from kerasdebug.structure.structure import Structure

# "stored" is a weight or a constant, and a "copy" hands each input on as that output. A "bias" or
# an "activation" may join the operation before it.
# "impure" gives more than its inputs say.
Role = Literal["stored", "copy", "pure", "bias", "activation", "impure"]


@dataclass(frozen=True)
class Operation:
    """A node as its file has it, with a small constant's numbers as its `value`."""

    node: Node
    role: Role = "pure"
    value: Any = None


def is_small(tensor: Output) -> bool:
    """Whether a constant is a setting, such as an axis, a shape or a factor, and no weight."""
    if tensor.shape is None or not all(isinstance(size, int) for size in tensor.shape):
        return False
    size = math.prod(int(size or 0) for size in tensor.shape)
    return not tensor.shape or (size <= MAX_NUMBERS and tensor.dtype in ("int32", "int64", "bool"))


def body_text(kinds: Iterable[str]) -> str:
    """Stand in for the body of a loop or a branch, in a way that changes with its operations."""
    listed = sorted(kinds)
    return f"<{len(listed)} operations {zlib.crc32(' '.join(listed).encode()):08x}>"


def simplified(
    operations: Sequence[Operation], outputs: Sequence[Source] | None, format: str, everything: bool
) -> Structure:
    """Build a graph from operations in running order. Without `outputs`, its ends are those."""
    require_within_limits(len(operations), 0)
    if everything:
        return _numbered(dict(enumerate(map(_unfolded, operations))), outputs, format)
    origins = _origins(operations)
    inputs = [
        [origins.get(source, source) for source in op.node.inputs if source.output != CONTROL]
        for op in operations
    ]
    outputs = outputs and [origins.get(source, source) for source in outputs]
    results = {source.place for source in outputs or ()}
    folded = _folded(operations, inputs, results)
    operations = _with_derived_constants(operations, folded)
    kept = [at for at, op in enumerate(operations) if at not in folded and op.role != "copy"]
    if not kept:
        return simplified(operations, outputs, format, everything=True)
    uses = Counter(source.place for place in kept for source in inputs[place])
    nodes: dict[int, Node] = {}
    stored: dict[int, list[int]] = {}
    for place in kept:
        node = _unfolded(operations[place])
        live = [source for source in inputs[place] if source.place not in folded]
        stored[place] = [leaf for source in inputs[place] for leaf in folded.get(source.place, ())]
        role, before = operations[place].role, live[0].place if len(live) == 1 else -1
        is_private = before in nodes and uses[before] == 1 and before not in results
        if role in ("bias", "activation") and is_private and _same_scope(nodes[before], node):
            held = stored[place if role == "bias" else before]
            if any(operations[leaf].value is None for leaf in held):
                first = nodes.pop(before)
                kind, settings = f"{first.kind}+{node.kind}", {**first.settings, **node.settings}
                node, live = replace(node, kind=kind, settings=settings), list(first.inputs)
                stored[place] = list(dict.fromkeys(stored[before] + stored[place]))
        nodes[place] = replace(node, inputs=tuple(live))
    for place, node in nodes.items():
        nodes[place] = _holding(node, [operations[leaf] for leaf in stored[place]])
    return _numbered(nodes, outputs, format)


def _origins(operations: Sequence[Operation]) -> dict[Source, Source]:
    origins: dict[Source, Source] = {}
    for place, op in enumerate(operations):
        if op.role == "copy":
            for output, source in enumerate(op.node.inputs):
                origins[Source(place, output)] = origins.get(source, source)
    return origins


def _folded(
    operations: Sequence[Operation], inputs: Sequence[Sequence[Source]], results: set[int]
) -> dict[int, list[int]]:
    """Find what only prepares weights and constants for the data, and what each is made from."""
    fixed: set[int] = set()
    for place, op in enumerate(operations):
        is_derived = op.role != "impure" and not op.node.is_input and bool(inputs[place])
        if op.role == "stored" or (is_derived and all(s.place in fixed for s in inputs[place])):
            fixed.add(place)
    # In a graph of nothing but constants, their arithmetic is all there is to show.
    meets_data = {s.place for at, sources in enumerate(inputs) if at not in fixed for s in sources}
    for place in sorted(fixed, reverse=True):
        if place in meets_data:
            meets_data.update(source.place for source in inputs[place])
    folded: dict[int, list[int]] = {}
    for place in sorted(fixed - results):
        if operations[place].role == "stored":
            folded[place] = [place]
        elif place in meets_data and all(source.place in folded for source in inputs[place]):
            leaves = dict.fromkeys(leaf for s in inputs[place] for leaf in folded[s.place])
            # The shape that a weight is given on its way says nothing about the model.
            telling = [at for at in leaves if isinstance(operations[at].value, float | None)]
            has_weight = any(operations[at].value is None for at in leaves)
            folded[place] = telling if has_weight else list(leaves)
    return folded


def _with_derived_constants(
    operations: Sequence[Operation], folded: dict[int, list[int]]
) -> list[Operation]:
    """Spell a constant that is computed from others as `Kind(those)`, and not as those alone."""
    spelled = list(operations)
    for place, leaves in folded.items():
        values = [operations[leaf].value for leaf in leaves]
        if operations[place].role != "stored" and None not in values:
            call = f"{operations[place].node.kind}({','.join(map(value_text, values))})"
            spelled[place], folded[place] = replace(operations[place], value=call), [place]
    return spelled


def _same_scope(one: Node, other: Node) -> bool:
    scope = one.name.rpartition("/")[0]
    is_beside = scope == other.name.rpartition("/")[0] and one.device == other.device
    return bool(scope) and is_beside and not one.is_input


def _unfolded(op: Operation) -> Node:
    return _holding(op.node, [op]) if op.role == "stored" else op.node


def _holding(node: Node, stored: Sequence[Operation]) -> Node:
    if not stored:
        return node
    numbers = ",".join(value_text(op.value) for op in stored if op.value is not None)
    return replace(
        node,
        settings={**node.settings, "constants": numbers} if numbers else node.settings,
        weights=tuple(op.node.outputs[0].shape for op in stored if op.value is None),
    )


def _numbered(nodes: dict[int, Node], outputs: Sequence[Source] | None, format: str) -> Structure:
    # A placeholder whose default is computed can't come first.
    nodes = {
        at: replace(n, is_input=False) if n.is_input and n.inputs else n for at, n in nodes.items()
    }
    order = sorted(nodes, key=lambda place: not nodes[place].is_input)
    places, names = {old: new for new, old in enumerate(order)}, Names()

    def moved(sources: Iterable[Source]) -> tuple[Source, ...]:
        return tuple(Source(places[place], output) for place, output in sources if place in places)

    if outputs is None:
        used = {source.place for node in nodes.values() for source in node.inputs}
        outputs = [Source(at) for at in order if at not in used and not nodes[at].is_input]
    renamed = (
        replace(node, name=names.claim(node.name), inputs=moved(node.inputs))
        for node in map(nodes.__getitem__, order)
    )
    return Structure(tuple(renamed), moved(outputs), format)
