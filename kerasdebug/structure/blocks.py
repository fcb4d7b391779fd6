"""Folds neighbouring nodes whose names begin alike into one."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kerasdebug.structure.nodes import Names, Node, Shape, Source
from kerasdebug.structure.structure import Structure


def fold_blocks(graph: Structure, depth: int) -> Structure:
    """Cut names after `depth` parts. Only neighbours are joined, so that no loop arises."""
    nodes = graph.nodes
    has_scopes = any("/" in node.name for node in nodes if not node.is_input)
    part = "/*[^/]+" if has_scopes else "_*[^_]+"
    beginning = re.compile(f"(?:{part}){{0,{min(depth, 10_000)}}}")

    def block_of(place: int) -> tuple[str, int]:
        found = beginning.match(nodes[place].name)
        return found[0] if found else "", place if nodes[place].is_input else -1

    blocks = [
        (name, list(run)) for (name, _), run in itertools.groupby(range(len(nodes)), block_of)
    ]
    homes = {place: home for home, (_, run) in enumerate(blocks) for place in run}
    leaving: list[list[Source]] = [[] for _ in blocks]
    crossing = {
        s for at, node in enumerate(nodes) for s in node.inputs if homes[s.place] != homes[at]
    }
    moved: dict[Source, Source] = {}
    for source in sorted(crossing.union(graph.outputs)):
        home = homes[source.place]
        keeps_number = len(blocks[home][1]) == 1 or source.output < 0
        moved[source] = Source(home, source.output if keeps_number else len(leaving[home]))
        if not keeps_number:
            leaving[home].append(source)

    names, folded = Names(), []
    for home, (name, run) in enumerate(blocks):
        members = [nodes[place] for place in run]
        inputs = [moved[s] for node in members for s in node.inputs if homes[s.place] != home]
        node = members[0]
        if len(members) > 1:
            results = [nodes[place].outputs[at : at + 1] for place, at in leaving[home]]
            node = replace(_block(name, members), outputs=tuple(itertools.chain(*results)))
            inputs = list(dict.fromkeys(inputs))
        folded.append(replace(node, name=names.claim(node.name), inputs=tuple(inputs), parent=None))
    return replace(graph, nodes=tuple(folded), outputs=tuple(moved[s] for s in graph.outputs))


def _block(name: str, members: Sequence[Node]) -> Node:
    settings = {"nodes": str(len(members))}
    if total := _parameters(shape for node in members for shape in node.weights):
        settings["parameters"] = str(total)
    devices = {node.device for node in members}
    return Node(
        name,
        members[-1].kind if members[0].parent and members[-1].name == name else "Block",
        settings=settings,
        device=devices.pop() if len(devices) == 1 else "",
    )


def _parameters(shapes: Iterable[Shape | None]) -> int:
    known = (shape for shape in shapes if shape is not None)
    return sum(math.prod(s if isinstance(s, int) else 0 for s in shape) for shape in known)
