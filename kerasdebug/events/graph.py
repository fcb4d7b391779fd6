"""A model's rows as a graph for TensorBoard's Graphs dashboard."""

from collections.abc import Iterable
from dataclasses import dataclass

from tensorboard.compat.proto import graph_pb2

# In a graph, these mark an output's number and a control edge.
_RESERVED = str.maketrans(":^", "__")


@dataclass(frozen=True)
class GraphNode:
    """A row or an input. The dashboard nests nodes by the slashes in their names.

    Attributes:
        inputs: The node and the output number that each input comes from.
        shapes: Those of its outputs.
        device: As in "gpu:0".
    """

    name: str
    kind: str
    inputs: tuple[tuple[str, int], ...]
    shapes: tuple[tuple[int | None, ...], ...]
    device: str


def encode_graph(nodes: Iterable[GraphNode]) -> bytes:
    graph = graph_pb2.GraphDef()
    for node in nodes:
        inputs = [name.translate(_RESERVED) + (f":{at}" if at else "") for name, at in node.inputs]
        name, device = node.name.translate(_RESERVED), f"/device:{node.device.upper()}"
        shapes = graph.node.add(name=name, op=node.kind, input=inputs, device=device).attr
        for shape in node.shapes:
            dimensions = shapes["_output_shapes"].list.shape.add().dim
            for size in shape:
                dimensions.add(size=-1 if size is None else size)
    return bytes(graph.SerializeToString())
