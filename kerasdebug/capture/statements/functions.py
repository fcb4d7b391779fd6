"""Finds the Python functions that compute a row."""

import functools
import inspect
import sys
from types import FunctionType
from typing import Any

import keras

from kerasdebug.capture.calls import StepOperation
from kerasdebug.capture.step.blueprints import Blueprint
from kerasdebug.internals.keras import METRIC_FUNCTION

_LIBRARIES = {"kerasdebug", "keras", "tensorflow", "jax", "torch", "numpy"}
# The method that does the work of each kind of object.
_METHODS = {
    keras.Operation: "call",
    keras.losses.Loss: "call",
    keras.metrics.Metric: "update_state",
    keras.optimizers.Optimizer: "update_step",
}
# Keras's wrappers hand their work to what they hold under these names.
_WRAPPED = ("function", "fn", METRIC_FUNCTION, "inner_optimizer", "cell")


def is_users(function: Any) -> bool:
    """Return whether this is a Python function from outside Keras, the backends and Python."""
    if not isinstance(function, FunctionType):
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def function_of(part: Any) -> Any:
    """Return what does the work of a layer, loss, metric, optimizer or any other callable."""
    if isinstance(part, functools.partial):
        return function_of(part.func)
    if inspect.isroutine(part) or hasattr(part, "python_function"):
        plain = getattr(part, "python_function", part)  # A pass inlines a tf.function.
        return getattr(plain, "__func__", plain)
    kind = part.kind if isinstance(part, Blueprint) else type(part)
    name = next((x for base, x in _METHODS.items() if issubclass(kind, base)), "__call__")
    method = inspect.getattr_static(kind, name, None)
    method = getattr(method, "python_function", method)
    if is_users(method):
        return method
    names = ("activation",) if isinstance(part, keras.layers.Activation) else _WRAPPED
    inner = next((held for x in names if (held := _attribute(part, x)) is not None), None)
    return method if inner is None else function_of(inner)


def _attribute(part: Any, name: str) -> Any:
    """Not from `vars(part)`: torch keeps a layer's sublayers elsewhere."""
    return part.attributes.get(name) if isinstance(part, Blueprint) else getattr(part, name, None)


def users_functions(operation: Any) -> list[FunctionType]:
    """Return the user's functions that Keras may call to compute a row."""
    parts = [operation, getattr(operation, "activation", None)]
    if isinstance(operation, StepOperation):
        parts = operation.parts()
    return [*filter(is_users, dict.fromkeys(map(function_of, parts)))]
