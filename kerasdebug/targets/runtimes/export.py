"""Converts a subject for a runtime word, from the subject's weights, and leaves the model alone."""

import contextlib
import math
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
from kerasdebug.targets.runtimes.litert import CALIBRATED
from kerasdebug.targets.runtimes.selective import marked
from kerasdebug.targets.runtimes.table import runtime_of

Function = Callable[..., list[Tensor]]


def require_exporter(backend: Backend, word: str) -> None:
    """Raise unless the running backend can export to this runtime word."""
    runtime = runtime_of(word)
    elsewhere = "Run with KERAS_BACKEND=tensorflow, or pass the path of an exported file."
    is_tensorflow = backend.name == "tensorflow"
    if backend.name not in runtime.exporters or not (is_tensorflow or word == runtime.words[0]):
        raise UsageError(f"Keras can't export to it from {backend.name}. {elsewhere}")
    module, package = runtime.exporters[backend.name]
    if is_tensorflow:
        import_extra(module, runtime.words[0])
        return
    try:
        __import__(module)
    except ImportError as error:
        raise UsageError(
            f"Keras needs {package} to export to it from {backend.name}: pip install {package}. "
            f"Or else: {elsewhere}"
        ) from error


def require_room(model: Any, word: str) -> None:
    """Raise if the weights are too large to export, which a converter takes minutes to find."""
    runtime = runtime_of(word)
    size = 4 * sum(math.prod(weight.shape) for weight in model.weights)  # In float32.
    if size > runtime.max_bytes:
        raise UsageError(
            f"The model's weights take {size / 2**30:.2f} GiB, and an export holds at most "
            f"{runtime.max_bytes / 2**30:.0f} GiB. Export it yourself with its weights as external "
            f"data, and pass the path of the {runtime.suffix} file, or check a part of the model."
        )


def export(
    backend: Backend,
    probe: Target,
    subject: Subject,
    word: str,
    kept: frozenset[int],
    inputs: Mapping[Slot, Array],
    outputs: Sequence[Slot],
    plan: Plan | None = None,
) -> bytes:
    """The model for this batch's shapes. `litert:int8` is calibrated on the batch.

    `kept` has the `id` of each layer and plain operation that it leaves in float32.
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
    with (
        borrow([(layer, {"unroll": True}) for layer in loops if word == CALIBRATED]),
        marked(subject.layers, kept) if kept else contextlib.nullcontext(),
    ):
        return convert(serve, list(inputs.values()), word)


def input_names(number: int) -> list[str]:
    """What the inputs of an exported model are called."""
    return [f"input_{at}" for at in range(number)]


def _with_tensorflow(serve: Function, batch: list[Array], word: str) -> bytes:
    import tensorflow as tf

    names = input_names(len(batch))
    specs = [tf.TensorSpec(x.shape, x.dtype, name) for x, name in zip(batch, names, strict=True)]
    function = tf.function(serve, input_signature=specs, autograph=False)
    return runtime_of(word).convert(function, batch, word)


def _with_keras(serve: Function, batch: list[Array], word: str) -> bytes:
    class Served(keras.Model):
        def call(self, inputs: Any) -> list[Tensor]:
            return serve(*inputs)

    model = Served(name="model", dtype="float32", autocast=False)
    model([keras.ops.convert_to_tensor(x) for x in batch])
    signature = [[keras.InputSpec(shape=x.shape, dtype=x.dtype.name) for x in batch]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{runtime_of(word).suffix}")
        model.export(str(path), format=word, verbose=False, input_signature=signature)
        return path.read_bytes()
