"""Names the fault of a row that has no excuse: its verdict, and the sentence for the user.

Each sentence says only what was measured, and then what to try.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kerasdebug.diff.judging import quantized_causes
from kerasdebug.diff.judging.evidence import RowEvidence
from kerasdebug.diff.judging.limits import CULPRIT_SHARE, FORMATS, NumberFormat
from kerasdebug.diff.judging.outcomes import Judgement
from kerasdebug.diff.judging.questions import Key, Row, Shortcut, TensorPair
from kerasdebug.diff.measure import (
    Measurement,
    count_nonfinite,
    largest_finite,
    measure,
    relative_error,
)
from kerasdebug.diff.records import Verdict
from kerasdebug.text import as_number, as_share, count

RAISES = "raises on the target"

_LONGEST_VALUE = 160  # Characters. A table in a layer's config would bury the sentence.
_NAMED_LAYERS = 3

# The three backends' names for operations that overflow, in lower case.
_OPERATIONS = {
    "square|integer_pow|pow": "a square or power",
    "sum|reduce_sum|mean|cumsum": "a sum",
    "exp|expm1": "an exponential",
    "(batch)?matmul(v\\d)?|dot_general|einsum|linear|addmm|bmm": "a matrix product",
    "conv(?!ert).*": "a convolution",
    "mul|multiply|prod|reduce_prod": "a product",
    "(real)?div(ide)?|true_divide|rsqrt|reciprocal": "a division",
    "log|log1p": "a logarithm",
}
UNTRIED_IN_FLOAT32 = "and it could not be tried in float32"
_TO_FLOAT32 = {
    "layer": "give this layer dtype='float32'",
    "operation": "cast its inputs to float32",
    "graph operation": "cast its inputs to float32",
    "model": "give the model itself dtype='float32'",
    "converted": "rescale its weights, or convert it in float32",
    "loss": "give the last layer dtype='float32', and compute the loss in float32",
    "metric": "give the last layer dtype='float32'",
    "added loss": "cast its inputs to float32, or give its layer dtype='float32'",
    "regularizer": "keep the weights in float32, as a mixed policy does",
    "update": "keep the weights in float32, as a mixed policy does",
    "state": "give its layer dtype='float32'",
}
# For each way of comparing a model with itself: the symptom, when it shows, and the advice.
_UNLIKE_ITSELF = {
    "single": (
        "mixes examples",
        "when each example runs alone",
        "look for a mean, a softmax or a reshape that takes in the batch axis",
    ),
    "reloaded": (
        "is changed by saving",
        "after loading",
        "return every setting from get_config and take it in __init__, and keep arrays in weights",
    ),
    "again": (
        "is not repeatable",
        "in a second run from the same seeds and state",
        "draw with keras.random from a keras.random.SeedGenerator(seed) that __init__ makes, and "
        "keep any other state in weights",
    ),
}


def explain(evidence: RowEvidence) -> Judgement:
    """Return the fault of a row that failed its second look."""
    row, look = evidence.row, evidence.second
    measured = evidence.first[look.key] if look.is_thrown_off else look.measured
    pair, known = row.pair(look.key), row.known_difference()
    fmt = evidence.number_format(look.key, pair)
    is_reshaped = pair.reference.shape != pair.target.shape
    if row.self_check and (is_reshaped or not fmt.is_narrow or not evidence.agrees_in_float32):
        return unlike_itself(row, look.key, measured)
    if is_reshaped:
        shapes = f"{pair.target.shape} on the target and {pair.reference.shape} on the reference"
        shapes += f"; {known}" if known and row.kind == "converted" else ""
        return Judgement("wrong", "gives a different shape", f"it gives shape {shapes}.")
    if pair.role == "out_mask" and pair.reference.all() != pair.target.all():
        return _drops_the_mask(pair, known)
    for shortcut in row.shortcuts():
        if found := taken_by_one_side(row, shortcut, evidence.agrees_in_float32):
            return found
    quantization, what = row.quantized.get(look.key), _described(row, look.key, pair)
    if quantization and not measured.nonfinite and evidence.agrees_in_float32 is not False:
        return quantized_causes.beyond_rounding(quantization, measured, pair, known)
    if fmt.is_narrow and (lost := _lost_to_format(evidence, measured, pair, known)):
        symptom, cause = lost
        cause = f"in the loss that it adds, {cause}" if pair.role == "loss" else cause
        return Judgement("nonfinite" if measured.nonfinite else "precision", symptom, cause)

    next_step = known
    if row.kind == "update":
        next_step = "look at the optimizer, its schedule and the weight's constraint on both sides"
    if row.is_fed_nan():
        next_step = "the predictions or labels hold NaN or Inf, so find out why they do first"
    if measured.nonfinite:
        if not known and count_nonfinite(pair.reference):
            next_step = "find out why the reference has them first"
        places = count(measured.nonfinite, "place")
        cause = f"NaN or Inf differ in {places} ({nonfinite_counts(pair)})"
        return Judgement("nonfinite", "handles NaN or Inf differently", sentence(cause, next_step))
    if measured.within_limits and not known:
        cause = (
            f"{_difference(measured, what)}, and the smallest change to its inputs moves it about "
            f"as far; its formula is unstable in {fmt.name}, so centre or rescale its inputs."
        )
        return Judgement("precision", f"is unstable in {fmt.name}", cause)
    also = fmt.is_narrow and evidence.agrees_in_float32 is False
    cause = _difference(measured, what)
    cause += "" if known else " from the same inputs"  # It may be wired differently.
    cause += ", and still does in float32" if also else ""
    return Judgement("wrong", "computes something else", sentence(cause, next_step))


def sentence(finding: str, advice: str | None) -> str:
    """Return a cause: what was measured, and then what to try, if anything is known."""
    return f"{finding}; {advice}." if advice else f"{finding}."


def _drops_the_mask(pair: TensorPair, known: str | None) -> Judgement:
    masking, other = ("target", "reference") if pair.reference.all() else ("reference", "target")
    cause = (
        f"it hands on a mask on the {masking}, and on the {other} nothing behind it is masked; "
        f"{known or 'compare its supports_masking and its compute_mask on both sides'}."
    )
    return Judgement("wrong", "hands on its mask on one side only", cause)


def unlike_itself(row: Row, key: Key, measured: Measurement) -> Judgement:
    """Return the fault of a row whose two sides differ only in what `row.self_check` names."""
    assert row.self_check is not None
    symptom, when, advice = _UNLIKE_ITSELF[row.self_check]
    pair, known = row.pair(key), row.known_difference()
    what = _described(row, key, pair)
    if pair.reference.shape != pair.target.shape:
        difference = f"{what} has shape {pair.target.shape} in place of {pair.reference.shape}"
    elif measured.nonfinite:
        difference = f"NaN or Inf differ in {count(measured.nonfinite, 'place')}"
    else:
        difference = _difference(measured, what)
    if row.kind == "update" and row.self_check == "reloaded":
        advice = (
            "return the optimizer's settings from get_config or set them again after loading, "
            "and compile again after changing which layers train"
        )
    # What is known to mix examples comes with its own remedy.
    rest = [known] if known and row.self_check == "single" else [known, advice]
    cause = "; ".join(filter(None, (f"{difference} {when}", *rest)))
    return Judgement("wrong", symptom, f"{cause}.")


def _lost_to_format(
    evidence: RowEvidence, measured: Measurement, pair: TensorPair, known: str | None
) -> tuple[str, str] | None:
    """Return the symptom and the cause, unless the narrow format is not to blame."""
    if evidence.agrees_in_float32 is False:
        return None
    row, look, fmt = evidence.row, evidence.second, evidence.row.number_format
    values, advice = row.half_values(look.key), to_float32(row)
    overflows, the_limit = f"overflows in {fmt.name}", f"{fmt.name}'s {as_number(fmt.largest)}"
    wider = fmt.switch or ("use mixed_bfloat16" if fmt.name == "float16" else "use float32")
    for what in ("inputs", "outputs", "weights", "constants"):
        if (largest := largest_finite(getattr(values, what))) > fmt.largest:
            remedy = f"scale them down, or {wider}" if what in ("inputs", "outputs") else advice
            return overflows, f"its {what} reach {as_number(largest)}, past {the_limit}; {remedy}."
    if look.is_thrown_off and row.is_in_model:
        has_whole = any(x.size > 1 and np.array_equal(x, np.rint(x)) for x in values.inputs)
        return thrown_off(fmt, look.shift, has_whole)
    if operation := _in_words(row.first_nonfinite_op(look.key)):
        with np.errstate(over="ignore", invalid="ignore"):
            sums = [np.square(x, dtype=np.float64).sum(axis=-1) for x in values.inputs if x.ndim]
        if operation in ("a sum", "a square or power") and largest_finite(sums) > fmt.largest:
            cause = f"its squares add up to {as_number(largest_finite(sums))}, past {the_limit}"
            return overflows, f"{cause}; {advice}."
        return overflows, f"{operation} inside it is not finite in {fmt.name}; {advice}."
    was_tried = evidence.agrees_in_float32 is not None
    if known and not was_tried:
        return None
    if measured.nonfinite:
        places = count(measured.nonfinite, "place")
        also = "and nowhere in float32" if was_tried else UNTRIED_IN_FLOAT32
        cause = f"NaN or Inf differ in {places} in {fmt.name}, {also}; {advice}."
        return f"gives NaN or Inf in {fmt.name}", cause
    if row.is_in_model and 0 < measured.reference_rms * evidence.limits.own_error < fmt.floor:
        return f"underflows in {fmt.name}", (
            f"its outputs, of size {as_number(measured.reference_rms)}, are too small for "
            f"{fmt.name}; scale them up, or {wider}."
        )
    also = "and agrees in float32" if was_tried else UNTRIED_IN_FLOAT32
    difference = _difference(measured, _described(row, look.key, pair))
    cause = f"{difference} in {fmt.name}, {also}; {advice}."
    return f"loses precision in {fmt.name}", cause


def taken_by_one_side(
    row: Row, shortcut: Shortcut, agrees_in_float32: bool | None
) -> Judgement | None:
    """Return the fault of a row that differs mostly because one side takes a shortcut."""
    pairs = [(row.pair(key), shortcut.without.pair(key)) for key in row.tensors()]

    def is_moved(side: str) -> bool:
        values = ((getattr(taken, side), getattr(without, side)) for taken, without in pairs)
        return not all(measure(*both, FORMATS["float32"]).within_limits for both in values)

    gap, left = (
        max(relative_error(x.reference, x.target) for x in each)
        for each in zip(*pairs, strict=True)
    )
    moved = is_moved("reference"), is_moved("target")
    if moved[0] == moved[1] or not left <= (1 - CULPRIT_SHARE) * gap:
        return None
    taker, other = shortcut.sides if moved[0] else reversed(shortcut.sides)
    verdict: Verdict = "precision" if row.number_format.is_narrow and agrees_in_float32 else "wrong"
    if shortcut.name == "mask":
        cause = (
            f"in training, {taker} leaves masked steps out of this metric and {other} counts them; "
            "pass the mask as sample_weight, and list the metric under weighted_metrics."
        )
        return Judgement(verdict, "counts masked steps on one side", cause)
    if shortcut.name == "sparse":
        cause = (
            f"{taker} gives the optimizer a sparse gradient, with a row for each time that an id "
            f"occurs, and {other} adds those rows up first; to make it dense, give the layer "
            "embeddings_regularizer=keras.regularizers.L2(0.0)."
        )
        return Judgement(verdict, "treats repeated ids differently", cause)
    cause = (
        f"{taker} takes this {shortcut.name}'s logits and {other} clips its probabilities; leave "
        "the activation off and pass from_logits=True."
    )
    return Judgement(verdict, "is clipped on one side", cause)


def thrown_off(fmt: NumberFormat, shift: float, has_whole_inputs: bool = False) -> tuple[str, str]:
    """Return the symptom and the cause for a row that rounding its operands moves too far."""
    advice = "keep it and the layers that feed it in float32"
    if has_whole_inputs:
        advice = f"pass whole numbers with an integer dtype, or {advice}"
    return f"is thrown off by rounding to {fmt.name}", (
        f"rounding its inputs and weights to {fmt.name} alone moves its output by "
        f"{as_share(shift)}; {advice}."
    )


def to_float32(row: Row) -> str:
    """Return the advice that takes a row out of its narrow format."""
    if switch := row.number_format.switch:
        return switch
    if (overridden := row.overridden_dtype()) is None:
        return _TO_FLOAT32[row.kind]
    name, is_float32_already = overridden
    if is_float32_already:
        return f"the chosen precision overrides its dtype='float32', so pass keep_float32={name!r}"
    return f"{_TO_FLOAT32[row.kind]}, and check that with keep_float32={name!r}"


def raised(error: str, what: str = "it") -> Judgement:
    """Return the judgement of a row that raised on the target."""
    return Judgement("unchecked", RAISES, f"{what} raised on the target ({error}).")


def together_with(layers: Sequence[str], judgement: Judgement) -> Judgement:
    """Return the judgement of a fused group, with its other layers named in the cause."""
    names = list(layers)
    if len(names) > _NAMED_LAYERS:
        names[_NAMED_LAYERS - 1 :] = [f"{len(names) - _NAMED_LAYERS + 1:,} more"]
    listed = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
    return replace(judgement, cause=f"together with {listed}, {judgement.cause}")


def sides(what: str, reference: object, target: object) -> str:
    """Return a clause that gives both sides' values of a setting."""
    if max(len(str(reference)), len(str(target))) > _LONGEST_VALUE:
        return f"its {what} differs between the reference and the target"
    return f"its {what} is {reference} on the reference and {target} on the target"


def nonfinite_counts(pair: TensorPair) -> str:
    """Return a clause that says how many NaN or Inf each side has."""
    reference, target = count_nonfinite(pair.reference), count_nonfinite(pair.target)
    return f"the reference has {reference:,} and the target {target:,}"


def _in_words(operation: str | None) -> str | None:
    word = (operation or "").lower().strip("_")
    return next((text for names, text in _OPERATIONS.items() if re.fullmatch(names, word)), None)


def _described(row: Row, key: Key, pair: TensorPair) -> str:
    return f"the change of {row.describe(key)}" if pair.variable else row.describe(key)


def _difference(measured: Measurement, what: str) -> str:
    if measured.rms_ratio > 1 or measured.scale_ratio > 1 or measured.within_limits:
        return f"{what} differs by {as_share(measured.error)}"
    where = "a channel" if measured.channel_ratio > 1 else "an element"
    return f"{where} of {what} differs by up to {as_number(measured.max_abs_error)}"
