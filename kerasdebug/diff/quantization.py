"""How a tensor on the target was quantized."""

import math
from dataclasses import dataclass

from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.limits import NumberFormat


@dataclass(frozen=True)
class Quantization:
    """How a layer's output was quantized.

    Attributes:
        name: The coarsest format of its weights and arithmetic, from `limits.QUANTIZED`.
        step: The distance between the values that the output can take. Zero if it is a float.
        ends: The least and the greatest of these.
        roundings: How many operators round on the way from its inputs.
        inner_step: The largest step of a tensor on that way.
        saturates: Whether such a tensor often stands at the top of its range.
        wiped_out: The range of values that such a tensor rounds away whole, and its step.
    """

    name: str
    step: float = 0.0
    ends: tuple[float, float] = (-math.inf, math.inf)
    roundings: int = 1
    inner_step: float = 0.0
    saturates: bool = False
    wiped_out: tuple[float, float] | None = None

    def number_format(self, gives_probabilities: bool = False) -> NumberFormat:
        """Return the error that this rounding may add, as a number format."""
        base, growth = limits.QUANTIZED[self.name], math.sqrt(self.roundings)
        floor = base.floor + growth * self.step * limits.ROUNDING_IN_STEPS
        # A logit's absolute error is a probability's relative one.
        logits = self.inner_step * limits.ROUNDING_IN_STEPS if gives_probabilities else 0
        return NumberFormat(self.name, growth * base.step + logits, floor, base.largest)
