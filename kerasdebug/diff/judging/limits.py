"""Every limit that a verdict rests on. docs/method.md explains them."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class NumberFormat:
    """How coarse a floating-point format is.

    Attributes:
        name: The dtype's name.
        step: The relative error that one layer's rounding may add.
        floor: The absolute error that it may add to values too small for the format.
        largest: The largest finite value.
        switch: Where a device uses it in place of float32, the advice that turns that off.
    """

    name: str
    step: float
    floor: float
    largest: float
    switch: str = ""

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float format with fewer digits than float32."""
        return self.name in ("float16", "bfloat16", "TF32")


# The wide formats' steps are 2^8 times their spacing, which is too tight for long sums.
FORMATS = {
    number_format.name: number_format
    for number_format in (
        NumberFormat("float64", 2.0**-45, 2.0**-1022, 1.79e308),
        NumberFormat("float32", 2.0**-16, 2.0**-126, 3.4e38),
        NumberFormat("TF32", 2.0**-11, 2.0**-126, 3.4e38),
        NumberFormat("float16", 2.0**-11, 2.0**-25, 65504.0),
        NumberFormat("bfloat16", 2.0**-8, 2.0**-126, 3.38e38),
    )
}

# The most that storing a value in a variable changes it, as a share of that value.
HALF_SPACING = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}

# A quantized layer's step is the relative error that rounding its weights and inputs may add.
QUANTIZED = {
    name: NumberFormat(name, step, 2.0**-126, 3.4e38)
    for name, step in (("int8", 2.0**-7), ("float8", 2.0**-5), ("int4", 2.0**-4))
}


@dataclass(frozen=True)
class Limits:
    """How large each kind of error may be. `tolerance` multiplies every one of them."""

    # The tests of a tensor, in multiples of the error that rounding alone may add.
    rms: float = 4.0
    scale: float = 2.0
    channel: float = 8.0
    element: float = 32.0
    gradient_rms: float = 8.0

    # Shares of the reference's size.
    own_error: float = 0.02  # Noise may excuse an unstable formula up to here, and no further.
    meaningless: float = 1.0  # A test that allows this much would let all zeros through.
    lost_input: float = 0.02  # An input that its dtype changes by more has been lost upstream.
    lost_gradient: float = 0.25  # The same for a gradient.
    rounding_shift: float = 0.25  # How far rounding its inputs and weights may move an output.
    harmful_shift: float = 0.1  # The same, where that makes up most of the model's error.
    long_sum: float = 0.25  # The most that noise excuses in a weight's gradient, in 16 bits.
    flipped: float = 0.02  # Integers or booleans that may flip at near ties, in 16 bits.
    lost_change: float = 0.5  # The part of a 16-bit variable's change that may round away.

    # In steps of the number format.
    small_loss_steps: float = 2.0  # An error in a loss that is near zero, beside its usual size.
    probability_steps: float = 1.0  # An error in a 16-bit probability that matters to nobody.
    quantized_probability_steps: float = 4.0  # The same for a quantized model's output.
    quantized_flipped_steps: float = 8.0  # Integers that may flip, as a share of all of them.
    lost_signal_steps: float = 8.0  # Raises `lost_signal` for the coarsest formats.

    # Quantized layers. A layer's harm is the error that it alone causes in the model's outputs.
    lost_signal: float = 0.3  # A tensor or a channel that is further off has lost its signal.
    off_range: float = 0.3  # Values that have moved further don't fit the calibrated scales.
    slight_harm: float = 0.02
    notable_harm: float = 0.1
    summed_harms: float = 4.0  # The outputs' error, in multiples of all layers' harms together.
    unwatched_error: float = 2.0  # The same, in multiples of its error with the layers watched.

    @staticmethod
    def with_tolerance(tolerance: float) -> "Limits":
        """Return the default limits, each multiplied by `tolerance`."""
        return Limits(*(tolerance * limit for limit in astuple(Limits())))


# The numbers below say how to measure and whom to blame, so `tolerance` leaves them alone.

# A few values can all be near zero by chance, so shares say nothing about fewer than this.
MIN_ELEMENTS_FOR_SHARES = 16
MAX_WEIGHED_LAYERS = 100  # Finding one layer's harm takes a pass of the reference.

