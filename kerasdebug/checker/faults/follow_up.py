"""Adds to each fault of a report its place in the code, and the side that is wrong."""

from collections.abc import Mapping
from dataclasses import replace

from kerasdebug.checker.faults.fault import Fault
from kerasdebug.checker.source.finder import SourceLine, find_source
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.records import LayerDiff
from kerasdebug.diff.report import Report


class FollowUp:
    """Studies each row once, when it is first at fault, and remembers that for later checks."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._sources: dict[tuple[str, str, str], SourceLine | None] = {}

    def completed(self, report: Report, faults: Mapping[int, Fault | None]) -> Report:
        """Return the report with what was found out. `faults` goes by the rows' indices."""
        layers, step_rows = (
            [self._studied(row, faults[row.index]) for row in rows]
            for rows in (report.layers, report.step_rows)
        )
        return replace(report, layers=layers, step_rows=step_rows)

    def _studied(self, row: LayerDiff, fault: Fault | None) -> LayerDiff:
        if fault is None:
            return row
        key = row.name, row.phase, row.verdict
        if key not in self._sources:
            self._sources[key] = find_source(fault, self._limits)
        if source := self._sources[key]:
            row = replace(row, source=source.place, source_code=source.code)
        return row
