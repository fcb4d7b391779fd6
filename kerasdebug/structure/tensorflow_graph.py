"""TensorFlow's graphs, from its protocol buffers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from kerasdebug.errors import UsageError
from kerasdebug.structure.nodes import (
    CONTROL,
    Node,
    Output,
    Shape,
    Source,
    sources_first,
    value_text,
)
from kerasdebug.structure.operations import Operation, Role, body_text, is_small, simplified
from kerasdebug.structure.structure import Structure
from kerasdebug.structure.tensorflow_calls import FlatGraph, Reference, reference
from kerasdebug.structure.tensorflow_shapes import dtype_name, outputs_of, shape_of
from kerasdebug.structure.text import shapes_text

# The last is from the graphs that SummaryCallback writes.
_INPUTS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "Input")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_COPIES = ("Identity", "IdentityN", "ReadVariableOp")
_JOINING: Mapping[str, Role] = {
    **dict.fromkeys(("BiasAdd", "Add", "AddV2"), "bias"),
    **dict.fromkeys(("Relu", "Relu6", "LeakyRelu", "Elu", "Selu"), "activation"),
    **dict.fromkeys(("Sigmoid", "Tanh", "Softmax", "Softplus"), "activation"),
}
_UPKEEP_OPS = re.compile(
    r"NoOp|Assign.*|(Resource)?(Sparse)?Apply.*|(Resource)?Scatter(Nd)?(Update|Add|Sub)"
    r"|Save(V2|Slices)?|Restore(V2|Slice)?|MergeV2Checkpoints|VarIsInitializedOp"
    r"|IsVariableInitialized|(Initialize|LookupTableImport).*"
    r"|(Write)?(Scalar|Histogram|Image|Audio|Tensor|Merge|Graph|RawProto)Summary(V2)?"
    r"|WriteSummary|(Create|Flush|Close)?Summary(File|Db)?Writer"
)
_UPKEEP_NAMES = re.compile(
    r"(^|/)(gradients(_\d+)?|gradient_tape|Initializer)/|^save(_\d+)?/(filename|Const)$"
    r"|^saver_filename$"
)
# What TensorFlow computes from the data for a summary or a moving average. A model may use these
# too, so they are left out only where nothing else needs them.
_STATISTICS_NAMES = re.compile(r"(^|/)(zero_fraction|AssignMovingAvg)(_\d+)?/")
_QUEUE_SIZES = ("QueueSize", "QueueSizeV2")
# Freezing turns a variable into a constant, but keeps the name of its read.
_READ = re.compile(r"(/read|ReadVariableOp(_\d+)?)$")
_CALL_SCOPE = re.compile(r"(?<![^/])(Stateful)?PartitionedCall(_\d+)?/")
_AUTOMATIC_COPY = re.compile(r"(^|/)(Identity|control_dependency|read)(_\d+)?$")
_IDLE_ATTRIBUTES = ("N", "shared_name", "debug_name", "container", "seed", "seed2", "token")


def read_meta_graph(meta_graph: Any, format: str, everything: bool) -> Structure:
    """Show what the default signature computes, or else what all the signatures do."""
    graph_def = meta_graph.graph_def
    signatures = {k: v for k, v in sorted(meta_graph.signature_def.items()) if k[:2] != "__"}
    notes = []
    if "serving_default" in signatures and not everything:
        default = signatures.pop("serving_default")
        # Keras exports its one endpoint under both names.
        if others := [key for key in signatures if key != "serve"]:
            notes.append(f"This is serving_default. --all adds {', '.join(others)}.")
        signatures = {"serving_default": default}
    results = [x for each in signatures.values() for _, x in sorted(each.outputs.items())]
    outputs = [name for tensor in results for name in _tensor_names(tensor)]
    if not outputs and meta_graph.object_graph_def.concrete_functions and not everything:
        function = _largest_function(graph_def, meta_graph.object_graph_def.concrete_functions)
        graph_def, outputs = _call_of(graph_def, function)
        notes.append("It has no signature, so this is its largest function.")
    graph = read_graph(graph_def, format, everything, outputs or None)
    return replace(graph, notes=(*notes, *graph.notes))


def read_graph(
    graph_def: Any,
    format: str,
    everything: bool,
    outputs: Sequence[str] | None = None,
    captures: Mapping[str, Shape | None] | None = None,
) -> Structure:
    """Describe a GraphDef. `captures` are placeholders that stand for weights."""
    if not graph_def.node:
        raise UsageError("its graph has no nodes")
    graph = FlatGraph(graph_def)
    results = None if outputs is None else list(map(reference, outputs))
    sources = {
        name: [source for source, output in node.inputs if everything or output != CONTROL]
        for name, node in graph.nodes.items()
    }
    if everything:
        kept = set(graph.nodes)
    elif results:
        kept = set(sources_first((name for name, _ in results), sources.__getitem__))
    else:
        kept = _without_upkeep(graph, sources) or set(graph.nodes)
    ends = kept.difference(source for name in kept for source in sources[name])
    order = _in_order(graph, kept, sources, [name for name, _ in results or ()], ends)
    tensors, notes = outputs_of(graph, order, graph_def)
    weights = {**_weights(graph, order, tensors), **(captures or {})}
    places = {name: place for place, name in enumerate(order)}

    def located(references: Sequence[Reference]) -> tuple[Source, ...]:
        return tuple(Source(places[name], at) for name, at in references if name in places)

    operations = []
    for name in order:
        flat = graph.nodes[name]
        node = Node(
            _CALL_SCOPE.sub("", name),
            flat.definition.op,
            located(flat.inputs),
            tuple(tensors[name]),
            _settings(graph, flat.definition),
            device=flat.definition.device,
            is_input=flat.op in _INPUTS and name not in weights,
        )
        if name in weights:
            held = (Output(weights[name], tensors[name][0].dtype),)
            operations.append(Operation(replace(node, outputs=held), "stored"))
        else:
            operations.append(_operation(graph, name, node, is_end=name in ends))
    structure = simplified(operations, located(results) if results else None, format, everything)
    return replace(structure, notes=tuple(notes))


def _operation(graph: FlatGraph, name: str, node: Node, is_end: bool) -> Operation:
    flat = graph.nodes[name]
    if flat.op == "Const":
        tensor = flat.definition.attr["value"].tensor
        output = Output(shape_of(tensor.tensor_shape), dtype_name(tensor.dtype))
        is_number = is_small(output) and output.dtype not in ("string", "variant", "resource")
        value = tf.make_ndarray(tensor).tolist() if is_number else None
        if output == ((), "string"):
            value = next(iter(tensor.string_val), b"")
        return Operation(replace(node, outputs=(output,)), "stored", value)
    signature = graph.signature(flat.op)
    role: Role = "impure" if signature is None or signature.is_stateful else "pure"
    if flat.op == "ResourceGather":
        # What freezing makes of it.
        settings = {**node.settings, "constants": node.settings.get("batch_dims", "0")}
        return Operation(replace(node, kind="GatherV2", settings=settings))
    if flat.op in _COPIES:
        # A last Identity is there to give a result its name.
        names_result = is_end and flat.op == "Identity" and not _AUTOMATIC_COPY.search(name)
        role = "pure" if names_result else "copy"
    return Operation(node, _JOINING.get(flat.op, role))


def _without_upkeep(graph: FlatGraph, sources: Mapping[str, Sequence[str]]) -> set[str]:
    """Return the nodes but for initializers, savers, optimizers, summaries and their helpers."""
    users = defaultdict(list)
    for name, feeding in sources.items():
        for source in feeding:
            users[source].append(name)
    nodes = graph.nodes
    upkeep = [n for n in nodes if _UPKEEP_OPS.fullmatch(nodes[n].op) or _UPKEEP_NAMES.search(n)]
    dropped = set(sources_first(upkeep, users.__getitem__))
    feeds = [
        name
        for name, node in nodes.items()
        if node.op in _INPUTS or (not sources[name] and node.op not in ("Const", *_VARIABLES))
        if not _is_handle(node.definition)
    ]
    statistics = {n for n in nodes if _STATISTICS_NAMES.search(n) or nodes[n].op in _QUEUE_SIZES}
    has_data = set(sources_first(feeds, lambda name: set(users[name]) - statistics))
    for name in reversed(sources_first(nodes, sources.__getitem__)):
        is_idle = bool(users[name]) or nodes[name].op in _COPIES
        if name not in has_data and is_idle and dropped.issuperset(users[name]):
            dropped.add(name)
    return nodes.keys() - dropped


def _in_order(
    graph: FlatGraph,
    kept: set[str],
    sources: Mapping[str, Sequence[str]],
    results: Sequence[str],
    ends: set[str],
) -> list[str]:
    """An order that doesn't depend on the file's, which freezing changes."""

    def forward_sources(name: str) -> list[str]:
        return [s for s in sources[name] if s in kept and "NextIteration" not in graph.nodes[s].op]

    # By length first, so that "x_2" comes before "x_10".
    names = sorted(kept, key=lambda name: (len(name), name))
    inputs = [name for name in names if graph.nodes[name].op in _INPUTS]
    roots = [*inputs, *results, *filter(ends.__contains__, names), *names]
    return sources_first(roots, forward_sources)


def _is_handle(node: Any) -> bool:
    return node.op in _INPUTS and dtype_name(node.attr["dtype"].type) == "resource"


def _weights(
    graph: FlatGraph, order: Sequence[str], tensors: Mapping[str, Sequence[Output]]
) -> dict[str, Shape | None]:
    """The variables, and the constants that were variables, with their shapes."""
    weights: dict[str, Shape | None] = {}
    for name in order:
        flat = graph.nodes[name]
        attributes = flat.definition.attr
        if flat.op in _VARIABLES:
            weights[name] = shape_of(attributes["shape"].shape)
        elif _is_handle(flat.definition):
            stated = attributes["_handle_shapes"].list.shape
            weights[name] = shape_of(stated[0]) if stated else None
        elif flat.op in _COPIES and flat.inputs and _READ.search(name):
            source = flat.inputs[0][0]
            if graph.nodes[source].op == "Const" or weights.get(source, ()) is None:
                weights[source] = tensors[name][0].shape
    return weights


def _settings(graph: FlatGraph, node: Any) -> dict[str, str]:
    if node.op in (*_INPUTS, *_VARIABLES, "Const"):
        return {}
    signature, settings = graph.signature(node.op), {}
    for key in sorted(node.attr):
        if key.startswith("_") or key in _IDLE_ATTRIBUTES:
            continue
        value = _attribute(graph, node.attr[key])
        defaults = (a.default_value for a in (signature.attr if signature else ()) if a.name == key)
        if value is not None and value not in (_attribute(graph, each) for each in defaults):
            settings[key] = value
    return settings


def _attribute(graph: FlatGraph, attribute: Any) -> str | None:
    """Types and shapes give None, since the outputs show them."""
    field = attribute.WhichOneof("value")
    if field in ("s", "i", "f", "b"):
        return value_text(getattr(attribute, field))
    if field == "tensor":
        return shapes_text([shape_of(attribute.tensor.tensor_shape)])
    listed = attribute.list
    if names := [attribute.func.name] if field == "func" else [f.name for f in listed.func]:
        bodies = [graph.functions[name].node_def for name in names if name in graph.functions]
        return body_text(node.op for body in bodies for node in body)
    values = [*listed.s, *listed.i, *listed.f, *listed.b]
    return value_text(values) if values else None


def _tensor_names(tensor: Any) -> list[str]:
    if tensor.HasField("coo_sparse"):
        return [name for _, name in tensor.coo_sparse.ListFields()]
    parts = tensor.composite_tensor.components
    return [tensor.name] if tensor.name else [n for part in parts for n in _tensor_names(part)]


def _largest_function(graph_def: Any, saved: Sequence[str]) -> Any:
    functions = [f for f in graph_def.library.function if f.signature.name in saved]
    return max(functions, key=lambda f: (len(f.node_def), f.signature.name))


def _call_of(graph_def: Any, function: Any) -> tuple[Any, list[str]]:
    """A graph that only calls one function, and the names of its results."""
    caller = type(graph_def)(library=graph_def.library, versions=graph_def.versions)
    signature, shapes = function.signature, function.attr["_input_shapes"].list.shape
    for position, argument in enumerate(signature.input_arg):
        node = caller.node.add(name=argument.name, op="Placeholder")
        node.attr["dtype"].type = argument.type
        if position < len(shapes):
            node.attr["_output_shapes"].list.shape.append(shapes[position])
    inputs = [argument.name for argument in signature.input_arg]
    call = caller.node.add(name="PartitionedCall", op=signature.name, input=inputs)
    for _ in signature.output_arg:
        call.attr["_output_shapes"].list.shape.add(unknown_rank=True)
    return caller, [f"{call.name}:{position}" for position in range(len(signature.output_arg))]
