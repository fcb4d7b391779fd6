"""Wires the rows of a pass into a graph."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from kerasdebug.capture.calls import Call, Slot, Trace
from kerasdebug.events.graph import GraphNode

Edge = tuple[str, int]


def graph_of(
    calls: Mapping[str, Call], model_name: str, device_of: Callable[[Call], str]
) -> list[GraphNode]:
    """Return one node per input and per row that computes something.

    A layer's own arithmetic between its sublayers isn't seen. What it hands to a sublayer is drawn
    as coming from the sublayer before, and what it returns from all that nothing else has used.
    """
    graph = Trace(calls, {}).graph()
    nodes: list[GraphNode] = []
    made: dict[Slot, Edge] = {}
    used_inside: dict[str | None, set[Edge]] = defaultdict(set)

    def edges_into(slots: Sequence[Slot]) -> Iterator[Edge]:
        for slot in slots:
            if slot in made:
                yield made[slot]
            elif sources := graph.get(slot):
                yield from edges_into([x for x in sources if x.row == sources[-1].row])

    for call in (call for call in calls.values() if call.parent is None):
        for slot in call.slots("in"):
            name = f"inputs/{call.name or model_name}_{slot.position}"
            nodes.append(GraphNode(name, "Input", (), (call.shapes[slot],), device_of(call)))
            made[slot] = (name, 0)
    for call in calls.values():
        name, outputs, used = call.name or model_name, call.slots("out"), used_inside[call.name]
        computed = [slot for slot in outputs if slot not in call.sources]
        if computed or not call.children:
            available = edges_into(graph.get(computed[0], ()) if computed else call.slots("in"))
            edges = tuple(dict.fromkeys(edge for edge in available if edge not in used))
            shapes = tuple(call.shapes[slot] for slot in outputs)
            kind = type(call.operation).__name__
            nodes.append(GraphNode(name, kind, edges, shapes, device_of(call)))
            made.update({slot: (name, slot.position) for slot in outputs})
            used.update(edges)
        used_inside[call.parent] |= used
    return nodes
