"""Hands the rows of a step to the judge, and holds what it answers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.passes import as_rerun
from kerasdebug.checker.step.passes import StepPasses
from kerasdebug.checker.step.rows import BothSides, RowSpec, SharedCall, StepRow
from kerasdebug.diff.judging.forward import judge_rows
from kerasdebug.diff.judging.gradients import GradientResult
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.judging.outcomes import Outcome
from kerasdebug.diff.judging.questions import RerunFailed
from kerasdebug.diff.records import LayerDiff, LayerValues, Part

PARTS: Mapping[str, Part] = {
    **dict.fromkeys(("loss", "regularizer", "added loss"), "loss"),
    "metric": "metric",
    "update": "update",
    "state": "state",
}


@dataclass(frozen=True)
class JudgedRow:
    """A row of a step, once it is judged. Unless it is at fault, it holds on to no pass.

    Attributes:
        record: As a report shows it, but for its index and its gradient.
        outcome: That of its value.
        call_name: The call that computed it.
        shown: The tensor at fault, or else its first. None if it has no values.
        gradient: For a loss, the result for its gradient.
        fault: What is needed to run it again, if it is at fault.
    """

    record: LayerDiff
    outcome: Outcome
    call_name: str
    shown: BothSides | None
    gradient: GradientResult | None = None
    fault: FaultyCall | None = None

    @staticmethod
    def of(row: StepRow, outcome: Outcome) -> "JudgedRow":
        """Return what a report needs of a row with this outcome."""
        shown = None
        if outcome.key is not None:
            shown = row.both_sides(outcome.key if outcome.is_fault else row.tensors()[0])
        record = LayerDiff(
            index=0,
            name=row.name,
            kind=row.spec.class_name,
            parent=None,
            forward=outcome.metrics(math.nan, row.pair),
            shape=shown.reference.shape if shown else (),
            dtype=shown.dtypes[1] if shown else "",
            part=PARTS[row.kind],
        )
        fault = FaultyCall.of(row.passes, row.call_name, outcome, None)
        return JudgedRow(record, outcome, row.call_name, shown, fault=fault)

    def as_record(self, index: int) -> LayerDiff:
        """Return it as a report shows it."""
        backward = self.gradient.metrics if self.gradient else None
        return replace(self.record, index=index, backward=backward)

    def values(self) -> LayerValues | None:
        """Return both sides' values, and their gradients if those are at fault."""
        if self.shown is None:
            return None
        pair, gradients = self.shown.pair(), self.gradient and self.gradient.pair
        both = (gradients.reference, gradients.target) if gradients else None
        return LayerValues(pair.reference, pair.target, gradients=both)


def judged(rows: Sequence[StepRow], limits: Limits) -> list[JudgedRow]:
    """Return the rows with their outcomes."""
    outcomes = judge_rows(rows, limits)
    return [JudgedRow.of(row, outcomes[row.name]) for row in rows]


def rows_of(passes: StepPasses, specs: Mapping[str, Iterable[RowSpec]]) -> list[StepRow]:
    """Run the target, and return the rows that each call's results make up."""
    error = None
    try:
        with as_rerun():
            _ = passes.own
    except RerunFailed as failure:
        error = str(failure)
    calls = {name: SharedCall(passes, name, error) for name in specs}
    return [StepRow(calls[name], spec) for name in specs for spec in specs[name]]
