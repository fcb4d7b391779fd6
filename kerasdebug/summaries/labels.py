"""Whether a model's output can take the values of its labels at all."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.calls import ROOT, Call
from kerasdebug.capture.entries import has_custom_step
from kerasdebug.summaries.roles import function_of, origin_of
from kerasdebug.summaries.tensors import as_array

_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, math.inf)}
# Such as the overshoot of a resized image.
_MARGIN = 0.05
# These take labels of any size, or turn them into others.
_FREE_LOSSES = ("cosine", "hinge", "sparse", "circle", "ctc")


def label_measures(model: Any, calls: Mapping[str, Call], batch: Any) -> dict[str, Any]:
    """Only for one output under a stock loss: other code may give odd labels a meaning."""
    root = calls.get(ROOT)
    if root is None or len(slots := root.slots("out")) != 1 or not _has_stock_loss(model):
        return {}
    call = calls[origin_of(slots[0], calls).row]
    _, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
    bounds = _RANGES.get(function_of(call))
    if bounds is None or weights is not None or not keras.ops.is_tensor(labels):
        return {}
    values = as_array(labels).astype(np.float32)
    if not values.size or values[0].size != math.prod(x or 0 for x in root.shapes[slots[0]][1:]):
        return {}
    outside = (values < bounds[0] - _MARGIN) | (values > bounds[1] + _MARGIN)
    if not outside.any() or not np.isfinite(values).all():
        return {}
    return {
        "unreachable": {call.name or model.name: float(outside.mean())},
        "labels": {"low": float(values.min()), "high": float(values.max())},
    }


def _has_stock_loss(model: Any) -> bool:
    losses = keras.tree.flatten(model.loss)
    if len(losses) != 1 or losses[0] is None or has_custom_step(model):
        return False
    loss = keras.losses.get(losses[0])
    name = getattr(loss, "__name__", type(loss).__name__).lower()
    is_stock = all(x.__module__.startswith("keras.") for x in (loss, model.compute_loss))
    return is_stock and not any(word in name for word in _FREE_LOSSES)
