"""LiteRT (TensorFlow Lite) models."""

import functools
import re
import struct
from typing import Any

import numpy as np

from kerasdebug.errors import UsageError
from kerasdebug.structure.extras import import_extra
from kerasdebug.structure.nodes import Node, Output, Source, value_text
from kerasdebug.structure.operations import Operation, Role, body_text, is_small, simplified
from kerasdebug.structure.structure import Structure

_ENUMS = {
    "padding": "Padding",
    "fusedActivationFunction": "ActivationFunctionType",
    "inDataType": "TensorType",
    "outDataType": "TensorType",
    "outType": "TensorType",
    "outputType": "TensorType",
}
_IMPURE = ("RANDOM", "MULTINOMIAL", "READ_VARIABLE", "ASSIGN_VARIABLE", "HASHTABLE")


def read_litert(data: Any, everything: bool) -> Structure:
    try:
        # Its buffers are views of the mapped file.
        model = _schema().ModelT.InitFromPackedBuf(data, 0)
        if any(buffer.offset + buffer.size > len(data) for buffer in model.buffers or ()):
            raise IndexError("A buffer lies past the end.")
    except UsageError:
        raise
    except (struct.error, IndexError, TypeError, ValueError) as error:
        raise UsageError("it is a LiteRT model that is cut short or damaged") from error
    graph = model.subgraphs[0]
    tensors = graph.tensors
    operations: list[Operation] = []
    sources: dict[int, Source] = {}

    def add(operation: Operation, results: list[int]) -> None:
        sources.update({tensor: Source(len(operations), at) for at, tensor in enumerate(results)})
        operations.append(operation)

    def source_of(tensor: int) -> Source:
        if tensor not in sources:
            add(_stored(model, tensors[tensor]), [tensor])
        return sources[tensor]

    for at in _indices(graph.inputs):
        node = Node(_name(tensors[at]), "Input", (), (_output(tensors[at]),), is_input=True)
        add(Operation(node), [at])
    for operator in graph.operators or ():
        kind, results = _kind(model, operator), _indices(operator.outputs)
        node = Node(
            _name(tensors[results[0]]) if results else kind,
            kind,
            tuple(map(source_of, _indices(operator.inputs))),
            tuple(_output(tensors[at]) for at in results),
            _settings(model, operator),
        )
        role: Role = "impure" if kind.startswith(_IMPURE) else "pure"
        add(Operation(node, role), results)
    outputs = list(map(source_of, _indices(graph.outputs)))
    return simplified(operations, outputs, "LiteRT", everything)


def _schema() -> Any:
    return import_extra("ai_edge_litert.schema_py_generated", "litert")


@functools.cache
def _members(enum: str) -> dict[int, str]:
    return {code: name for name, code in vars(getattr(_schema(), enum)).items() if name.isupper()}


def _indices(tensors: Any) -> list[int]:
    """An optional input that is left out is -1."""
    return [] if tensors is None else [int(tensor) for tensor in tensors if tensor >= 0]


def _name(tensor: Any) -> str:
    # The converter lists everything that it fused into a tensor, beginning with the last step.
    return str((tensor.name or b"tensor").decode(errors="replace").partition(";")[0])


def _output(tensor: Any) -> Output:
    has_signature = tensor.shapeSignature is not None and len(tensor.shapeSignature)
    sizes = tensor.shapeSignature if has_signature else tensor.shape
    shape = () if sizes is None else tuple(int(size) if size >= 0 else None for size in sizes)
    return Output(shape, _members("TensorType").get(tensor.type, "").lower())


def _stored(model: Any, tensor: Any) -> Operation:
    output, content, value = _output(tensor), model.buffers[tensor.buffer].data, None
    is_quantized = tensor.quantization is not None and tensor.quantization.scale is not None
    is_plain = output.dtype in np.sctypeDict and content is not None and not tensor.sparsity
    if is_small(output) and is_plain and not is_quantized:
        shape = [int(size or 0) for size in output.shape or ()]
        value = np.frombuffer(content, output.dtype).reshape(shape).tolist()
    return Operation(Node(_name(tensor), "Constant", (), (output,)), "stored", value)


def _kind(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    if code.customCode:
        return str(code.customCode.decode(errors="replace"))
    # Older files have only the one-byte field.
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return _members("BuiltinOperator").get(number, f"OPERATOR_{number}")


def _settings(model: Any, operator: Any) -> dict[str, str]:
    options = operator.builtinOptions or getattr(operator, "builtinOptions2", None)
    if options is None:
        return {}
    defaults, settings = vars(type(options)()), {}
    for key, value in vars(options).items():
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if key.endswith("SubgraphIndex"):
            body = model.subgraphs[value].operators or ()
            value = body_text(_kind(model, inner) for inner in body)
        elif value == defaults[key] and key != "padding":
            continue
        elif key in _ENUMS:
            value = _members(_ENUMS[key]).get(value, str(value)).lower()
        name = re.sub("(?=[A-Z])", "_", key.removesuffix("SubgraphIndex")).lower()
        settings[name.replace("fused_activation_function", "activation")] = value_text(value)
    return settings
