"""What a batch's labels are to a model: whether its output can take their values at all."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import dtype_of, is_dense
from kerasdebug.capture.calls import ROOT, Call, Trace
from kerasdebug.summaries.roles import function_of
from kerasdebug.summaries.tensors import as_array, is_real

_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, math.inf)}
# Such as the overshoot of a resized image.
_MARGIN = 0.05
# These take labels of any size, or turn them into others.
_FREE_LOSSES = ("cosine", "hinge", "categorical", "circle", "ctc")


def label_measures(model: Any, calls: Mapping[str, Call], batch: Any) -> dict[str, Any]:
    """What the health rules need to know of the labels and the loss."""
    losses = [keras.losses.get(x) for x in keras.tree.flatten(model.loss) if x is not None]
    names = [getattr(x, "__name__", type(x).__name__).lower() for x in losses]
    found = {"counts": {"total": 1}} if any("poisson" in name for name in names) else {}
    # Other code may give odd labels a meaning.
    is_stock = all(map(_is_stock, (*losses, model.compute_loss, model.train_step)))
    if is_stock and len(names) == 1 and not any(word in names[0] for word in _FREE_LOSSES):
        return found | _unreachable(model, calls, batch)
    return found


def _unreachable(model: Any, calls: Mapping[str, Call], batch: Any) -> dict[str, Any]:
    root = calls.get(ROOT)
    if root is None or len(slots := root.slots("out")) != 1 or root.gives_mask:
        return {}
    call = calls[Trace(calls, {}).origin(slots[0]).row]
    _, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
    bounds = _RANGES.get(function_of(call)) if _is_stock(call.operation.call) else None
    is_plain = hasattr(labels, "dtype") and is_dense(labels) and is_real(dtype_of(labels))
    if bounds is None or weights is not None or not is_plain:
        return {}
    values = np.atleast_1d(as_array(labels)).astype(np.float32)
    if not values.size or values[0].size != math.prod(x or 0 for x in root.shapes[slots[0]][1:]):
        return {}
    outside = (values < bounds[0] - _MARGIN) | (values > bounds[1] + _MARGIN)
    if not outside.any() or not np.isfinite(values).all():
        return {}
    low, high = float(values.min()), float(values.max())
    return {
        "unreachable": {call.name or model.name: float(outside.mean())},
        "labels": {"low": low, "high": high, "beyond": max(bounds[0] - low, high - bounds[1])},
    }


def _is_stock(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("keras.")
