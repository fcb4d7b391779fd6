"""Finds the attributes that a custom layer would have set otherwise on another backend.

A copy has what `__init__` and `build` worked out on the first backend. So the worker also makes
the layer from its config. Where an attribute comes out differently there, but as it is when the
first backend does the same, the backend is the cause, and the worker's value counts.
"""

import random
from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.generators import copied_generators
from kerasdebug.capture.intercept import intercept
from kerasdebug.capture.subject import layers_of
from kerasdebug.targets.worker.foreign import library_of
from kerasdebug.targets.worker.packing import attributes_of


def differing(backend: Backend, layer: Any) -> dict[str, Any]:
    """The plain attributes that a custom layer without sublayers gets otherwise when remade."""
    if len(layers_of(layer)) != 1 or type(layer).__module__.startswith("keras."):
        return {}
    remade, own = _remade(backend, layer), attributes_of(layer)
    marks = {name: (_mark(backend, own.get(name)), _mark(backend, x)) for name, x in remade.items()}
    return {name: remade[name] for name, (old, new) in marks.items() if old and new and old != new}


def reproduced(backend: Backend, layer: Any, names: Collection[str]) -> list[str]:
    """Those of these attributes that come out as they are when the layer is remade."""
    remade, own = _remade(backend, layer), attributes_of(layer)
    marks = {name: _mark(backend, remade[name]) for name in names if name in remade}
    return [name for name, mark in marks.items() if mark and mark == _mark(backend, own[name])]


def _remade(backend: Backend, layer: Any) -> dict[str, Any]:
    seeds = random.Random(0)  # Training may be using Python's generator.
    try:
        with (
            intercept(random, "randint", lambda original, *bounds: seeds.randint(*bounds)),
            copied_generators(),
            backend.isolated(()),
        ):
            twin = type(layer).from_config(layer.get_config())
            twin.build_from_config(layer.get_build_config())
    except Exception:  # It has no config, or not a whole one.
        return {}
    keras_own = vars(keras.layers.Layer(name="blank"))
    return {name: value for name, value in attributes_of(twin).items() if name not in keras_own}


def _mark(backend: Backend, value: Any) -> tuple[Any, ...] | None:
    """Equal for equal values. None for one that may be tied to the layer that holds it."""
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return (repr(value),)
    if isinstance(value, list | tuple):
        marks = tuple(_mark(backend, item) for item in value)
        return (len(marks), *marks) if all(marks) else None
    if isinstance(value, np.ndarray) or (library_of(value) and keras.ops.is_tensor(value)):
        try:
            array = backend.to_numpy(value)
        except Exception:  # Left over from a trace.
            return None
        return array.shape, array.dtype, array.tobytes()
    is_function = isinstance(value, FunctionType) and "<locals>" not in value.__qualname__
    is_theirs = callable(value) and library_of(value) and hasattr(value, "__name__")
    if is_function or is_theirs or isinstance(value, BuiltinFunctionType | ModuleType):
        return getattr(value, "__module__", None), value.__name__
    return None
