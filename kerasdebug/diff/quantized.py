"""Measures a quantized layer in its steps, and names what went wrong with it."""

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.causes import Judgement, as_number, as_share
from kerasdebug.diff.measure import Measurement
from kerasdebug.diff.quantization import Quantization

_CALIBRATE = "calibrate on data like this batch"
_KEEP_FLOAT = "or leave it unquantized"


def channel_losses(reference: Array, target: Array, axis: int, share: float) -> Array:
    """Each channel's error, in multiples of `share` of its own size.

    One that is seldom active, as some are behind a ReLU, has no size to speak of.
    """
    if reference.ndim < 2 or reference.shape != target.shape or not reference.size:
        return np.zeros(0)
    ours, theirs = (
        np.moveaxis(side, axis, -1).reshape(-1, side.shape[axis]).astype(np.float64)
        for side in (reference, target)
    )
    active = np.count_nonzero(ours, axis=0)
    is_active = active >= max(limits.MIN_ACTIVE_VALUES, limits.MIN_ACTIVE_SHARE * len(ours))
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        errors, sizes = np.sum(np.square(theirs - ours), axis=0), np.sum(np.square(ours), axis=0)
        return np.where(is_active, np.nan_to_num(np.sqrt(errors / sizes) / share), 0)


def too_coarse(grid: Quantization, measured: Measurement, error: float) -> Judgement:
    """Rounding explains the difference, but leaves too little. `error` is the share lost."""
    what = f"rounding moves its output by {as_share(error)}"
    what += "" if error == measured.error else " of its spread"
    is_last_step = bool(grid.step) and _steps(grid, measured) <= 1
    return Judgement(
        "precision", f"loses its signal in {grid.name}", _why(grid, what, is_last_step)
    )


def lost_channels(grid: Quantization, lost: Array) -> Judgement:
    what = f"rounding wipes out {np.count_nonzero(lost):,} of its {len(lost):,} channels"
    return Judgement(
        "precision", f"loses channels in {grid.name}", _why(grid, what, bool(grid.step))
    )


def lost_inside(grid: Quantization, measured: Measurement) -> Judgement:
    assert grid.wiped_out is not None
    span, step = map(as_number, grid.wiped_out)
    cause = (
        f"its output is {as_share(measured.error)} off, since inner values that span {span} are "
        f"rounded to steps of {step}; something far larger shares their scale, such as a mask's "
        f"constant, so make that smaller, {_KEEP_FLOAT}."
    )
    return Judgement("precision", f"loses its inner values in {grid.name}", cause)


def amplified(grid: Quantization, measured: Measurement, harm: float) -> Judgement:
    cause = (
        f"rounding moves its output by only {as_share(measured.error)}, but that alone moves the "
        f"model's by {as_share(harm)}; later layers need finer values, as a logarithm or a "
        "division does near zero, so leave it and them unquantized."
    )
    return Judgement("precision", f"is too coarse in {grid.name} for what follows", cause)


def _why(grid: Quantization, what: str, is_last_step: bool) -> str:
    if not is_last_step:
        return f"{what}; centre its inputs and even out their ranges, {_KEEP_FLOAT}."
    low, high = map(as_number, grid.ends)
    return (
        f"{what}, since steps of {as_number(grid.step)} must cover {low} to {high}; "
        f"bring the values that share this scale to one range, {_KEEP_FLOAT}."
    )


def beyond_rounding(
    grid: Quantization, measured: Measurement, reference: Array, is_clipped: bool, doubt: str | None
) -> Judgement:
    """The difference is more than a well-used grid gives. `doubt` is another possible cause."""
    if grid.wiped_out:
        return lost_inside(grid, measured)
    if is_clipped:
        (low, high), least, most = grid.ends, np.nanmin(reference), np.nanmax(reference)
        cause = (
            f"its outputs span {as_number(least)} to {as_number(most)}, but are cut off at "
            f"{as_number(low)} and {as_number(high)}; {_CALIBRATE}."
        )
        return Judgement("precision", f"is clipped in {grid.name}", cause)
    what = f"its output is {as_share(measured.error)} off"
    what += (
        f" ({_steps(grid, measured):,.1f} steps)" if grid.step and measured.reference_rms else ""
    )
    if measured.fails_in_places:
        where = "a channel" if measured.channel_ratio > 1 else "an element"
        what = f"{where} of its output is up to {as_number(measured.max_abs_error)} off"
    what += f", {measured.ratio:,.1f} times the limit for {grid.name}"
    if grid.saturates:
        cause = f"{what}, as its inputs or inner values are cut off; {_CALIBRATE}, {_KEEP_FLOAT}."
        return Judgement("precision", f"is clipped in {grid.name}", cause)
    outliers = "look for an outlier in its weights or inputs, which stretches their scale"
    if doubt:
        return Judgement("wrong", "computes something else", f"{what}; {doubt}, then {outliers}.")
    cause = f"{what}; {outliers}, {_KEEP_FLOAT}. If there is none, its kernel may be at fault."
    return Judgement("precision", f"loses precision in {grid.name}", cause)


def _steps(grid: Quantization, measured: Measurement) -> float:
    return measured.error * measured.reference_rms / grid.step
