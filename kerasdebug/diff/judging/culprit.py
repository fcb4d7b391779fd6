"""Decides which layer is the culprit, and what a series of checks comes to.

`Report`, the terminal and the dashboard all use these rules, so they give the same answer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kerasdebug.diff.records import FAULTS, LayerDiff, Metrics

RunStatus = Literal[
    "layer at fault", "outputs differ", "no layer checked", "outputs unchecked", "agrees"
]
_STAGES = ("forward", "state", "loss", "backward", "update", "metric")


def faults_in_step_order(rows: Iterable[LayerDiff]) -> list[LayerDiff]:
    """Return the rows at fault, in the order in which a training step meets their faults.

    Layers' forward faults come first, from the input to the output, and then those of layer state
    and of the loss. Layers' backward faults follow, from the output to the input, and then updates
    and metrics. The rows may come from several devices that were checked at one step.
    """

    def position(row: LayerDiff) -> tuple[int, int]:
        stage = row.phase if row.part == "layer" else row.part
        return _STAGES.index(stage), -row.index if stage == "backward" else row.index

    return sorted((row for row in rows if row.verdict in FAULTS), key=position)


def find_culprit(rows: Iterable[LayerDiff]) -> LayerDiff | None:
    """Return the first fault that a training step meets, or None if no row is at fault."""
    return next(iter(faults_in_step_order(rows)), None)


@dataclass(frozen=True)
class RunVerdict:
    """What the checks of one target have shown so far. Build it up with `after`.

    Attributes:
        culprit: The culprit of the first check that has one.
        culprit_step: The step of that check.
        outputs_differ_step: The first step at which the model's outputs differed.
        has_checked_layer: Whether any layer was checked at any step.
        has_checked_outputs: Whether the model's outputs were checked at any step.
    """

    culprit: LayerDiff | None = None
    culprit_step: int | None = None
    outputs_differ_step: int | None = None
    has_checked_layer: bool = False
    has_checked_outputs: bool = False

    def after(
        self, step: int, rows: Sequence[LayerDiff], outputs: Sequence[Metrics]
    ) -> "RunVerdict":
        """Return the verdict after one more check, given the rows and outputs of its devices."""
        verdict = self
        if self.culprit is None and (culprit := find_culprit(rows)):
            verdict = replace(verdict, culprit=culprit, culprit_step=step)
        if self.outputs_differ_step is None and any(each.verdict in FAULTS for each in outputs):
            verdict = replace(verdict, outputs_differ_step=step)
        if any(row.part == "layer" and row.verdict != "unchecked" for row in rows):
            verdict = replace(verdict, has_checked_layer=True)
        if any(each.verdict != "unchecked" for each in outputs):
            verdict = replace(verdict, has_checked_outputs=True)
        return verdict

    @property
    def status(self) -> RunStatus:
        """The conclusion. "agrees" needs no fault, a checked layer, and checked outputs."""
        if self.culprit is not None:
            return "layer at fault"
        if self.outputs_differ_step is not None:
            return "outputs differ"
        if not self.has_checked_layer:
            return "no layer checked"
        return "agrees" if self.has_checked_outputs else "outputs unchecked"
