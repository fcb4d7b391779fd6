"""Wires the rows of a pass into a graph."""

from collections.abc import Callable, Mapping

from kerasdebug.capture.calls import Call, Slot
from kerasdebug.events.graph import GraphNode

Edge = tuple[str, int]


def graph_of(
    calls: Mapping[str, Call], model_name: str, device_of: Callable[[Call], str]
) -> list[GraphNode]:
    """One node per input and per row that computes something.

    A layer's own arithmetic between its sublayers isn't seen. What it hands to a sublayer is drawn
    as coming from the sublayer before, and what it returns from all that nothing else has used.
    """
    nodes: list[GraphNode] = []
    made: dict[Slot, tuple[Edge, ...]] = {}

    def visit(call: Call, latest: tuple[Edge, ...]) -> tuple[Edge, ...]:
        for slot in call.slots("in"):
            if call.parent is None and slot not in call.sources:
                name = f"inputs/{call.name or model_name}_{slot.position}"
                nodes.append(GraphNode(name, "Input", (), (call.shapes[slot],), device_of(call)))
                made[slot] = ((name, 0),)
            else:
                made[slot] = made.get(call.sources.get(slot, slot), latest)
        inputs = latest = tuple(edge for slot in call.slots("in") for edge in made[slot])
        first_inner, available = len(nodes), list(inputs)
        for child in filter(calls.__contains__, call.children):
            latest = visit(calls[child], latest)
            available += latest

        outputs, name = call.slots("out"), call.name or model_name
        if call.children and all(call.sources.get(slot) in made for slot in outputs):
            made.update({slot: made[call.sources[slot]] for slot in outputs})
        else:
            used = {edge for node in nodes[first_inner:] for edge in node.inputs}
            edges = tuple(dict.fromkeys(edge for edge in available if edge not in used))
            shapes = tuple(call.shapes[slot] for slot in outputs)
            kind = type(call.operation).__name__
            nodes.append(GraphNode(name, kind, edges, shapes, device_of(call)))
            made.update({slot: ((name, slot.position),) for slot in outputs})
        return tuple(edge for slot in outputs for edge in made[slot])

    for call in calls.values():
        if call.parent is None:
            visit(call, ())
    return nodes
