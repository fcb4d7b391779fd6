"""Converts a subject for a runtime word, from the subject's weights, and leaves the model alone."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Plan, Slot, Tensor
from kerasdebug.capture.intercept import borrow
from kerasdebug.capture.subject import Subject
from kerasdebug.errors import UsageError
from kerasdebug.structure.extras import import_extra
from kerasdebug.targets.protocol import Target

Function = Callable[..., list[Tensor]]

# What Keras's exporters need on the other backends: a module, and the package that has it.
_EXPORTERS = {
    ("jax", "onnx"): ("jax2onnx", "jax2onnx"),
    ("torch", "onnx"): ("torch.onnx", "torch"),
    ("torch", "litert"): ("litert_torch", "litert-torch"),
}
_CALIBRATED = "litert:int8"


def require_exporter(backend: Backend, word: str) -> None:
    if backend.name == "tensorflow":
        if word == "onnx":
            import_extra("tf2onnx", "onnx")
        return
    elsewhere = "Run with KERAS_BACKEND=tensorflow, or pass the path of an exported file."
    if (backend.name, word) not in _EXPORTERS:
        raise UsageError(f"Keras can't export to it from {backend.name}. {elsewhere}")
    module, package = _EXPORTERS[backend.name, word]
    try:
        __import__(module)
    except ImportError as error:
        raise UsageError(
            f"Keras needs {package} to export to it from {backend.name}: pip install {package}. "
            f"Or else: {elsewhere}"
        ) from error


def export(
    backend: Backend,
    probe: Target,
    subject: Subject,
    word: str,
    inputs: Mapping[Slot, Array],
    outputs: Sequence[Slot],
    plan: Plan | None = None,
) -> bytes:
    """The model for this batch's shapes. `litert:int8` is calibrated on the batch.

    Calibrating a loop takes the whole process down, so recurrent layers are unrolled for it.
    """
    constants = {key: backend.to_numpy(value) for key, value in subject.weights.items()}
    others = {slot: backend.to_numpy(value) for slot, value in subject.inputs.items()}

    def serve(*tensors: Tensor) -> list[Tensor]:
        given = {**others, **dict(zip(inputs, tensors, strict=True))}
        frozen = replace(subject, inputs=given, weights=constants)
        trace = probe.run(frozen, plan or Plan(frozenset(outputs)))
        if plan and plan.guide.keys() - plan.skipped - trace.calls.keys():
            errors = (call.error for call in trace.calls.values() if call.error)
            raise ValueError(f"error: {next(errors, 'it calls other layers when it is traced')}")
        return [trace.values[slot] for slot in outputs]

    convert = _with_tensorflow if backend.name == "tensorflow" else _with_keras
    loops = [layer for layer in subject.layers if isinstance(layer, keras.layers.RNN)]
    with borrow([(layer, {"unroll": True}) for layer in loops if word == _CALIBRATED]):
        return convert(serve, list(inputs.values()), word)


def input_names(number: int) -> list[str]:
    """What the inputs of an exported model are called."""
    return [f"input_{at}" for at in range(number)]


def _with_tensorflow(serve: Function, batch: list[Array], word: str) -> bytes:
    """What `model.export` does, which has no LiteRT format in older Keras."""
    import tensorflow as tf

    names = input_names(len(batch))
    specs = [tf.TensorSpec(x.shape, x.dtype, name) for x, name in zip(batch, names, strict=True)]
    function = tf.function(serve, input_signature=specs, autograph=False)
    concrete = function.get_concrete_function()
    if word == "onnx":
        model, _ = import_extra("tf2onnx", "onnx").convert.from_function(function, specs)
        _store_captures(model.graph, concrete)
        return bytes(model.SerializeToString())
    operations = concrete.graph.get_operations()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    if word != "litert":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if word == "litert:float16":
        converter.target_spec.supported_types = [tf.float16]
    if word == _CALIBRATED:
        if loops := [op.name for op in operations if op.type.endswith("While")]:
            raise ValueError(f"error: a loop crashes TensorFlow's int8 calibration\n{loops[0]}")
        # A layer's state makes the converter drop the signature, and with it the names.
        sample = batch if concrete.variables else dict(zip(names, batch, strict=True))
        converter.representative_dataset = lambda: [sample]
    try:
        return bytes(converter.convert())
    except Exception as error:
        # It names the kinds of operation that it lacks, but not where they are.
        places = [op.name for op in operations if f"'tf.{op.type}'" in str(error)]
        raise ValueError("\n".join([str(error), *places])) from error


def _store_captures(graph: Any, concrete: Any) -> None:
    """tf2onnx makes an input of each tensor that a layer holds, such as Normalization's mean."""
    from_array = import_extra("onnx", "onnx").numpy_helper.from_array
    captured = {place.name: value for value, place in concrete.graph.captures}
    for given in [given for given in graph.input if given.name in captured]:
        graph.initializer.append(from_array(captured[given.name].numpy(), given.name))
        graph.input.remove(given)


def _with_keras(serve: Function, batch: list[Array], word: str) -> bytes:
    class Served(keras.Model):
        def call(self, inputs: Any) -> list[Tensor]:
            return serve(*inputs)

    model = Served(name="model", dtype="float32", autocast=False)
    model([keras.ops.convert_to_tensor(x) for x in batch])
    signature = [[keras.InputSpec(shape=x.shape, dtype=x.dtype.name) for x in batch]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx" if word == "onnx" else "model.tflite")
        model.export(str(path), format=word, verbose=False, input_signature=signature)
        return path.read_bytes()
