"""A graph for other programs: NAS-Bench-201's string, a matrix, JSON and DOT."""

import json
import re
from collections.abc import Sequence

from kerasdebug.errors import UsageError
from kerasdebug.structure.nodes import Node, Source
from kerasdebug.structure.text import Lines, outputs_text
from kerasdebug.text import printable

MAX_MATRIX_NODES = 10_000


def compact(nodes: Sequence[Node]) -> str:
    def group(node: Node) -> str:
        operation = re.sub(r"[|~+\s]", "_", printable(node.kind))
        return f"|{'|'.join(f'{operation}~{source.place}' for source in node.inputs)}|"

    return "+".join(map(group, nodes[1:]))


def matrix(nodes: Sequence[Node]) -> str:
    """A row of the adjacency matrix on each line, and its label as a comment."""
    if len(nodes) > MAX_MATRIX_NODES:
        raise UsageError(
            f"A matrix is printed for up to {MAX_MATRIX_NODES:,} nodes, and this graph has "
            f"{len(nodes):,}. Fold it with --depth, or take the edges from --format json."
        )
    rows = [bytearray(b"0 " * len(nodes)) for _ in nodes]
    for place, node in enumerate(nodes):
        for source in node.inputs:
            rows[source.place][2 * place] = ord("1")
    return "\n".join(
        f"{row.decode()}# {printable(node.name)}" for row, node in zip(rows, nodes, strict=True)
    )


def as_json(
    nodes: Sequence[Node], outputs: Sequence[Source], format: str, notes: Sequence[str]
) -> str:
    """One node on each line, so that two of these can be compared line by line."""
    rows = (
        json.dumps({"index": number, **vars(node), "outputs": [o._asdict() for o in node.outputs]})
        for number, node in zip(Lines(nodes).numbers, nodes, strict=True)
    )
    head = json.dumps({"format": format, "notes": notes, "outputs": outputs})
    return head[:-1] + ', "nodes": [\n' + ",\n".join(rows) + "\n]}"


def dot(nodes: Sequence[Node]) -> str:
    lines, statements = Lines(nodes), ["node [shape=box];"]
    for place, node in enumerate(nodes):
        parts = (lines.title(place), node.kind, outputs_text(node.outputs))
        label = "\\n".join(map(_escaped, parts))
        statements.append(f'n{place} [label="{label}"{", style=rounded" * node.is_input}];')
        feeding = dict.fromkeys(source.place for source in node.inputs)
        statements += [f"n{source} -> n{place};" for source in feeding]
    return "digraph model {\n" + "".join(f"  {statement}\n" for statement in statements) + "}"


def _escaped(text: str) -> str:
    # Graphviz reads backslash sequences and HTML entities in a label.
    return printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
