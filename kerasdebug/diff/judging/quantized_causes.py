"""The sentences for a quantized row's faults."""

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging.limits import LEFT_AFTER_CLIPPING
from kerasdebug.diff.judging.outcomes import Judgement
from kerasdebug.diff.judging.questions import TensorPair
from kerasdebug.diff.measure import Measurement, measure
from kerasdebug.diff.quantization import Quantization
from kerasdebug.text import as_number, as_share

_CALIBRATE = "calibrate on data like this batch"
_KEEP_FLOAT = "or leave it unquantized (see kerasdebug.cure)"


def too_coarse(scale: Quantization, measured: Measurement, error: float) -> Judgement:
    """Return the fault of a tensor of which rounding takes away the share `error`."""
    what = f"rounding moves its output by {as_share(error)}"
    what += "" if error == measured.error else " of its spread"
    is_last_step = bool(scale.step) and _steps(scale, measured) <= 1
    return Judgement(
        "precision", f"loses its signal in {scale.name}", _why(scale, what, is_last_step)
    )


def lost_channels(scale: Quantization, lost: Array) -> Judgement:
    """Return the fault of a tensor in which rounding wipes out the `lost` channels."""
    what = f"rounding wipes out {np.count_nonzero(lost):,} of its {len(lost):,} channels"
    return Judgement(
        "precision", f"loses channels in {scale.name}", _why(scale, what, bool(scale.step))
    )


def lost_inside(scale: Quantization, measured: Measurement) -> Judgement:
    """Return the fault of a fused group that rounds away a whole tensor inside it."""
    assert scale.wiped_out is not None
    span, step = map(as_number, scale.wiped_out)
    cause = (
        f"its output is {as_share(measured.error)} off, since inner values that span {span} are "
        f"rounded to steps of {step}; something far larger shares their scale, such as a mask's "
        f"constant, so make that smaller, {_KEEP_FLOAT}."
    )
    return Judgement("precision", f"loses its inner values in {scale.name}", cause)


def amplified(scale: Quantization, measured: Measurement, harm: float) -> Judgement:
    """Return the fault of ordinary rounding that later layers amplify."""
    cause = (
        f"rounding moves its output by only {as_share(measured.error)}, but that alone moves the "
        f"model's by {as_share(harm)}; later layers need finer values, as a logarithm or a "
        "division does near zero, so leave it and them unquantized (see kerasdebug.cure)."
    )
    return Judgement("precision", f"is too coarse in {scale.name} for what follows", cause)


def _why(scale: Quantization, what: str, is_last_step: bool) -> str:
    if not is_last_step:
        return f"{what}; centre its inputs and even out their ranges, {_KEEP_FLOAT}."
    low, high = map(as_number, scale.ends)
    return (
        f"{what}, since steps of {as_number(scale.step)} must cover {low} to {high}; "
        f"bring the values that share this scale to one range, {_KEEP_FLOAT}."
    )


def beyond_rounding(
    scale: Quantization, measured: Measurement, pair: TensorPair, known: str | None
) -> Judgement:
    """Return the fault of a tensor that is further off than a well-chosen scale would put it.

    `known` is another possible cause, such as weights that differ.
    """
    if scale.wiped_out:
        return lost_inside(scale, measured)
    if _is_clipped(scale, measured, pair):
        reference = pair.reference
        (low, high), least, most = scale.ends, np.nanmin(reference), np.nanmax(reference)
        cause = (
            f"its outputs span {as_number(least)} to {as_number(most)}, but are cut off at "
            f"{as_number(low)} and {as_number(high)}; {_CALIBRATE}."
        )
        return Judgement("precision", f"is clipped in {scale.name}", cause)
    what = f"its output is {as_share(measured.error)} off"
    what += (
        f" ({_steps(scale, measured):,.1f} steps)" if scale.step and measured.reference_rms else ""
    )
    if measured.fails_in_places:
        where = "a channel" if measured.channel_ratio > 1 else "an element"
        what = f"{where} of its output is up to {as_number(measured.max_abs_error)} off"
    what += f", {measured.ratio:,.1f} times the limit for {scale.name}"
    if scale.saturates:
        cause = f"{what}, as its inputs or inner values are cut off; {_CALIBRATE}, {_KEEP_FLOAT}."
        return Judgement("precision", f"is clipped in {scale.name}", cause)
    outliers = "look for an outlier in its weights or inputs, which stretches their scale"
    if known:
        return Judgement("wrong", "computes something else", f"{what}; {known}, then {outliers}.")
    cause = f"{what}; {outliers}, {_KEEP_FLOAT}. If there is none, its kernel may be at fault."
    return Judgement("precision", f"loses precision in {scale.name}", cause)


def _steps(scale: Quantization, measured: Measurement) -> float:
    return measured.error * measured.reference_rms / scale.step


def _is_clipped(scale: Quantization, measured: Measurement, pair: TensorPair) -> bool:
    """Whether the ends of its range account for most of the difference."""
    left = measure(np.clip(pair.reference, *scale.ends), pair.target, scale.number_format())
    is_most = left.max_abs_error < LEFT_AFTER_CLIPPING * measured.max_abs_error
    return bool(scale.step) and (left.within_limits or is_most)
