"""Decides which statement of a faulty row is to blame.

Each statement is fed the reference's operands, and judged as a row is. But much that is far off
inside a layer does no harm, such as a mask of -1e9 that becomes -Inf before a softmax. So a
statement is blamed only if its error, put into the reference, spoils what is at fault in the row.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kerasdebug.arrays import Array
from kerasdebug.diff.judging.forward import judge_rows
from kerasdebug.diff.judging.gradient_evidence import GradientEvidence
from kerasdebug.diff.judging.limits import CULPRIT_SHARE, Limits, NumberFormat
from kerasdebug.diff.judging.outcomes import OK, Outcome
from kerasdebug.diff.judging.questions import Arrays, GradientRow, Row, TensorPair, Variation
from kerasdebug.diff.measure import measure, measure_gradient, relative_error
from kerasdebug.diff.rounding import rounded

_MAX_SUSPECTS = 24  # Each takes a run of the row.
_MAX_EXCESS = 4.0  # How many times the row's error one statement may seem to cause.


@dataclass(frozen=True)
class Symptom:
    """The tensor or the gradient that is at fault in a row, and the row's format."""

    pair: TensorPair
    number_format: NumberFormat

    def is_explained_by(self, spoilt: Array, is_over_limits: bool) -> bool:
        """Return whether an error that turns the reference's values into these is the target's.

        It is if it makes up most of the target's error, or would be a fault by itself. One that is
        far larger arises only under watch, which keeps a compiler from fusing statements.
        """
        error, whole = (relative_error(self.pair.reference, x) for x in (spoilt, self.pair.target))
        is_large = is_over_limits or error >= CULPRIT_SHARE * whole
        return is_large and 0 < error <= _MAX_EXCESS * whole


def blame_value(
    statements: Sequence[Row],
    symptom: Symptom,
    spoilt_by: Callable[[Row], Array],
    limits: Limits,
) -> Row | None:
    """Return the first statement whose own error is too large, if any.

    Args:
        statements: In the order in which they ran.
        symptom: The row's fault.
        spoilt_by: Returns the reference's tensor when one statement gives the target's values.
        limits: What they are held to.
    """
    outcomes = judge_rows(statements, limits, explain=False)
    for row in [x for x in statements if outcomes[x.name].is_fault][:_MAX_SUSPECTS]:
        spoilt = spoilt_by(row)
        harm = measure(symptom.pair.reference, spoilt, symptom.number_format, limits)
        if symptom.is_explained_by(spoilt, not (harm.within_limits or harm.fails_in_places)):
            return row

    # As among layers, a subtraction that cancels its operands' digits can be the whole cause.
    def is_far_off(row: Row) -> bool:
        first = outcomes[row.name].first
        return first is not None and not first.within_limits

    suspects = [*filter(is_far_off, statements)][:_MAX_SUSPECTS]
    return next((x for x in suspects if symptom.is_explained_by(spoilt_by(x), False)), None)


def blame_gradient(
    statements: Iterable[tuple[GradientRow, Arrays]],
    symptom: Symptom,
    spoilt_by: Callable[[Arrays], Array],
    limits: Limits,
) -> Row | None:
    """Return the first statement of the backward pass whose own gradient is too far off, if any.

    Args:
        statements: From the last to the first, each with its gradients on the target.
        symptom: The row's fault.
        spoilt_by: Returns the reference's gradient with these errors added to a statement's.
        limits: What they are held to.
    """
    suspects = 0
    for row, target in statements:
        evidence = GradientEvidence(row, Outcome(OK), limits)
        evidence.take_first_look(target)
        look, fmt = evidence.look, row.number_format
        # The limits allow for float16's floor, below which a gradient vanishes altogether.
        is_lost = any(evidence.is_lost(x, fmt.name) for x in look.reference.values())
        if not (look.failed or is_lost):
            continue
        if (suspects := suspects + 1) > _MAX_SUSPECTS:
            return None
        spoilt = spoilt_by({key: look.target[key] - x for key, x in look.reference.items()})
        harm = measure_gradient(symptom.pair.reference, spoilt, symptom.number_format, limits)
        if not symptom.is_explained_by(spoilt, not harm.within_limits):
            continue
        upstream = {k: rounded(x, [row.upstream_dtype(k)]) for k, x in evidence.upstream.items()}
        if is_lost or evidence.trial(Variation(is_rounded=True), fmt, upstream).failed:
            return row.forward
    return None
