"""Tests an alarm without kerasdebug: the layer alone, in the target's precision and in float64."""

from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import kerasdebug as kd

_STEPS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def is_confirmed(
    model: Any, x: Any, report: kd.Report, fault: kd.LayerDiff, target: str, upstream: Any
) -> bool:
    """`upstream` is the gradient at the layer's output, for a backward fault."""
    layer = _layer_at(model, fault.name)
    if layer is None:
        return False
    if fault.verdict == "nonfinite" and _overflows_when_rebuilt(model, x, fault.name, target):
        return True
    if target == "litert:int8":
        spoil = _without_scores if "inner values" in fault.symptom else _rounded_output
        return _wrecks(model, x, spoil(layer))
    return _is_lost_in_16_bits(layer, report.values(fault.index), fault.phase, target, upstream)


def _layer_at(model: Any, path: str) -> Any:
    layer = model
    for name in path.split("/"):
        layer = next((each for each in layer._layers if each.name == name), None)
        if layer is None:
            break
    return layer


def _overflows_when_rebuilt(model: Any, x: Any, path: str, target: str) -> bool:
    """Whether a layer gives NaN or infinity in 16 bits, on arguments that are fine in float32.

    This is for a model whose config takes one policy for all layers, as keras-hub's do.
    """
    if target.removeprefix("mixed_") not in _STEPS or "dtype" not in model.get_config():
        return False
    twin = type(model).from_config({**model.get_config(), "dtype": target})
    twin.set_weights(model.get_weights())
    layer, narrow = _layer_at(model, path), _layer_at(twin, path)
    with mock.patch.object(layer, "call", wraps=layer.call) as call:
        model(x)
    args, kwargs = call.call_args

    def is_finite(nest: Any) -> bool:
        tensors = filter(tf.is_tensor, tf.nest.flatten(nest))
        return all(np.isfinite(np.float64(tensor)).all() for tensor in tensors)

    return is_finite(layer(*args, **kwargs)) and not is_finite(narrow(*args, **kwargs))


def _wrecks(model: Any, x: Any, change: Any) -> bool:
    """Whether a change moves the outputs by a tenth. A mean of logits means nothing, so it goes."""

    def centred() -> Any:
        outputs = np.float64(model(x))
        return outputs - outputs.mean(axis=-1, keepdims=True)

    exact = centred()
    with change:
        return bool(np.linalg.norm(centred() - exact) > 0.1 * np.linalg.norm(exact))


def _to_256_levels(values: Any) -> Any:
    exact = np.float64(values)
    step = (max(exact.max(), 0) - min(exact.min(), 0)) / 255
    return tf.constant(np.round(exact / step) * step, "float32")


def _rounded_output(layer: Any) -> Any:
    call = layer.call
    return mock.patch.object(layer, "call", lambda *a, **k: _to_256_levels(call(*a, **k)))


def _without_scores(layer: Any) -> Any:
    """Attention whose masked scores alone are rounded."""

    def attend(query: Any, key: Any, value: Any, mask: Any = None, *rest: Any, **more: Any) -> Any:
        scores = np.einsum("bqhd,bkhd->bhqk", np.float64(query), np.float64(key))
        scores /= np.sqrt(query.shape[-1])
        if mask is not None:
            scores = np.where(np.array(mask)[:, None], scores, -1e9)
        weights = tf.nn.softmax(_to_256_levels(scores))
        return tf.einsum("bhqk,bkhd->bqhd", weights, value), weights

    return mock.patch.object(layer, "_compute_attention", attend, create=True)


def _is_lost_in_16_bits(layer: Any, values: Any, phase: str, target: str, upstream: Any) -> bool:
    """Whether 16 bits leave it far from float64 on the same operands, where float32 is near."""
    dtype = target.removeprefix("mixed_")
    if dtype not in _STEPS or values is None or len(values.inputs) != 1:
        return False

    def rounded(array: Any) -> Any:
        return tf.cast(tf.cast(array, dtype), "float64").numpy()

    def results(policy: str) -> list[Any]:
        twin = type(layer).from_config({**layer.get_config(), "dtype": policy})
        twin.build(values.inputs[0].shape)
        twin.set_weights([rounded(weight) for weight in layer.get_weights()])
        x = tf.cast(rounded(values.inputs[0]), twin.compute_dtype)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = twin(x, training=True)
        sources = [x, *twin.trainable_weights]
        found = [y]
        if phase == "backward":
            found = tape.gradient(y, sources, tf.cast(rounded(upstream), y.dtype))
        return [tf.cast(tf.convert_to_tensor(each), "float64").numpy() for each in found]

    def is_off(coarse: Any, wide: Any, exact: Any) -> bool:
        size = np.linalg.norm(exact)
        limit = (8 if phase == "backward" else 4) * _STEPS[dtype] * size
        # Float32 must agree, or else the value is zero in theory.
        return (
            not np.linalg.norm(coarse - exact) <= limit
            and np.linalg.norm(wide - exact) < limit / 64
        )

    sides = (results(policy) for policy in (target, "float32", "float64"))
    return any(map(is_off, *sides))
