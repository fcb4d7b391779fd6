"""The shapes and dtypes in a TensorFlow graph: as its file states them, or else inferred."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasdebug.errors import brief
from kerasdebug.structure.nodes import CONTROL, Output, Shape, sources_first
from kerasdebug.structure.tensorflow_calls import FlatGraph


def outputs_of(
    graph: FlatGraph, names: Sequence[str], graph_def: Any
) -> tuple[dict[str, list[Output]], list[str]]:
    """Give the outputs of these nodes, and notes on what could not be worked out."""
    found, is_complete = {}, True
    notes: list[str] = []
    for name in names:
        node = graph.nodes[name].definition
        dtypes = [dtype_name(code) for part in graph.output_types(node).values() for code in part]
        stated = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
        is_complete &= len(stated) >= len(dtypes)
        pairs = itertools.zip_longest(map(shape_of, stated), dtypes)
        found[name] = [Output(shape, dtype or "") for shape, dtype in pairs]
    if is_complete:
        return found, notes
    custom = [name for name in names if graph.signature(graph.nodes[name].op) is None]
    if custom:
        kinds = ", ".join(sorted({graph.nodes[name].op for name in custom}))
        notes.append(f"Shapes can't be inferred past operations that TensorFlow lacks: {kinds}.")
    try:
        for operation in _imported(graph, names, custom, graph_def).get_operations():
            found[operation.name] = [
                Output(None if x.shape.rank is None else tuple(x.shape), x.dtype.base_dtype.name)
                for x in operation.outputs
            ]
    except (tf.errors.OpError, ValueError, TypeError) as error:
        notes.append(f"Only the shapes in the file are shown ({brief(error)}).")
    return found, notes


def shape_of(proto: Any) -> Shape | None:
    if proto.unknown_rank:
        return None
    return tuple(dimension.size if dimension.size >= 0 else None for dimension in proto.dim)


@functools.cache
def dtype_name(code: int) -> str:
    try:
        return str(tf.as_dtype(code).base_dtype.name)
    except TypeError:
        return ""


def _imported(graph: FlatGraph, names: Sequence[str], custom: Sequence[str], graph_def: Any) -> Any:
    """Importing a graph infers its shapes, and runs none of it."""
    users: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for source, output in graph.nodes[name].inputs:
            users[source] += [name] * (output != CONTROL)
    unknown = set(sources_first(custom, users.__getitem__))
    flat = tf.compat.v1.GraphDef()
    flat.library.ParseFromString(graph_def.library.SerializeToString())
    flat.versions.producer = graph_def.versions.producer
    for name in itertools.filterfalse(unknown.__contains__, names):
        node, copy = graph.nodes[name], flat.node.add()
        if node.op == node.definition.op:
            copy.ParseFromString(node.definition.SerializeToString())
        else:
            types = graph.output_types(node.definition).values()
            copy.attr["T"].list.type.extend(itertools.chain(*types))
        copy.name, copy.op, copy.device = name, node.op, ""
        copy.input[:] = [f"{source}:{at}" for source, at in node.inputs if at != CONTROL]
        if "_class" in copy.attr:
            del copy.attr["_class"]
    with tf.Graph().as_default() as imported:
        tf.graph_util.import_graph_def(flat, name="")
    return imported
