"""Hands the rows of a step to the judge, and holds what it answers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kerasdebug.capture.calls import Slot
from kerasdebug.checker.passes import as_rerun
from kerasdebug.checker.step.passes import StepPasses
from kerasdebug.checker.step.rows import RowSpec, SharedCall, StepRow
from kerasdebug.diff.judging.forward import judge_rows
from kerasdebug.diff.judging.gradients import GradientResult
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.judging.outcomes import Outcome
from kerasdebug.diff.judging.questions import RerunFailed
from kerasdebug.diff.records import LayerDiff, LayerValues, Part

_PARTS: Mapping[str, Part] = {
    **dict.fromkeys(("loss", "regularizer", "added loss"), "loss"),
    "metric": "metric",
    "update": "update",
    "state": "state",
}


@dataclass
class JudgedRow:
    """A row of a step, with the outcomes of its value and, for a loss, of its gradient."""

    row: StepRow
    outcome: Outcome
    gradient: GradientResult | None = None

    @property
    def _shown(self) -> Slot | None:
        is_healthy = self.outcome.key is not None and not self.outcome.is_fault
        return self.row.tensors()[0] if is_healthy else self.outcome.key

    def as_record(self, index: int) -> LayerDiff:
        """Return it as a report shows it."""
        row, key = self.row, self._shown
        return LayerDiff(
            index=index,
            name=row.name,
            kind=row.spec.class_name,
            parent=None,
            forward=self.outcome.metrics(math.nan, row.pair),
            backward=self.gradient.metrics if self.gradient else None,
            shape=() if key is None else row.shape(key),
            dtype="" if key is None else row.dtypes(key)[1],
            part=_PARTS[row.kind],
        )

    def values(self) -> LayerValues | None:
        """Return both sides' values of the tensor at fault, or else of its first."""
        if self._shown is None:
            return None
        pair, gradients = self.row.pair(self._shown), self.gradient and self.gradient.pair
        both = (gradients.reference, gradients.target) if gradients else None
        return LayerValues(pair.reference, pair.target, gradients=both)


def judged(rows: Sequence[StepRow], limits: Limits) -> list[JudgedRow]:
    """Return the rows with their outcomes."""
    outcomes = judge_rows(rows, limits)
    for row in rows:
        row.forget_reruns()
    return [JudgedRow(row, outcomes[row.name]) for row in rows]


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