# How many runs on jittered operands measure the noise.
LAYER_JITTERS = 2
TINY_LAYER_JITTERS = 8
TINY_LAYER_ELEMENTS = 4  # An output with fewer elements is tiny.
OUTPUT_JITTERS = 4
GROUP_JITTERS = 8  # A rounded weight moves all examples alike, so each jitter is one sample.
DRAW_NUDGE_STEPS = 2.0  # How near a threshold a random draw must be for rounding to flip it.
THRESHOLD_JUMP = 0.25  # A nudged draw that moves the output by this share has crossed one.
SUSPICIOUS_NOISE = 64.0  # Noise that widens a limit this many times may be chance instead.

# The model's outputs.
REMEASURE_AT_GROWTH = 2.0  # Their noise is reused until their error has grown this many times.
CULPRIT_SHARE = 0.5  # The part of their error that one layer must account for to be blamed.
MAX_SHIFT_GROWTH = 2.0  # An error that grows more on its way is the later layers' doing.

# Gradients.
LARGEST_FLOAT16_GRADIENT = 1024.0  # Where no real loss scale decides: 64 times below overflow.
FAINT_FLOAT16_GRADIENT = 2.0**-12  # A layer whose largest gradient is then smaller than this...
LIFTED_FLOAT16_GRADIENT = 2.0**-4  # ...has it scaled up to this.
SATURATED = 0.875  # Past this, 16 bits hold too little of a sigmoid's or tanh's distance from 1.
SATURATED_IN_FLOAT32 = 1 - 2.0**-8
LONG_SUM_TERMS = 4096
SHORT_SUM_TERMS = 64  # The output gradients that are kept, to see whether a short sum agrees.
FLIP_ABOVE_MEDIAN = 16.0  # A jitter that moves a gradient this much more has flipped a decision.
FLIPS_IN_SCALE = 16.0  # Divided by √size: the share of flip noise that the scale test allows.
UNTYING_NOISE = 2.0**-6  # Added to inputs to break their ties, as a share of their size.

# Which side is wrong.
NEAR_SHARE = 0.25  # A side matches a judge if it is off by less than this share of the other's.
NOISE_JITTER = 2.0**-20  # A change of the operands that moves their last few digits.
NOISE_SHARE = 0.3  # A difference that this moves by more than such a share of itself is rounding.
SLOPE_STEP = 2.0**-7  # The step of a finite difference, as a share of the operand's spread.
BESIDE_STEP = 2.0**-14  # How far to either side of an element its gradient is seen not to jump.
SLOPE_ELEMENTS = 3  # How many of a gradient's worst elements get a finite difference.

# Updates.
UNDERFLOWING_SHARE = 0.01  # An optimizer slot with this share of its values lost explains a fault.

# Quantized layers.
ROUNDING_IN_STEPS = 12**-0.5  # The rms error of rounding to the nearest step.
PROBABILITY_STEP = 2.0**-8  # That of quantized probabilities, used for those that stay floats.
HARM_ABOVE_USUAL = 4.0  # A harm is unusual at this many times the median layer's.
CROWDED_OUT_CHANNELS = 1 / 3  # The share that, wiped out beside others, is a fault by itself.
LOST_OUTPUT_CHANNELS = 1 / 64  # A few of a wide embedding's channels are always small.
MIN_ACTIVE_SHARE = 0.25  # A channel with fewer values that are not zero is never called lost.
MIN_ACTIVE_VALUES = 4
LEFT_AFTER_CLIPPING = 0.25  # Clipping is the cause if it leaves less of the largest difference.

# How far a converted model's tensor may be from a Keras layer's, and be taken for it untried.
SAME_TENSOR = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2, "int8": 0.1, "int4": 0.3}


def jitters_for(sizes: Iterable[int]) -> int:
    """Return how many jittered runs it takes to measure the noise of tensors of these sizes."""
    return TINY_LAYER_JITTERS if min(sizes, default=0) < TINY_LAYER_ELEMENTS else LAYER_JITTERS


def coarsest(dtypes: Iterable[str | None]) -> NumberFormat:
    """Return the coarsest of these formats, with the highest floor, or float32 if none is one."""
    formats = [FORMATS[dtype] for dtype in set(dtypes) if dtype in FORMATS] or [FORMATS["float32"]]
    worst = max(formats, key=lambda f: (f.step, f.floor))
    floor, largest = max(f.floor for f in formats), min(f.largest for f in formats)
    return NumberFormat(worst.name, worst.step, floor, largest)
