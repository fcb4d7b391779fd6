"""Tests an alarm without kerasdebug: the layer alone, in the target's precision and in float64."""

from typing import Any

import numpy as np
import tensorflow as tf

import kerasdebug as kd

_STEPS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def confirmed_by_float64(
    model: Any, report: kd.Report, fault: kd.LayerDiff, target: str, upstream: Any
) -> bool:
    """Whether 16 bits leave it far from float64 on the same operands, where float32 is near.

    `upstream` is the gradient at its output, for a backward fault.
    """
    dtype = target.removeprefix("mixed_")
    values = report.values(fault.index)
    if dtype not in _STEPS or values is None or len(values.inputs) != 1:
        return False
    layer = model
    for name in fault.name.split("/"):
        layer = next((x for x in layer._layers if x.name == name), None)
        if layer is None:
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
        if fault.phase == "backward":
            found = tape.gradient(y, sources, tf.cast(rounded(upstream), y.dtype))
        return [tf.cast(tf.convert_to_tensor(each), "float64").numpy() for each in found]

    def is_off(coarse: Any, wide: Any, exact: Any) -> bool:
        size = np.linalg.norm(exact)
        limit = (8 if fault.phase == "backward" else 4) * _STEPS[dtype] * size
        # Float32 must agree, or else the value is zero in theory.
        return (
            not np.linalg.norm(coarse - exact) <= limit
            and np.linalg.norm(wide - exact) < limit / 64
        )

    sides = (results(policy) for policy in (target, "float32", "float64"))
    return any(map(is_off, *sides))
