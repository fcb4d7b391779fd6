"""Turns the evidence about a layer that failed its tests into a verdict and a cause.

Each sentence says only what the evidence shows, and then what to try.
"""

import re
from dataclasses import dataclass
from typing import Literal

from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.diff.measure import Measurement
from kerasdebug.diff.records import Verdict
from kerasdebug.text import count

RowType = Literal["layer", "operation", "model", "converted"]

RAISES = "raises on the target"
VOID = "from the same inputs, it gives nothing but NaN or Inf on both sides."
RANDOM = "it draws random numbers that can't be handed to the other side."

# Characters. A table in a layer's config would bury the sentence.
_LONGEST_VALUE = 160

# The three backends' names for operations that overflow, in lower case.
_OPERATIONS = {
    "square|integer_pow|pow": "a square or power",
    "sum|reduce_sum|mean|cumsum": "a sum",
    "exp|expm1": "an exponential",
    "(batch)?matmul(v\\d)?|dot_general|einsum|linear|addmm|bmm": "a matrix product",
    "conv.*": "a convolution",
    "mul|multiply|prod|reduce_prod": "a product",
    "(real)?div(ide)?|true_divide|rsqrt|reciprocal": "a division",
    "log|log1p": "a logarithm",
}
TO_FLOAT32 = {
    "layer": "give this layer dtype='float32'",
    "operation": "cast its inputs to float32",
    "model": "give the model itself dtype='float32'",
    "converted": "rescale its weights, or convert it in float32",
}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    symptom: str = ""
    cause: str = ""


@dataclass(frozen=True)
class Evidence:
    """What the second look found out about a layer that differs.

    Attributes:
        row_type: What the advice can be applied to.
        number_format: The coarser side's.
        measured: Its worst tensor, against the reference that rounding gives.
        clears_in_float32: Whether the sides agree once no layer runs in 16 bits.
        rounding_shift: How far rounding its inputs and weights alone moves its output.
        has_whole_inputs: Whether an input is whole numbers that the rounding changes.
        largest_input: The largest finite input that is rounded on its way in.
        largest_weight: Likewise for its weights.
        largest_constant: Likewise for the tensors that it holds besides.
        largest_output: The reference's largest finite output.
        largest_sum_of_squares: Of its inputs, along their last axis.
        nonfinite_op: The first operation to give NaN or Inf, when the reference has none.
        nonfinite_counts: How many of its outputs are not finite: the reference's, the target's.
        shapes: The two sides' shapes, if they differ.
        is_added_loss: Whether the tensor is a loss that the layer adds.
        known_difference: How the two sides' layers are known to differ.
    """

    row_type: RowType
    number_format: NumberFormat
    measured: Measurement
    clears_in_float32: bool = False
    rounding_shift: float = 0.0
    has_whole_inputs: bool = False
    largest_input: float = 0.0
    largest_weight: float = 0.0
    largest_constant: float = 0.0
    largest_output: float = 0.0
    largest_sum_of_squares: float = 0.0
    nonfinite_op: str | None = None
    nonfinite_counts: tuple[int, int] = (0, 0)
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    is_added_loss: bool = False
    known_difference: str | None = None


def unchecked(cause: str) -> Judgement:
    return Judgement("unchecked", "is unchecked", cause)


def raised(error: str) -> Judgement:
    return Judgement("unchecked", RAISES, f"it raised on the target ({error}).")


def other_draws(setting: str, reference: object, target: object) -> Judgement:
    return Judgement("wrong", "draws other random numbers", f"{sides(setting, reference, target)}.")


def sides(what: str, reference: object, target: object) -> str:
    if max(len(str(reference)), len(str(target))) > _LONGEST_VALUE:
        return f"its {what} differs between the reference and the target"
    return f"its {what} is {reference} on the reference and {target} on the target"


def is_healthy(measured: Measurement) -> bool:
    """Within the limits, and not so far off that the limits must be too loose."""
    is_tiny = measured.size < limits.MIN_ELEMENTS_FOR_SHARES and measured.limit < 1
    return measured.within_limits and (measured.error <= limits.MAX_OWN_ERROR or is_tiny)


