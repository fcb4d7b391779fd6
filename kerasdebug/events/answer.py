"""What a timeline says, in a sentence. `kerasdebug show` and the dashboard share it."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.coverage import count_checks, count_rows, left_out
from kerasdebug.diff.judging.culprit import RunVerdict
from kerasdebug.diff.records import Part, Phase, quoted_source
from kerasdebug.events.format import FIRST_FAULT_CODE, VERDICTS
from kerasdebug.events.overview import Overview
from kerasdebug.events.timeline import Timeline, checks_of
from kerasdebug.text import count

Status = Literal["fault", "agrees", "unchecked"]
_PHASES: tuple[Phase, ...] = ("forward", "backward")


@dataclass(frozen=True)
class Fault:
    """A row that was at fault: since which step, and in how many checks."""

    name: str
    phase: Phase
    step: int
    checks: int
    part: Part = "layer"


@dataclass(frozen=True)
class Unchecked:
    """A row that was unchecked: in how many checks, and why in the latest of them."""

    name: str
    phase: Phase
    checks: int
    cause: str
    part: Part = "layer"


@dataclass(frozen=True)
class Answer:
    """The conclusion from all of a timeline's checks.

    Attributes:
        status: "agrees" needs no fault at any step, a checked layer, and checked outputs.
        step: The step to look at: where the fault began, or else the last.
        culprit: The culprit of the first check that has one.
        statement: The sentence, after the culprit's name if there is one.
        cause: What happened and what to try.
        faults: Every row that was ever at fault, earliest first.
        checked: How many layers were judged at least once.
        unchecked: Every row that was ever unchecked.
        checked_step_rows: How many of the other rows were judged at least once, by their part.
        not_compared: What the checks left out, in short sentences.
        source: The culprit's place in the code, with the text of that line.
    """

    status: Status
    step: int
    culprit: str | None
    statement: str
    cause: str
    faults: list[Fault]
    checked: int
    unchecked: list[Unchecked]
    checked_step_rows: dict[Part, int]
    not_compared: list[str]
    source: str = ""

    @property
    def sentence(self) -> str:
        return f"{self.culprit} {self.statement}" if self.culprit else self.statement


def conclude(timeline: Timeline, overview: Overview) -> Answer:
    """Find the culprit and the step at which it began, or say what was checked."""
    tallies = {
        phase: _CheckCounts(overview, phase) for phase in _PHASES[: 1 + overview.has_backward]
    }
    rows = overview.rows
    faults = [
        Fault(rows[i].name, phase, timeline.steps[check], tally.faults[i], rows[i].part)
        for phase, tally in tallies.items()
        for i, check in tally.first_fault.items()
    ]
    faults.sort(key=lambda fault: fault.step)
    parts = _checked_parts(overview)
    checked = parts.count("layer")
    step_rows: dict[Part, int] = dict(Counter(part for part in parts if part != "layer"))
    sentences = Counter(x for check in checks_of(timeline) for x in check.header.not_compared)
    not_compared = left_out(sentences, len(timeline.steps))
    output_counts = _CheckCounts(overview, "output")
    outputs = int(np.sum(output_counts.judged))
    totals = faults, checked, _gaps(timeline, overview, tallies), step_rows, not_compared

    # Reading a whole check is slow, and only these can change the verdict.
    deciding = {timeline.first_fault_step, *(fault.step for fault in faults[:1])} - {None}
    verdict = RunVerdict(has_checked_layer=checked > 0, has_checked_outputs=outputs > 0)
    for step in [step for step in timeline.steps if step in deciding] or timeline.steps[-1:]:
        report = timeline.report(step)
        verdict = verdict.after(step, report.rows, [report.output])

    if (culprit := verdict.culprit) is not None:
        statement = f"{culprit.symptom or 'is at fault'} from step {step}"
        cause = f"{culprit.cause} {report.note}".strip()
        return Answer(
            "fault", step, culprit.name, statement, cause, *totals, quoted_source(culprit)
        )
    if verdict.status == "outputs differ":
        statement = f"The outputs differ from step {step}, though no single layer is at fault"
        return Answer("fault", step, None, statement, report.output.cause, *totals)
    if verdict.status == "no layer checked":
        cause = next((layer.cause for layer in report.unchecked), "")
        return Answer("unchecked", step, None, "No layer could be checked", cause, *totals)
    if verdict.status == "outputs unchecked":
        statement = "The outputs could not be checked, though no checked layer is at fault"
        return Answer("unchecked", step, None, statement, report.output.cause, *totals)
    checks, cause = count_checks(outputs, len(timeline.steps)), ""
    statement = f"The target agrees with the reference in {count_rows(parts)}, over {checks}"
    if output_counts.gaps:
        last = timeline.steps[output_counts.last_gap[0]]
        cause = (
            f"The outputs could not be compared in {count(output_counts.gaps[0], 'other check')}. "
            f"At step {last}: {timeline.report(last).output.cause}"
        )
    return Answer("agrees", step, None, statement, cause, *totals)


def _checked_parts(overview: Overview) -> list[Part]:
    """Give the part of each row that some check judged. As in a report, the worse phase decides."""
    is_checked = np.zeros(len(overview.rows), bool)
    phases = (overview.blocks(phase, "verdict", 0, len(overview.steps)) for phase in _PHASES)
    for (_, forward), (_, backward) in zip(*phases, strict=True):
        codes = np.fmax(forward, backward)
        is_checked |= ((codes >= 0) & (codes != VERDICTS.index("unchecked"))).any(axis=0)
    return [overview.rows[place].part for place in np.flatnonzero(is_checked)]


class _CheckCounts:
    """For each row: how often it was judged, at fault and unchecked, and in which checks."""

    def __init__(self, overview: Overview, part: str) -> None:
        self.judged: Array = np.zeros((), int)
        self.faults: dict[int, int] = {}
        self.first_fault: dict[int, int] = {}
        self.gaps: dict[int, int] = {}
        self.last_gap: dict[int, int] = {}
        for first, codes in overview.blocks(part, "verdict", 0, len(overview.steps)):
            faulty, unchecked = codes >= FIRST_FAULT_CODE, codes == VERDICTS.index("unchecked")
            self.judged = self.judged + (faulty | (codes == VERDICTS.index("ok"))).sum(axis=0)
            for row in map(int, np.flatnonzero(faulty.any(axis=0))):
                self.faults[row] = self.faults.get(row, 0) + int(faulty[:, row].sum())
                self.first_fault.setdefault(row, first + int(faulty[:, row].argmax()))
            for row in map(int, np.flatnonzero(unchecked.any(axis=0))):
                self.gaps[row] = self.gaps.get(row, 0) + int(unchecked[:, row].sum())
                self.last_gap[row] = first + int(np.flatnonzero(unchecked[:, row])[-1])


def _gaps(
    timeline: Timeline, overview: Overview, tallies: dict[Phase, _CheckCounts]
) -> list[Unchecked]:
    gaps = []
    for phase, tally in tallies.items():
        for check in sorted(set(tally.last_gap.values())):
            rows = {row.name: row for row in timeline.report(timeline.steps[check]).rows}
            for place in sorted(place for place, last in tally.last_gap.items() if last == check):
                row = rows[overview.rows[place].name]
                cause = getattr(row, phase).cause
                gaps.append(Unchecked(row.name, phase, tally.gaps[place], cause, row.part))
    return gaps
