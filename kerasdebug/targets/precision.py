"""Runs a built model as if it had been built under other dtype policies."""

import contextlib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import Backend, dtype_of
from kerasdebug.capture.generators import copied_generators
from kerasdebug.capture.intercept import borrow
from kerasdebug.capture.subject import Subject, stateless
from kerasdebug.diff.judging.limits import FORMATS
from kerasdebug.internals.keras import DTYPE, LAYER_POLICY, own_variables

Changes = list[tuple[Any, Mapping[str, Any]]]


def own_policy(layer: Any) -> str | None:
    """The name of a layer's float policy. None for integer, string and quantized layers."""
    compute, variable = layer.compute_dtype, layer.variable_dtype
    if compute not in FORMATS or getattr(layer, "quantization_mode", None):
        return None
    return str(compute) if compute == variable else f"mixed_{compute}"


def variable_dtypes(layers: Iterable[Any], policies: Mapping[int, str]) -> dict[int, str]:
    """Return the dtype of each variable that these policies store in another one, by its `id`."""
    dtypes: dict[int, str] = {}
    for layer in (layer for layer in layers if id(layer) in policies):
        name = policies[id(layer)]
        dtype = "float32" if name.startswith("mixed_") else name
        if dtype != layer.variable_dtype:
            dtypes |= {
                id(v): dtype for v in own_variables(layer) if v.dtype == layer.variable_dtype
            }
    return dtypes


def policies_set(
    layers: Iterable[Any], policies: Mapping[int, str]
) -> AbstractContextManager[None]:
    """Give layers these policies in their configs, for saving. A pass needs a `Recast`."""
    chosen = (x for x in layers if id(x) in policies and not isinstance(x, keras.layers.InputLayer))
    return borrow([(x, {LAYER_POLICY: keras.DTypePolicy(policies[id(x)])}) for x in chosen])


class Recast:
    """The attributes that give layers other policies, worked out once and borrowed for each pass.

    A new policy alone would miss whatever a layer cast when it was built. So a layer that holds
    constants is also rebuilt from its config, and lends the ones that came out differently.
    """

    def __init__(self, backend: Backend, subject: Subject, policies: Mapping[int, str]) -> None:
        self.variable_dtypes = variable_dtypes(subject.layers, policies)
        self._changes: dict[int, Changes] = {}
        for layer in subject.layers:
            if (name := policies.get(id(layer))) and name != own_policy(layer):
                self._changes[id(layer)] = self._plan(backend, subject, layer, name)

    def applied(self, layers: Iterable[Any]) -> AbstractContextManager[None]:
        return borrow([change for layer in layers for change in self._changes.get(id(layer), ())])

    def _plan(self, backend: Backend, subject: Subject, layer: Any, name: str) -> Changes:
        policy = keras.DTypePolicy(name)
        constants = _constants_under(backend, subject, layer, name)
        changes: Changes = [(layer, {**constants, LAYER_POLICY: policy})]
        for variable in own_variables(layer):
            if dtype := self.variable_dtypes.get(id(variable)):
                changes.append((variable, {DTYPE: dtype}))
        if isinstance(layer, keras.layers.InputLayer) and layer.dtype in FORMATS:
            # A Sequential without an Input took its input dtype from the old policy.
            widest = "float64" if name == "float64" else "float32"
            if FORMATS[layer.dtype].step > FORMATS[widest].step:
                changes += [(owner, {DTYPE: widest}) for owner in (layer, layer.output)]
        return changes


def _constants_under(backend: Backend, subject: Subject, layer: Any, name: str) -> dict[str, Any]:
    held = {key: value for key, value in vars(layer).items() if _is_constant(value)}
    if not held or isinstance(layer, keras.Model | keras.layers.InputLayer):
        return {}
    try:
        other = vars(_rebuild(backend, subject, layer, name))
        changed = [
            key
            for key, value in held.items()
            if _is_constant(other.get(key)) and not _equal(backend, value, other[key])
        ]
        same = vars(_rebuild(backend, subject, layer, own_policy(layer))) if changed else {}
    except Exception:  # It has no config, or not a whole one.
        return {}
    constants = {}
    for key in changed:
        if _equal(backend, held[key], same.get(key)):
            constants[key] = other[key]
        elif keras.ops.is_tensor(held[key]) and keras.ops.is_tensor(other[key]):
            # Rebuilding doesn't reproduce it (it is random, or was set later), so only cast it.
            constants[key] = keras.ops.cast(held[key], dtype_of(other[key]))
    return constants


def _rebuild(backend: Backend, subject: Subject, layer: Any, policy: str | None) -> Any:
    config = {**layer.get_config(), "dtype": policy}
    weights: dict[str, Any] = {}
    with stateless(backend, [(v, subject.weights[id(v)]) for v in layer.variables]):
        layer.save_own_variables(weights)
        weights = {key: np.array(keras.ops.convert_to_numpy(v)) for key, v in weights.items()}
    with copied_generators(), backend.isolated(()), np.errstate(over="ignore"):
        twin = type(layer).from_config(config)
        twin.build_from_config(layer.get_build_config())
        with contextlib.suppress(ValueError, KeyError):  # Weights that it makes only when called.
            twin.load_own_variables(weights)
    return twin


def _is_constant(value: Any) -> bool:
    """Whether an attribute could have been derived from a dtype."""
    if isinstance(value, str):
        return value in FORMATS
    if isinstance(value, float | np.floating | np.ndarray | np.dtype):
        return True
    return bool(keras.ops.is_tensor(value)) and not isinstance(value, keras.Variable)


def _equal(backend: Backend, first: Any, second: Any) -> bool:
    if keras.ops.is_tensor(first) != keras.ops.is_tensor(second):
        return False
    if getattr(first, "dtype", None) != getattr(second, "dtype", None):
        return False
    if keras.ops.is_tensor(first):
        first, second = backend.to_numpy(first), backend.to_numpy(second)
    return bool(np.array_equal(first, second))