def judge(evidence: Evidence) -> Judgement:
    """Name the fault."""
    measured = evidence.measured
    if evidence.shapes:
        reference, target = evidence.shapes
        cause = f"it gives shape {target} on the target and {reference} on the reference."
        return Judgement("wrong", "gives another shape", cause)
    if evidence.number_format.is_half and evidence.clears_in_float32:
        symptom, cause = _lost_in_16_bits(evidence)
        cause = f"in the loss that it adds, {cause}" if evidence.is_added_loss else cause
        return Judgement("nonfinite" if measured.nonfinite else "precision", symptom, cause)
    if measured.nonfinite:
        reference_count, target_count = evidence.nonfinite_counts
        cause = (
            f"NaN or Inf differ in {count(measured.nonfinite, 'place')} (the reference has "
            f"{reference_count:,} and the target {target_count:,}); {_next_step(evidence)}."
        )
        return Judgement("nonfinite", "handles NaN or Inf differently", cause)
    if measured.within_limits and not evidence.known_difference:
        name = evidence.number_format.name
        cause = (
            f"{_difference(measured)}, and the smallest change to its inputs moves it about as "
            f"far; its formula is unstable in {name}, so centre or rescale its inputs."
        )
        return Judgement("precision", f"is unstable in {name}", cause)
    also = ", and still does in float32" if evidence.number_format.is_half else ""
    same = "" if evidence.known_difference else " from the same inputs"  # It may be rewired.
    cause = f"{_difference(measured)}{same}{also}; {_next_step(evidence)}."
    return Judgement("wrong", "computes something else", cause)


def _lost_in_16_bits(evidence: Evidence) -> tuple[str, str]:
    fmt, measured = evidence.number_format, evidence.measured
    overflows, to_float32 = f"overflows in {fmt.name}", TO_FLOAT32[evidence.row_type]
    the_limit = f"{fmt.name}'s {as_number(fmt.largest)}"
    wider = "use mixed_bfloat16" if fmt.name == "float16" else "use float32"
    for what, largest in (("inputs", evidence.largest_input), ("outputs", evidence.largest_output)):
        if largest > fmt.largest:
            advice = f"scale them down, or {wider}"
            return overflows, f"its {what} reach {as_number(largest)}, past {the_limit}; {advice}."
    held = {"weights": evidence.largest_weight, "constants": evidence.largest_constant}
    for what, largest in held.items():
        if largest > fmt.largest:
            cause = f"its {what} reach {as_number(largest)}, past {the_limit}"
            return overflows, f"{cause}; {to_float32}."
    if evidence.rounding_shift > limits.MAX_ROUNDING_SHIFT:
        return thrown_off(fmt, evidence.rounding_shift, evidence.has_whole_inputs)
    if operation := _operation(evidence.nonfinite_op):
        if operation[2:] in ("sum", "square or power") and (
            evidence.largest_sum_of_squares > fmt.largest
        ):
            largest = evidence.largest_sum_of_squares
            cause = f"its squares add up to {as_number(largest)}, past {the_limit}"
            return overflows, f"{cause}; {to_float32}."
        return overflows, f"{operation} inside it is not finite in {fmt.name}; {to_float32}."
    if measured.nonfinite:
        return f"gives NaN or Inf in {fmt.name}", (
            f"NaN or Inf differ in {count(measured.nonfinite, 'place')} in {fmt.name}, and nowhere "
            f"in float32; {to_float32}."
        )
    if 0 < measured.reference_rms * limits.MAX_OWN_ERROR < fmt.floor:
        return f"underflows in {fmt.name}", (
            f"its outputs, of size {as_number(measured.reference_rms)}, are too small for "
            f"{fmt.name}; scale them up, or {wider}."
        )
    return f"loses precision in {fmt.name}", (
        f"{_difference(measured)} in {fmt.name}, and agrees in float32; {to_float32}."
    )


def thrown_off(fmt: NumberFormat, shift: float, has_whole_inputs: bool = False) -> tuple[str, str]:
    """The symptom and the cause."""
    advice = "keep it and the layers that feed it in float32"
    if has_whole_inputs:
        advice = f"pass whole numbers with an integer dtype, or {advice}"
    return f"is thrown off by rounding to {fmt.name}", (
        f"rounding its inputs and weights to {fmt.name} alone moves its output by "
        f"{as_share(shift)}; {advice}."
    )


def _next_step(evidence: Evidence) -> str:
    if evidence.known_difference:
        return evidence.known_difference
    if evidence.nonfinite_counts[0] and evidence.measured.nonfinite:
        return "find out why the reference has them first"
    return "run it alone on both sides to see which is right"


def _operation(name: str | None) -> str | None:
    word = (name or "").lower().strip("_")
    return next((text for names, text in _OPERATIONS.items() if re.fullmatch(names, word)), None)


def _difference(measured: Measurement) -> str:
    if measured.rms_ratio > 1 or measured.scale_ratio > 1 or measured.within_limits:
        return f"its output differs by {as_share(measured.error)}"
    where = "a channel" if measured.channel_ratio > 1 else "an element"
    return f"{where} of its output differs by up to {as_number(measured.max_abs_error)}"


def as_share(share: float) -> str:
    if share >= 10:
        return "over 1,000%"
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def as_number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.3g}"
