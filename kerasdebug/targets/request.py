"""Turns a user's `target=` and `reference=` into places that can run a model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.errors import UsageError, brief
from kerasdebug.targets.local import Setup
from kerasdebug.targets.words import Words, is_model_path

REFERENCE_DEFAULTS = Words(device="cpu:0", execution="eager", precision="float32")


@dataclass(frozen=True)
class Request:
    """One side as it was asked for: words, or a second model."""

    words: Words
    model: Any = None

    @staticmethod
    def parse(value: Any, argument: str) -> "Request":
        if value is None:
            return Request(Words())
        if isinstance(value, keras.Model):
            return Request(Words(), value)
        if isinstance(value, os.PathLike) or (isinstance(value, str) and is_model_path(value)):
            return Request(Words(), load_model(value))
        if isinstance(value, str):
            return Request(Words.parse(value, argument))
        raise UsageError(
            f"{argument}={value!r} is not a target. Give words such as 'xla+mixed_float16', a "
            "second Keras model, or the path of a .keras file."
        )

    def setup(self, backend: Backend, defaults: Words) -> Setup:
        """Fill in what was left out, and make sure that the backend has it."""
        words = self.words
        if words.backend not in (None, backend.name):
            raise UsageError(
                f"{words.backend!r} can't be a side yet: both sides run on Keras's own backend, "
                f"{backend.name}. Choose a device, an execution or a precision."
            )
        words = words.over(eager_defaults(backend) if words.backend else defaults)
        devices = backend.devices()
        if words.device not in devices:
            raise UsageError(
                f"There is no device {words.device!r}. {backend.name} lists: {', '.join(devices)}."
            )
        if words.execution is None or words.execution not in backend.executions:
            raise UsageError(
                f"The {backend.name} backend has no {words.execution!r} execution. It has: "
                f"{', '.join(backend.executions)}."
            )
        return Setup(words.device, backend.executions[words.execution], words.precision)


def eager_defaults(backend: Backend) -> Words:
    """How `model(x)` runs: on the default device, each layer under its own policy."""
    return Words(device=backend.devices()[0], execution="eager")


def training_defaults(backend: Backend, model: Any) -> Words:
    """How `model.fit` runs."""
    return Words(device=backend.training_device(model), execution=backend.training_execution(model))


def load_model(location: str | os.PathLike[str]) -> Any:
    """Load a saved Keras model, without running code from the file."""
    path = Path(location).expanduser()
    if path.suffix.lower() in (".tflite", ".onnx"):
        raise UsageError(f"{path} can't be a side yet: only Keras models can.")
    if not path.exists():
        raise UsageError(f"There is no model file at {path}.")
    # Keras can't load the older HDF5 format safely on every supported version.
    if path.suffix != ".keras":
        raise UsageError(f"{path} is not a .keras file. Save the model with model.save('m.keras').")
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise UsageError(
            f"{path} doesn't load as a Keras model ({brief(error)}). If it has custom layers, load "
            "it in Python and pass the model to kerasdebug.compare."
        ) from error
