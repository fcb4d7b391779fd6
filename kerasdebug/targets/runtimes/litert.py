"""Runs a `.tflite` model."""

import copy
import functools
import math
import re
from collections.abc import Collection, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.intercept import intercept
from kerasdebug.internals.litert import operators_of, quantizer
from kerasdebug.structure.extras import import_extra
from kerasdebug.targets.runtimes.program import (
    Port,
    Program,
    ProgramTensor,
    Scale,
    coarsest,
    precision_of,
)

CALIBRATED = "litert:int8"
# An infinite range crashes the quantizer, and one near float32's largest value aborts LiteRT 1.2.
_MAX_RANGE = 1e30


def libraries() -> tuple[Any, Any]:
    names = ("interpreter", "schema_py_generated")
    interpreter, schema = (import_extra(f"ai_edge_litert.{name}", "litert") for name in names)
    return interpreter, schema


def convert(function: Any, batch: list[Array], word: str) -> bytes:
    """Return a `tf.function` as a model's bytes. `model.export` can't do so in older Keras."""
    import tensorflow as tf

    concrete, names = function.get_concrete_function(), [x.name for x in function.input_signature]
    operations = concrete.graph.get_operations()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    if word != "litert":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if word == "litert:float16":
        converter.target_spec.supported_types = [tf.float16]
    if word == CALIBRATED:
        if loops := [op.name for op in operations if op.type.endswith("While")]:
            raise ValueError(f"error: a loop crashes TensorFlow's int8 calibration\n{loops[0]}")
        # A layer's state makes the converter drop the signature, and with it the names.
        sample = batch if concrete.variables else dict(zip(names, batch, strict=True))
        converter.representative_dataset = lambda: [sample]
    try:
        with intercept(*quantizer(), functools.partial(_quantize, concrete.graph)):
            return bytes(converter.convert())
    except Exception as error:
        # It names the kinds of operation that it lacks, but not where they are.
        places = [op.name for op in operations if f"'tf.{op.type}'" in str(error)]
        raise ValueError("\n".join([str(error), *places])) from error


