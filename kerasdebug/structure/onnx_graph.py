"""ONNX models."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kerasdebug.errors import UsageError, brief
from kerasdebug.structure.extras import import_extra
from kerasdebug.structure.nodes import Node, Output, Source, sources_first, value_text
from kerasdebug.structure.operations import Operation, Role, body_text, is_small, simplified
from kerasdebug.structure.structure import Structure
from kerasdebug.structure.text import shapes_text

_RANDOM = ("Random", "Bernoulli", "Multinomial")
# Shape inference and tf2onnx number the sizes that they don't know.
_AUTOMATIC_SIZE = re.compile(r"unk__\d+|")


@functools.cache
def library() -> Any:
    return import_extra("onnx", "onnx")


def read_onnx(model: Any, everything: bool) -> Structure:
    if not model.graph.output or (model.ir_version >= 3 and not model.opset_import):
        raise UsageError("it has no outputs or no operator set, so it is cut short or damaged")
    notes = []
    try:
        model = library().shape_inference.infer_shapes(model, data_prop=True)
    except Exception as error:
        notes.append(f"Only the shapes in the file are shown ({brief(error)}).")
    graph = model.graph
    types = {x.name: _output(x.type) for x in (*graph.value_info, *graph.input, *graph.output)}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    operations = [
        Operation(Node(x.name, "Input", outputs=(types[x.name],), is_input=True))
        for x in graph.input
        if x.name not in stored
    ]
    operations += [_stored(name, "Initializer", tensor) for name, tensor in stored.items()]
    for sparse in graph.sparse_initializer:
        output = Output(tuple(sparse.dims), _dtype(sparse.values.data_type))
        operations.append(Operation(Node(sparse.values.name, "Sparse", (), (output,)), "stored"))
    sources = {op.node.name: Source(place) for place, op in enumerate(operations)}

    def source_of(name: str) -> Source:
        if name not in sources:
            raise UsageError(f"nothing in it gives the tensor {name!r}, so it is damaged")
        return sources[name]

    nodes = list(graph.node)
    needs = [list(_needs(node)) for node in nodes]
    makers = {name: place for place, node in enumerate(nodes) for name in node.output}
    for place in sources_first(
        range(len(nodes)), lambda at: (makers[name] for name in needs[at] if name in makers)
    ):
        node, inputs = nodes[place], tuple(map(source_of, needs[place]))
        sources.update({name: Source(len(operations), at) for at, name in enumerate(node.output)})
        outputs = tuple(types.get(name, Output()) for name in node.output)
        operations.append(_operation(node, inputs, outputs))
    results = [source_of(output.name) for output in graph.output]
    return replace(simplified(operations, results, "ONNX", everything), notes=tuple(notes))


def _operation(node: Any, inputs: tuple[Source, ...], outputs: tuple[Output, ...]) -> Operation:
    name = node.name or next(iter(node.output), node.op_type)
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    if kind == "Constant" and node.attribute:
        value = library().helper.get_attribute_value(node.attribute[0])
        if isinstance(value, library().TensorProto):
            return _stored(name, kind, value)
        number = value if outputs and is_small(outputs[0]) else None
        return Operation(Node(name, kind, (), outputs or (Output(),)), "stored", number)
    settings = {a.name: _setting(a) for a in sorted(node.attribute, key=lambda a: a.name)}
    role: Role = "impure" if kind.startswith(_RANDOM) else "pure"
    return Operation(Node(name, kind, inputs, outputs, settings), role)


def _stored(name: str, kind: str, tensor: Any) -> Operation:
    output = Output(tuple(tensor.dims), _dtype(tensor.data_type))
    return Operation(Node(name, kind, (), (output,)), "stored", _numbers(tensor, output))


def _numbers(tensor: Any, output: Output) -> Any:
    # A tensor that lies in another file is never opened.
    if not is_small(output) or tensor.data_location == tensor.EXTERNAL or tensor.string_data:
        return None
    return library().numpy_helper.to_array(tensor).tolist()


def _setting(attribute: Any) -> str:
    if bodies := _bodies(attribute):
        return body_text(node.op_type for body in bodies for node in body.node)
    if attribute.HasField("t"):
        tensor = attribute.t
        numbers = _numbers(tensor, Output(tuple(tensor.dims), _dtype(tensor.data_type)))
        return shapes_text([tuple(tensor.dims)]) if numbers is None else value_text(numbers)
    if attribute.name in ("to", "dtype") and attribute.i:
        return _dtype(attribute.i)
    for field, value in attribute.ListFields():
        if field.name in ("f", "i", "s"):
            return value_text(value)
        if field.name in ("floats", "ints", "strings"):
            return value_text(list(value))
    return "[]" if attribute.type == attribute.INTS else "..."


def _bodies(attribute: Any) -> list[Any]:
    return [attribute.g] if attribute.HasField("g") else list(attribute.graphs)


def _needs(node: Any) -> Iterator[str]:
    """Its inputs, and the tensors that its loops and branches take from around them."""
    yield from filter(None, node.input)
    outer: dict[str, None] = {}
    for body in (body for attribute in node.attribute for body in _bodies(attribute)):
        own = {x.name for x in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in _needs(inner)]
        outer.update((n, None) for n in (*used, *(x.name for x in body.output)) if n not in own)
    yield from outer


def _output(kind: Any) -> Output:
    if not kind.HasField("tensor_type"):
        return Output(None, (kind.WhichOneof("value") or "").removesuffix("_type"))
    tensor = kind.tensor_type
    shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Output(shape, _dtype(tensor.elem_type))


def _size(dimension: Any) -> int | str | None:
    if dimension.HasField("dim_value"):
        return int(dimension.dim_value) if dimension.dim_value >= 0 else None
    return None if _AUTOMATIC_SIZE.fullmatch(dimension.dim_param) else str(dimension.dim_param)


def _dtype(code: int) -> str:
    known = library().TensorProto.DataType.DESCRIPTOR.values_by_number.get(code)
    name = known.name.lower() if known else f"type{code}"
    return {"float": "float32", "double": "float64", "undefined": ""}.get(name, name)
