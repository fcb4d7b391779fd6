"""Every limit that a verdict rests on. docs/method.md explains them."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class NumberFormat:
    """How coarse a floating-point format is.

    Attributes:
        name: The dtype's name.
        step: The relative error that one layer's rounding may add.
        floor: The absolute error that it may add to values too small for the format.
        largest: The largest finite value.
    """

    name: str
    step: float
    floor: float
    largest: float

    @property
    def is_half(self) -> bool:
        return self.name in ("float16", "bfloat16")


# The wide formats' steps are 2^8 times their spacing, which is too tight for long sums.
FORMATS = {
    number_format.name: number_format
    for number_format in (
        NumberFormat("float64", 2.0**-45, 2.0**-1022, 1.79e308),
        NumberFormat("float32", 2.0**-16, 2.0**-126, 3.4e38),
        NumberFormat("tf32", 2.0**-11, 2.0**-126, 3.4e38),
        NumberFormat("float16", 2.0**-11, 2.0**-25, 65504.0),
        NumberFormat("bfloat16", 2.0**-8, 2.0**-126, 3.38e38),
    )
}

# A quantized layer's step is the relative error that rounding its weights and inputs may add.
QUANTIZED = {
    name: NumberFormat(name, step, 2.0**-126, 3.4e38)
    for name, step in (("int8", 2.0**-7), ("float8", 2.0**-5), ("int4", 2.0**-4))
}

# In allowances.
RMS_LIMIT = 4.0
SCALE_LIMIT = 2.0
CHANNEL_LIMIT = 8.0
ELEMENT_LIMIT = 32.0
GRADIENT_RMS_LIMIT = 8.0

# As shares of the reference's size.
MAX_OWN_ERROR = 0.02  # Noise can excuse an unstable formula, but not beyond this.
MAX_ROUNDING_SHIFT = 0.25  # How far rounding a layer's inputs and weights may move its output.
NOTABLE_ROUNDING_SHIFT = 0.1  # How far it may, where that makes up most of the outputs' error.

# A few values can all be near zero by chance, so shares say nothing about fewer than this.
MIN_ELEMENTS_FOR_SHARES = 16

LAYER_JITTERS = 2
TINY_LAYER_JITTERS = 8  # For outputs of fewer than four elements.
OUTPUT_JITTERS = 4
GROUP_JITTERS = 8  # A rounded weight moves all examples alike, so each jitter is one sample.

# Where the largest gradient is put when no real loss scale decides: 64 times below overflow.
LARGEST_FLOAT16_GRADIENT = 1024.0
# A layer whose own largest gradient is then below the first has it lifted to the second.
FAINT_FLOAT16_GRADIENT = 2.0**-12
LIFTED_FLOAT16_GRADIENT = 2.0**-4
# Past this, 16 bits hold too few digits of a sigmoid's, softmax's or tanh's distance from 1.
SATURATED = 0.875
# Output gradients that are left when a long sum is told from other causes.
SPARSE_PLACES = 64
LONG_SUM = 4096  # Terms.

# Quantized layers.
ROUNDING_IN_STEPS = 12**-0.5  # The rms error of rounding to the nearest step.
LOST_SIGNAL = 0.3  # As a share of the tensor's or the channel's own size.
HARM_OF_LOST_PART = 0.1
HARM_ABOVE_USUAL = 4.0  # Times the median layer's harm.
CROWDED_OUT_CHANNELS = 1 / 3  # The share that, wiped out beside others, is a fault by itself.
LOST_OUTPUT_CHANNELS = 1 / 64  # A few of a wide embedding's are always small.
MIN_ACTIVE_SHARE = 0.25  # A channel with fewer values that are not zero is never called lost.
MIN_ACTIVE_VALUES = 4
WEIGHED_LAYERS = 100  # Each takes a pass of the reference.

# How far a converted model's tensor may be from a Keras layer's, and be taken for it untried.
SAME_TENSOR = {"float32": 2e-5, "float16": 2e-3, "int8": 0.1, "int4": 0.3}


def coarsest(dtypes: Iterable[str | None]) -> NumberFormat:
    """The coarsest of these formats, with the highest floor. Float32 if none is a float."""
    formats = [FORMATS[dtype] for dtype in set(dtypes) if dtype in FORMATS] or [FORMATS["float32"]]
    worst = max(formats, key=lambda f: (f.step, f.floor))
    floor, largest = max(f.floor for f in formats), min(f.largest for f in formats)
    return NumberFormat(worst.name, worst.step, floor, largest)
