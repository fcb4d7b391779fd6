"""Adds to a report each fault's place in the code and its wrong side, and the culprit's case."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kerasdebug.checker.faults.cases import case_of
from kerasdebug.checker.faults.disputes import wrong_side_of
from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.faults.user_code import Unwritable
from kerasdebug.checker.sides import SideSpec
from kerasdebug.checker.source.finder import SourceLine, find_source
from kerasdebug.diff.judging.culprit import faults_in_step_order
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.judging.wrong_side import SideVerdict
from kerasdebug.diff.records import FAULTS, LayerDiff
from kerasdebug.diff.report import Report
from kerasdebug.diff.reproducer.case import FaultCase, giving
from kerasdebug.errors import brief
from kerasdebug.progress import progress
from kerasdebug.targets.protocol import ends_the_check

# How many new faults of one check are asked about their wrong side, which takes some 30 reruns.
_MOST_DISPUTES = 10


@dataclass(frozen=True)
class _Findings:
    source: SourceLine | None
    side: SideVerdict


class FollowUp:
    """Studies each row once, when it is first at fault, and remembers that for later checks."""

    def __init__(self, limits: Limits, places: tuple[SideSpec, SideSpec]) -> None:
        self._limits, self._places = limits, places
        self._found: dict[tuple[str, ...], _Findings] = {}

    def completed(self, report: Report, faults: Mapping[int, FaultyCall | None]) -> Report:
        """Return the report with what was found out. `faults` goes by the rows' indices."""
        known = len(self._found)
        for row in faults_in_step_order(report.rows):
            if (fault := faults[row.index]) and _key(row) not in self._found:
                has_time = len(self._found) < known + _MOST_DISPUTES
                with progress(f"looking into {row.name}"):
                    side = self._wrong_side(row, fault) if has_time else SideVerdict()
                    self._found[_key(row)] = _Findings(find_source(fault, self._limits), side)
        if culprit := report.culprit:
            report = replace(
                report, _culprit_case=giving(self._case(culprit, faults[culprit.index]))
            )
        layers, step_rows = (
            [*map(self._with_findings, x)] for x in (report.layers, report.step_rows)
        )
        return replace(report, layers=layers, step_rows=step_rows)

    def _wrong_side(self, row: LayerDiff, fault: FaultyCall) -> SideVerdict:
        try:
            return wrong_side_of(row, fault, self._places)
        except Exception as error:  # The verdict stands, even if memory runs out or a process dies.
            if not ends_the_check(error):
                raise
            return SideVerdict()

    def _case(self, row: LayerDiff, fault: FaultyCall | None) -> FaultCase | str:
        if fault is None:
            return "only one side has it"
        try:
            return case_of(row, fault, self._places)
        except Unwritable as error:
            return str(error)
        except Exception as error:  # It calls the user's get_config, and the verdict must stand.
            return f"it could not be written as code ({brief(error)})"

    def _with_findings(self, row: LayerDiff) -> LayerDiff:
        if row.verdict not in FAULTS or not (found := self._found.get(_key(row))):
            return row
        if found.source:
            row = replace(row, source=found.source.place, source_code=found.source.code)
        metrics = replace(
            getattr(row, row.phase), cause=f"{row.cause} {found.side.sentence}".strip()
        )
        return replace(row, wrong_side=found.side.wrong_side, **{str(row.phase): metrics})


def _key(row: LayerDiff) -> tuple[str, ...]:
    """One optimizer runs the same code for all of its weights."""
    return row.kind if row.part == "update" else row.name, row.part, row.phase, row.symptom
