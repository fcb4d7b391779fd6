"""What becomes of the checks of one `fit`: a timeline for each device, and lines to print."""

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
    """Takes in the checks of every worker.

    Args:
        folder: None on a worker that doesn't write.
        devices: For each target, the devices of all the workers. They share its `max_bytes`.
    """

    def __init__(
        self,
        folder: Path | None,
        devices: Sequence[Sequence[str]],
        tensors: IndexSelection,
        max_bytes: int,
    ) -> None:
        self.stories = [ConsoleReporter(devices=each) for each in devices]
        self._folder, self._tensors, self._max_bytes = folder, tensors, max_bytes
        self._timelines: dict[tuple[int, str], LazyTimeline] = {}

    def store(self, check: CheckResult, step: int, closing: bool) -> None:
        if self._folder is None or check.report is None:
            return
        story, key = self.stories[check.target], (check.target, check.device)
        if key not in self._timelines:
            max_bytes = self._max_bytes // len(story.devices)
            self._timelines[key] = LazyTimeline(self._folder, self._tensors, max_bytes)
        story.unstored += 1
        self._timelines[key].write(step, check.report, closing=closing)
        story.unstored -= 1

    def announce(self, checks: Sequence[CheckResult]) -> Iterator[str]:
        """Name the sides, which are known once the first checks have run."""
        firsts = {x.target: x.report for x in reversed(checks) if x.report is not None}
        names = {n: self.stories[n].title(firsts[n].target) for n in sorted(firsts)}
        for number, name in names.items() if len(self.stories) > 1 else ():
            self.stories[number].label = f"{name}: "
        if names and self._folder:
            yield (
                f"checking {' and '.join(names.values())} against {firsts[min(firsts)].reference}. "
                f"To see it: {terminal.tensorboard_command(self._folder)}"
            )

    def tell(self, step: int, checks: Sequence[CheckResult]) -> Iterator[str]:
        reports: dict[int, dict[str, Report]] = defaultdict(dict)
        for check in checks:
            if check.report is None:
                self.stories[check.target].failed += 1
            else:
                reports[check.target][check.device] = check.report
        for target, by_device in reports.items():
            yield from self.stories[target].add_all(step, by_device)


def warnings_of(check: CheckResult, step: int) -> Iterator[tuple[str, str]]:
    """Each with its topic."""
    if (report := check.report) is None:
        if check.failure:
            yield f"check {check.target}", check.failure
        return
    if check.shortfall:
        yield "smaller", f"Step {step}: {check.shortfall} Training goes on."
    for layer in report.unchecked:
        if layer.symptom == RAISES:
            message = f"{layer.name} is unchecked on {report.target}: {layer.cause}"
            yield f"raises {check.target}", f"{message} Training goes on."
