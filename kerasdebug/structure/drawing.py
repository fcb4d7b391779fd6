"""A graph in ASCII: a node on each line, and a lane for each output that is still needed."""

from collections.abc import Sequence

from kerasdebug.errors import UsageError
from kerasdebug.structure.nodes import Node
from kerasdebug.structure.text import Lines, outputs_text
from kerasdebug.text import printable

MAX_LANES = 200


def draw(nodes: Sequence[Node]) -> str:
    """`*` continues its lane and `o` starts one. `+` is a lane that it taps; `'` ends in it."""
    last_use = {source.place: place for place, node in enumerate(nodes) for source in node.inputs}
    lanes: list[int | None] = []
    rows = []
    for place, node in enumerate(nodes):
        sources = {source.place for source in node.inputs}
        finished = {source for source in sources if last_use[source] == place}
        marks = [" " if owner is None else "|" for owner in lanes]
        joined = [lane for lane, owner in enumerate(lanes) if owner in sources]
        ended = [lane for lane in joined if lanes[lane] in finished]
        for lane in joined:
            marks[lane] = "+"
        for lane in ended:
            marks[lane], lanes[lane] = "'", None
        if not ended and None not in lanes:
            lanes.append(None)
            marks.append(" ")
        _require_room(len(lanes))
        own = ended[0] if ended else lanes.index(None)
        marks[own] = "*" if ended else "o"
        lanes[own] = place if last_use.get(place, place) > place else None
        left, right = 2 * min([own, *joined]), 2 * max([own, *joined])
        row = " ".join(marks)
        rows.append((row[:left] + row[left:right].replace(" ", "-") + row[right:]).rstrip())
    lines, width = Lines(nodes), max(map(len, rows), default=0)
    return "\n".join(
        printable(
            f"{row:{width}}  {lines.title(place)}  {node.kind}  {outputs_text(node.outputs)}"
        ).rstrip()
        for place, (row, node) in enumerate(zip(rows, nodes, strict=True))
    )


def _require_room(lanes: int) -> None:
    if lanes > MAX_LANES:
        raise UsageError(
            f"This graph has over {MAX_LANES} branches side by side, too many to draw. Fold it "
            "with --depth, or use --format dot."
        )
