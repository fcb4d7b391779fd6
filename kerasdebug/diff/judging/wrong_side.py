"""Decides which side of a fault is wrong, by asking float64 or finite differences.

Float64 runs the reference's own code. So it can blame the other side only for what rounding or
overflow does, and never for using another formula. A gradient is held to the slope of its own
side's outputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.questions import RerunFailed, TensorPair
from kerasdebug.diff.measure import absolute_difference, count_nonfinite, relative_error, rms_of
from kerasdebug.diff.records import SideName

SIDES: tuple[SideName, ...] = get_args(SideName)
Element = tuple[int, ...]


@dataclass(frozen=True)
class SideVerdict:
    """The side that is wrong, if one is, and the sentence that says what was found."""

    wrong_side: SideName | None = None
    sentence: str = ""


class Dispute(ABC):
    """One tensor or gradient on which the two sides differ. Its methods may raise `RerunFailed`.

    Attributes:
        pair: Both sides' values.
        is_gradient: Whether they are gradients.
        is_from_rounding: Whether the fault was put down to a number format.
        is_narrow: Whether a side has a coarser format than float32 for it.
        is_converted: Whether the target was converted from the reference, and so must match it.
        is_stock: Whether all of its code is Keras's own, and quantizes nothing.
        runs_own_code: The side that runs the very code that `in_wider_format` runs, if one does.
    """

    pair: TensorPair
    is_gradient: bool = False
    is_from_rounding: bool = False
    is_narrow: bool = False
    is_converted: bool = False
    is_stock: bool = False
    runs_own_code: SideName | None = None

    @abstractmethod
    def in_wider_format(self, may_start_process: bool) -> tuple[str, Array] | None:
        """Return the name of a format that is wider than a side's, and the values in it."""

    @abstractmethod
    def on_jittered_operands(self) -> TensorPair:
        """Return both sides' values after each operand is moved in its last digits."""

    @abstractmethod
    def moved_along(
        self, side: SideName, element: Element
    ) -> tuple[Callable[[float], float], float]:
        """Return a side's slope over a step of one operand's element, and that operand's spread."""

    @abstractmethod
    def gradient_beside(self, side: SideName, element: Element, share: float) -> float:
        """Return a side's gradient at an element, moved by a share of its operand's spread."""

    @abstractmethod
    def on_third_backend(self) -> tuple[str, Array] | None:
        """Return the name of a backend that neither side uses, and its values."""


def find_wrong_side(dispute: Dispute) -> SideVerdict:
    """Return what can be told about a fault whose operands are all finite."""
    reference, target = dispute.pair.reference, dispute.pair.target
    if reference.shape != target.shape or reference.dtype.kind != "f" or not reference.size:
        return SideVerdict()
    by_slopes = dispute.is_gradient and not dispute.is_from_rounding
    try:
        verdict = _by_slopes(dispute) if by_slopes else _by_wider_format(dispute)
    except RerunFailed:
        verdict = SideVerdict()
    if verdict.wrong_side or dispute.is_from_rounding:
        return verdict
    return SideVerdict(None, " ".join(filter(None, (verdict.sentence, _vote(dispute)))))


def _by_wider_format(dispute: Dispute) -> SideVerdict:
    pair = dispute.pair
    is_nonfinite = math.isinf(relative_error(pair.reference, pair.target))
    is_loss = dispute.is_from_rounding or dispute.is_converted or is_nonfinite or _is_noise(dispute)
    name, exact = dispute.in_wider_format(may_start_process=is_loss) or ("", None)
    if exact is not None and not count_nonfinite(exact):
        far = _far_side(pair, exact)
        if far and dispute.is_from_rounding and dispute.is_narrow:
            return SideVerdict(far)  # Its cause already says what that side's format does to it.
        if far and (is_loss or far == dispute.runs_own_code):
            found = f"In {name} it gives the {_other(far)}'s values"
            return SideVerdict(far, f"{found}, so the {far} is wrong.")
        if not far and dispute.is_from_rounding:
            return SideVerdict(None, f"Neither side gives the values that {name} gives.")
    if is_loss:
        return SideVerdict()
    return SideVerdict(
        None, "Rounding is not the cause, so float64 can't tell which side is wrong."
    )