def _quantize(graph: Any, original: Any, calibrated: bytes, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the converter's last step, so that it leaves out the kept layers."""
    model = libraries()[1].ModelT.InitFromPackedBuf(calibrated, 0)
    tensors = model.subgraphs[0].tensors
    ranges = (x for x in (tensor.quantization for tensor in tensors) if x is not None)
    huge = [x for x in ranges if x.min is not None and (np.abs([x.min, x.max]) > _MAX_RANGE).any()]
    for found in huge:
        found.min, found.max = np.clip([found.min, found.max], -_MAX_RANGE, _MAX_RANGE)
    denied = _name_kept_operators(graph, model)
    content = _packed(model, len(calibrated)) if denied or huge else calibrated
    return original(content, *args, **kwargs, denylisted_nodes=denied)


def _name_kept_operators(graph: Any, model: Any) -> list[str]:
    """Return a name for each kept operator, and give it to the operator's outputs.

    The quantizer doesn't recognize a fused operator's list of names, nor one whose outputs have
    different names.
    """
    from kerasdebug.targets.runtimes.selective import kept_tensors  # It imports Keras.

    main = model.subgraphs[0]
    names = [(tensor.name or b"").decode() for tensor in main.tensors]
    made = [_numbers(operator.outputs) for operator in main.operators or ()]
    signature = model.signatureDefs and model.signatureDefs[0].outputs
    finals = list(_named(main, main.outputs, signature).values())
    listed = [names[at] for outputs in made for at in outputs]
    kept, denied = set(kept_tensors(graph, listed, [names[at] for at in finals])), []
    for outputs in (outputs for outputs in made if any(names[at] in kept for at in outputs)):
        # The signature refers to the model's outputs by their names.
        first = next((at for at in outputs if at in finals), outputs[0])
        denied.append(names[first].replace(";", "+"))
        for at in (at for at in outputs if at not in finals):
            main.tensors[at].name = denied[-1].encode()
    return denied


def _packed(model: Any, size: int) -> bytes:
    builder = import_extra("flatbuffers", "litert").Builder(size)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class LiteRTProgram(Program):
    def __init__(self, source: bytes | Path) -> None:
        content = source.read_bytes() if isinstance(source, Path) else source
        self._library, schema = libraries()
        self.versions = {"ai-edge-litert": version("ai-edge-litert")}
        self._content = content
        self._library.Interpreter(model_content=content)  # It verifies the file.
        self._model = model = schema.ModelT.InitFromPackedBuf(content, 0)
        self._dtypes = {code: name.lower() for name, code in vars(schema.TensorType).items()}
        self._operators = schema.BuiltinOperator
        graph = model.subgraphs[0]
        signature = next((s for s in model.signatureDefs or () if s.subgraphIndex == 0), None)
        inputs = _named(graph, graph.inputs, signature and signature.inputs)
        outputs = _named(graph, graph.outputs, signature and signature.outputs)
        self._tensors: list[int] = list(inputs.values())  # Each node's number in the file.
        self.nodes = [ProgramTensor(scale=self._scale(graph.tensors[at])) for at in self._tensors]
        self.inputs = [
            Port(name, _shape(graph.tensors[at]), self._dtypes[graph.tensors[at].type], node)
            for node, (name, at) in enumerate(inputs.items())
        ]
        self._read_operators(graph)
        for at in set(outputs.values()).difference(self._tensors):  # A constant.
            self._tensors.append(at)
            self.nodes.append(ProgramTensor(scale=self._scale(graph.tensors[at])))
        self.outputs = [self._tensors.index(at) for at in outputs.values()]

    def _read_operators(self, graph: Any) -> None:
        places = {at: node for node, at in enumerate(self._tensors)}
        stored: dict[int, str] = {}  # The precision of constants that an operator decodes.
        for operator in graph.operators or ():
            code = self._model.operatorCodes[operator.opcodeIndex]
            kind = max(code.builtinCode, code.deprecatedBuiltinCode)
            read = [at for at in _numbers(operator.inputs) if at >= 0]
            sources = tuple(places[at] for at in read if at in places)
            precision = coarsest(
                [
                    *(stored.get(at) or self._precision(graph.tensors[at]) for at in read),
                    *(self._precision(graph.tensors[at]) for at in _numbers(operator.outputs)),
                    *self._precisions_inside(operator),
                ]
            )
            shapes = (_numbers(graph.tensors[at].shape) for at in read if at not in places)
            weights = tuple(math.prod(shape) for shape in shapes if len(shape) > 1)
            for at in _numbers(operator.outputs):
                if not sources or kind == self._operators.SHAPE:
                    stored[at] = "float32" if sources else precision
                    continue
                scale = self._scale(graph.tensors[at])
                if kind == self._operators.DEQUANTIZE:
                    scale = self.nodes[sources[0]].scale
                dtype = self._dtypes[graph.tensors[at].type]
                is_hidden = not dtype.startswith(("float", "int", "uint", "bool"))
                places[at] = len(self.nodes)
                self._tensors.append(at)
                self.nodes.append(ProgramTensor(sources, precision, weights, scale, is_hidden))

    def _precisions_inside(self, operator: Any) -> list[str]:
        """Those of a loop's or a branch's bodies."""
        options = operator.builtinOptions or getattr(operator, "builtinOptions2", None)
        found: list[str] = []
        for key, index in vars(options).items() if options else ():
            if key.endswith("SubgraphIndex"):
                body = self._model.subgraphs[index]
                found += map(self._precision, body.tensors or ())
                found += [p for op in body.operators or () for p in self._precisions_inside(op)]
        return found

    def _precision(self, tensor: Any) -> str:
        dtype = self._dtypes[tensor.type]
        if _steps(tensor).size:
            return coarsest(["int8", precision_of(dtype)])
        return "float16" if dtype == "float16" else "float32"

    def _scale(self, tensor: Any) -> Scale | None:
        steps, dtype = _steps(tensor), self._dtypes[tensor.type]
        if steps.size != 1 or dtype not in ("int8", "uint8", "int16", "int32"):
            return None
        zero = next(iter(_numbers(tensor.quantization.zeroPoint)), 0)
        return Scale(float(steps[0]), zero, dtype)

    def _run(self, inputs: Sequence[Array], watched: Collection[int]) -> dict[int, Array]:
        keeps_all = bool(watched) and set(self.visible) <= {*watched, *self.outputs}
        content = self._exposing(watched) if watched and not keeps_all else self._content
        interpreter = self._library.Interpreter(
            model_content=content, experimental_preserve_all_tensors=keeps_all
        )
        for port, value in zip(self.inputs, inputs, strict=True):
            if port.shape != value.shape:
                interpreter.resize_tensor_input(self._tensors[port.node], value.shape)
        interpreter.allocate_tensors()
        for port, value in zip(self.inputs, inputs, strict=True):
            interpreter.set_tensor(self._tensors[port.node], value)
        interpreter.invoke()
        if not watched:
            self.kernels = _kernels(interpreter)
        found = {node: interpreter.get_tensor(self._tensors[node]) for node in self.outputs}
        for node in watched:
            try:
                found[node] = interpreter.get_tensor(self._tensors[node])
            except ValueError:
                continue  # It is empty, or a delegate keeps it to itself.
        return {node: np.asarray(value) for node, value in found.items()}

    def _exposing(self, watched: Collection[int]) -> bytes:
        """The same operators and scales, with more outputs."""
        model, graph = copy.copy(self._model), copy.copy(self._model.subgraphs[0])
        graph.outputs = [*graph.outputs, *(self._tensors[node] for node in watched)]
        model.subgraphs = [graph, *model.subgraphs[1:]]
        return _packed(model, len(self._content))


def _kernels(interpreter: Any) -> str:
    operators = operators_of(interpreter)
    makers = {at: op for op in operators if op["op_name"] != "DELEGATE" for at in op["outputs"]}
    delegated: set[int] = set()
    for part in (op for op in operators if op["op_name"] == "DELEGATE"):
        pending = list(part["outputs"])
        while pending:
            if (at := pending.pop()) in makers and at not in delegated and at not in part["inputs"]:
                delegated.update(makers[at]["outputs"])
                pending += list(makers[at]["inputs"])
    if not delegated:
        return "built-in kernels"
    # XNNPACK decodes float16 weights as it loads them.
    others = {op["op_name"] for at, op in makers.items() if at not in delegated} - {"DEQUANTIZE"}
    return "XNNPACK and built-in kernels" if others else "XNNPACK"


def _named(graph: Any, tensors: Any, signature: Any) -> dict[str, int]:
    """The file's own order is arbitrary, but the names in its signature are numbered."""
    if not signature:
        return {(graph.tensors[at].name or b"").decode() or str(at): at for at in _numbers(tensors)}

    def natural(name: str) -> list[Any]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]

    found = {entry.name.decode(): int(entry.tensorIndex) for entry in signature}
    return {name: found[name] for name in sorted(found, key=natural)}


def _numbers(values: Any) -> list[int]:
    return [] if values is None else [int(value) for value in values]


def _steps(tensor: Any) -> Array:
    steps = tensor.quantization and tensor.quantization.scale
    return np.zeros(0) if steps is None else np.asarray(steps)


def _shape(tensor: Any) -> tuple[int | None, ...]:
    sizes = _numbers(tensor.shapeSignature) or _numbers(tensor.shape)
    return tuple(size if size >= 0 else None for size in sizes)
