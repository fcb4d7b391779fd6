"""Where a NaN began, and the advice that fits what was seen there."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.calls import Call
from kerasdebug.summaries.models import weights_of

# The smallest and the largest finite value, or None if there is none.
ValueRange = tuple[float, float] | None

AVOID_ZERO = "Keep each log, division and square root away from 0, for example with an epsilon."
_SCALE_DOWN = "Scale the labels and the inputs, and check the learning rate."
_FLOAT16 = "If it overflows, give the layer dtype='float32', or use mixed_bfloat16."
# The square of a larger value overflows float32.
_HUGE = 2.0**64


@dataclass(frozen=True)
class NanOrigin:
    """Where in one step a NaN began. It has the fields of a `Finding`, except for the step."""

    kind: str
    layer: str | None
    evidence: str
    advice: str


def layer_and_tag_of(model: Any, variable: Any) -> tuple[str, str]:
    """Return the name of a weight's layer, and the tag under which the weight is logged."""
    named = (x for x in weights_of(model, model.weights) if x.variable is variable)
    return next(((x.row or model.name, x.tag) for x in named), (model.name, variable.path))


def forward_advice(call: Call, inputs: ValueRange, operation: str | None) -> str:
    """Return advice for a layer that turns finite inputs into NaN or Inf in this `operation`."""
    layer, word = call.operation, (operation or "").lower().strip("_")
    if isinstance(layer, keras.layers.Embedding):
        return (
            f"Its ids must lie from 0 to {layer.input_dim - 1:,}: raise input_dim, or remap them."
        )
    if word.startswith(("gather", "take")):
        advice = "Check that each index lies within the tensor that it indexes."
    elif word in ("exp", "expm1"):
        advice = (
            "Clip what goes into the exponential, or use softplus, and lower the learning rate."
        )
    elif exceeds(_HUGE, inputs):
        advice = f"Inputs of that size overflow. {_SCALE_DOWN}"
    else:
        advice = AVOID_ZERO
    return f"{advice} {_FLOAT16}" if call.compute_dtype == "float16" else advice


def loss_advice(outputs: ValueRange, labels: ValueRange) -> str:
    """Return advice for a loss that is NaN or Inf, though its outputs and labels are finite."""
    if exceeds(_HUGE, outputs, labels):
        return f"Values of that size overflow. {_SCALE_DOWN}"
    return f"{AVOID_ZERO} Prefer from_logits=True, and check the labels' range."


def name_of_nonfinite(value: Any) -> str:
    """Return "NaN", "Inf" or "-Inf"."""
    return "NaN" if np.isnan(value) else "Inf" if value > 0 else "-Inf"


def exceeds(size: float, *ranges: ValueRange) -> bool:
    """Return whether any of the ranges reaches past `size` in magnitude."""
    return any(abs(end) > size for value_range in ranges for end in value_range or ())
