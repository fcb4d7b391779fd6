"""A live `tf.Graph` or `tf.function`."""

from typing import Any

import tensorflow as tf

from kerasdebug.errors import UsageError, brief
from kerasdebug.structure.nodes import Shape
from kerasdebug.structure.structure import Structure
from kerasdebug.structure.tensorflow_graph import read_graph


def describe_object(model: Any, x: Any, everything: bool) -> Structure:
    if isinstance(model, tf.types.experimental.PolymorphicFunction):
        model = _traced(model, x)
    graph = model if isinstance(model, tf.Graph) else model.graph
    if not graph.get_operations():
        raise UsageError("This graph has no operations, so there is nothing to describe.")
    try:
        variables = {id(v.handle): v for v in getattr(graph, "variables", ())}
    except AssertionError:
        variables = {}  # Their owner is gone, but the graph's reads still have their shapes.
    captures: dict[str, Shape | None] = {}
    for outer, inner in getattr(graph, "captures", ()):
        shape = variables.get(id(outer), outer).shape
        is_known = id(outer) in variables or outer.dtype != tf.resource
        if inner.op.type == "Placeholder" and is_known:
            captures[inner.op.name] = None if shape.rank is None else tuple(shape)
    outputs = [tensor.name for tensor in getattr(graph, "outputs", ())]
    graph_def = graph.as_graph_def(add_shapes=True)
    return read_graph(graph_def, "GraphDef", everything, outputs or None, captures)


def _traced(function: Any, x: Any) -> Any:
    arguments = () if x is None else x if isinstance(x, tuple) else (x,)
    try:
        return function.get_concrete_function(*arguments)
    except Exception as error:
        raise UsageError(
            f"The function can't be traced ({brief(error)}). Pass its arguments as x, in a tuple "
            "if there are several, or give it an input_signature."
        ) from error
