"""Where a NaN began, and the advice that fits what was seen there."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.calls import Call
from kerasdebug.summaries.models import weights_of

Span = tuple[float, float] | None

GUARD_DOMAIN = "Keep each log, division and square root away from 0, as with a small epsilon."
_SCALE_DOWN = "Scale the labels and the inputs, and check the learning rate."
_FLOAT16 = "If it overflows, give the layer dtype='float32', or use mixed_bfloat16."
# Its square is past float32's range.
_HUGE = 2.0**64


@dataclass(frozen=True)
class NanOrigin:
    """A finding without its step."""

    kind: str
    layer: str | None
    evidence: str
    advice: str


def bad_weight(model: Any, variable: Any) -> tuple[str, str]:
    """A weight's layer and its tag."""
    named = (x for x in weights_of(model, model.weights) if x.variable is variable)
    return next(((x.row or model.name, x.tag) for x in named), (model.name, variable.path))


def forward_advice(call: Call, inputs: Span, operation: str | None) -> str:
    """For a row that gives NaN or Inf from finite inputs, first in this operation."""
    layer, word = call.operation, (operation or "").lower().strip("_")
    if isinstance(layer, keras.layers.Embedding):
        return f"Its ids must lie from 0 to {layer.input_dim - 1:,}: raise input_dim, or map them."
    if word.startswith(("gather", "take")):
        advice = "Check that each index lies within what it is taken from."
    elif word in ("exp", "expm1"):
        advice = (
            "Clip what goes into the exponential, or use softplus, and lower the learning rate."
        )
    elif exceeds(_HUGE, inputs):
        advice = f"Inputs of that size overflow. {_SCALE_DOWN}"
    else:
        advice = GUARD_DOMAIN
    return f"{advice} {_FLOAT16}" if call.compute_dtype == "float16" else advice


def loss_advice(outputs: Span, labels: Span) -> str:
    if exceeds(_HUGE, outputs, labels):
        return f"Values of that size overflow. {_SCALE_DOWN}"
    return f"{GUARD_DOMAIN} Prefer from_logits=True, and check the labels' range."


def word_for(value: Any) -> str:
    return "NaN" if np.isnan(value) else "Inf" if value > 0 else "-Inf"


def exceeds(size: float, *spans: Span) -> bool:
    return any(abs(end) > size for span in spans for end in span or ())
