"""Stores the checks of one `fit`, and turns them into lines to print and warnings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from kerasdebug.callbacks import terminal
from kerasdebug.callbacks.console import ConsoleReporter
from kerasdebug.diff.judging.causes import RAISES
from kerasdebug.diff.report import Report
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.distributed.check_results import CheckResult
from kerasdebug.events.writer import LazyTimeline


class CheckLog:
    """Receives the checks of every worker. Each target has one timeline for each device.

    Args:
        folder: The log directory, or None on a worker that doesn't write.
        devices: For each target, the names of its devices on all the workers.
        tensors: The rows whose values are stored.
        max_bytes: The most that one target's values may take. Its devices share this equally.

    Attributes:
        reporters: One for each target.
    """

    def __init__(
        self,
        folder: Path | None,
        devices: Sequence[Sequence[str]],
        tensors: IndexSelection,
        max_bytes: int,
    ) -> None:
        self.reporters = [ConsoleReporter(devices=each) for each in devices]
        self._folder, self._tensors, self._max_bytes = folder, tensors, max_bytes
        self._timelines: dict[tuple[int, str], LazyTimeline] = {}

    def store(self, check: CheckResult, step: int, closing: bool) -> None:
        """Append a check to its timeline. `closing` marks the extra check at the end of `fit`."""
        if self._folder is None or check.report is None:
            return
        reporter, key = self.reporters[check.target], (check.target, check.device)
        if key not in self._timelines:
            max_bytes = self._max_bytes // len(reporter.devices)
            self._timelines[key] = LazyTimeline(self._folder, self._tensors, max_bytes)
        reporter.unstored += 1  # It stays counted if writing raises.
        self._timelines[key].write(step, check.report, closing=closing)
        reporter.unstored -= 1

    def opening_lines(self, checks: Sequence[CheckResult]) -> Iterator[str]:
        """Yield the line that names the targets and the reference, given the first checks."""
        reports = {x.target: x.report for x in reversed(checks) if x.report is not None}
        names = {at: self.reporters[at].title(reports[at].target) for at in sorted(reports)}
        if len(self.reporters) > 1:
            for target, name in names.items():
                self.reporters[target].label = f"{name}: "
        if names and self._folder:
            reference = reports[min(reports)].reference
            yield (
                f"checking {' and '.join(names.values())} against {reference}. "
                f"To see it: {terminal.tensorboard_command(self._folder)}"
            )

    def fault_lines(self, step: int, checks: Sequence[CheckResult]) -> Iterator[str]:
        """Count one step's checks, and yield a line for each fault that is new."""
        reports: dict[int, dict[str, Report]] = defaultdict(dict)
        for check in checks:
            if check.report is None:
                self.reporters[check.target].failed += 1
            else:
                reports[check.target][check.device] = check.report
        for target, by_device in reports.items():
            yield from self.reporters[target].add_all(step, by_device)


def warnings_of(check: CheckResult, step: int) -> Iterator[tuple[str, str]]:
    """Yield the warnings of a check, as (topic, message) pairs."""
    if (report := check.report) is None:
        if check.failure:
            yield f"check {check.target}", check.failure
        return
    if check.shortfall:
        yield "memory", f"Step {step}: {check.shortfall} Training goes on."
    for row in report.unchecked:
        if row.symptom == RAISES:
            message = f"{row.name} is unchecked on {report.target}: {row.cause}"
            yield f"raises {check.target}", f"{message} Training goes on."