def _is_noise(dispute: Dispute) -> bool:
    """A rounding error is as large but quite another once the inputs move. A formula's stays."""
    before, after = (x.target - x.reference for x in (dispute.pair, dispute.on_jittered_operands()))
    least = limits.NOISE_SHARE * rms_of(before)
    return rms_of(after) > least and rms_of(after - before) > least


def _far_side(pair: TensorPair, judge: Array) -> SideName | None:
    """Return the side that is far from a third set of values, if the other one is near it."""
    reference, target = (relative_error(judge, x) for x in (pair.reference, pair.target))
    if math.isfinite(reference) and reference < limits.NEAR_SHARE * min(target, 1.0):
        return "target"
    if math.isfinite(target) and target < limits.NEAR_SHARE * min(reference, 1.0):
        return "reference"
    return None


def _vote(dispute: Dispute) -> str:
    try:
        name, values = dispute.on_third_backend() or ("", None)
    except RerunFailed:
        return ""
    if values is None:
        return ""
    far = _far_side(dispute.pair, values)
    return f"The {name} backend agrees with {f'the {_other(far)}' if far else 'neither side'}."


def _by_slopes(dispute: Dispute) -> SideVerdict:
    """Ask about the elements that differ most. All those that can tell must say the same."""
    gaps = absolute_difference(dispute.pair.reference, dispute.pair.target)
    worst = np.argsort(-gaps, axis=None, kind="stable")[: limits.SLOPE_ELEMENTS]
    elements = (np.unravel_index(at, gaps.shape) for at in worst if gaps.flat[at])
    found = {_at_element(dispute, tuple(map(int, each))) for each in elements} - {None}
    told = found.pop() if len(found) == 1 else None
    return told or SideVerdict(None, "Finite differences can't tell which side is wrong.")


def _at_element(dispute: Dispute, element: Element) -> SideVerdict | None:
    gradients = {side: float(getattr(dispute.pair, side)[element]) for side in SIDES}
    slopes = {side: _slopes(*dispute.moved_along(side, element)) for side in SIDES}
    ends = [slope for both in slopes.values() for slope in both]
    # Outputs that are flat may be given a gradient on purpose, as a straight-through rounding is.
    if not (all(map(math.isfinite, ends)) and (any(ends) or dispute.is_stock)):
        return None
    gap = abs(gradients["target"] - gradients["reference"])
    near = limits.NEAR_SHARE * (gap if math.isfinite(gap) else max(map(abs, ends)))
    fitting = [x for x in SIDES if min(slopes[x]) - near <= gradients[x] <= max(slopes[x]) + near]
    if any(abs(left - right) > near for left, right in slopes.values()):
        # Where several kinks meet, even a gradient outside of the two slopes may be defensible.
        kink = "Finite differences show a kink there, at which both sides are defensible."
        return SideVerdict(None, kink) if len(fitting) == 2 else None
    if len(fitting) == 2:
        return SideVerdict(None, "Each gradient fits its own outputs, so the formulas differ.")
    if not fitting:
        return None
    # Code that stops or replaces a gradient can have a kink in that alone, and none in its outputs.
    left, right = (
        dispute.gradient_beside(fitting[0], element, x * limits.BESIDE_STEP) for x in (-1, 1)
    )
    if not abs(left - right) <= near:
        return None
    wrong = _other(fitting[0])
    found = f"Finite differences give the {fitting[0]}'s gradient"
    return SideVerdict(wrong, f"{found}, so the {wrong} is wrong.")


def _slopes(slope_over: Callable[[float], float], spread: float) -> tuple[float, float]:
    """Return the slopes to the left and to the right. Two steps each cancel the curvature."""

    def at_zero(step: float) -> float:
        return 2 * slope_over(step / 2) - slope_over(step)

    return at_zero(-limits.SLOPE_STEP * spread), at_zero(limits.SLOPE_STEP * spread)


def _other(side: SideName) -> SideName:
    return "target" if side == "reference" else "reference"
