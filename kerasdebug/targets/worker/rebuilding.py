"""Finds the attributes that a custom layer would have set otherwise on another backend.

A copied layer holds what `__init__` and `build` computed on the first backend. So both processes
also rebuild the layer from its config. If that changes an attribute in the worker, and doesn't in
the first process, the backend is the cause, and the worker uses its own value.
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
from kerasdebug.targets.worker.packing import attributes_of
from kerasdebug.targets.worker.portability import library_of


def changed_by_rebuilding(backend: Backend, layer: Any) -> dict[str, Any]:
    """Return the new values of the attributes that change, for a custom layer without sublayers."""
    if len(layers_of(layer)) != 1 or type(layer).__module__.startswith("keras."):
        return {}
    rebuilt, own = _rebuilt(backend, layer), attributes_of(layer)
    fingerprints = {
        name: (_fingerprint(backend, own.get(name)), _fingerprint(backend, x))
        for name, x in rebuilt.items()
    }
    return {
        name: rebuilt[name]
        for name, (old, new) in fingerprints.items()
        if old and new and old != new
    }


def unchanged_by_rebuilding(backend: Backend, layer: Any, names: Collection[str]) -> list[str]:
    """Return those of the named attributes that keep their value when the layer is rebuilt."""
    rebuilt, own = _rebuilt(backend, layer), attributes_of(layer)
    fingerprints = {name: _fingerprint(backend, rebuilt[name]) for name in names if name in rebuilt}
    return [
        name
        for name, found in fingerprints.items()
        if found and found == _fingerprint(backend, own[name])
    ]


def _rebuilt(backend: Backend, layer: Any) -> dict[str, Any]:
    seeds = random.Random(0)  # Training may be using Python's generator.
    try:
        with (
            intercept(random, "randint", lambda original, *bounds: seeds.randint(*bounds)),
            copied_generators(),
            backend.isolated(()),
        ):
            fresh = type(layer).from_config(layer.get_config())
            fresh.build_from_config(layer.get_build_config())
    except Exception:  # It has no config, or not a whole one.
        return {}
    keras_own = vars(keras.layers.Layer(name="blank"))
    return {name: value for name, value in attributes_of(fresh).items() if name not in keras_own}


def _fingerprint(backend: Backend, value: Any) -> tuple[Any, ...] | None:
    """Return a tuple that is equal for equal values, or None if they can't be compared safely."""
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return (repr(value),)
    if isinstance(value, list | tuple):
        fingerprints = tuple(_fingerprint(backend, item) for item in value)
        return (len(fingerprints), *fingerprints) if all(fingerprints) else None
    if isinstance(value, np.ndarray) or (library_of(value) and keras.ops.is_tensor(value)):
        try:
            array = backend.to_numpy(value)
        except Exception:  # Left over from a trace.
            return None
        return array.shape, array.dtype, array.tobytes()
    is_function = isinstance(value, FunctionType) and "<locals>" not in value.__qualname__
    is_backend_function = callable(value) and library_of(value) and hasattr(value, "__name__")
    if is_function or is_backend_function or isinstance(value, BuiltinFunctionType | ModuleType):
        return getattr(value, "__module__", None), value.__name__
    return None
