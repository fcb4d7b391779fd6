"""Words the lines that the terminal shows about one target during training."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kerasdebug.diff.coverage import count_checks, count_rows, left_out
from kerasdebug.diff.judging.culprit import RunStatus, RunVerdict, faults_in_step_order
from kerasdebug.diff.records import FAULTS, LayerDiff, Part, Side, quoted_source
from kerasdebug.diff.report import Report
from kerasdebug.progress import progress
from kerasdebug.stats.drift import list_devices
from kerasdebug.text import count

_LINES_PER_CHECK = 3
_DEVICE = re.compile(r"[a-z]pu(:[0-9]+)?")


@dataclass
class ConsoleReporter:
    """Is given each report of one target, and returns the lines to print.

    Attributes:
        label: The text that starts each line when there are several targets.
        devices: The names of the devices that are checked, on all the workers.
        failed: How many checks ended in an error.
        unstored: How many checks could not be written to the log directory.
    """

    label: str = ""
    devices: Sequence[str] = ()
    failed: int = 0
    unstored: int = 0
    _checks: int = 0
    _checks_of_outputs: int = 0
    _seconds: float = 0.0
    _verdict: RunVerdict = field(default_factory=RunVerdict)
    _device_verdicts: dict[str, RunVerdict] = field(default_factory=lambda: defaultdict(RunVerdict))
    # These three are by the row's name.
    _faulty: dict[str, Part] = field(default_factory=dict)
    _checked: dict[str, Part] = field(default_factory=dict)
    _unchecked: dict[str, tuple[Part, str]] = field(default_factory=dict)  # With its first cause.
    _said_reasons: set[tuple[str, ...]] = field(default_factory=set)
    _not_compared: Counter[str] = field(default_factory=Counter)
    _why_outputs_unchecked: str = ""
    _has_said_outputs_differ: bool = False

    def title(self, side: Side) -> str:
        """Return the target's name, given its description on any one of its devices."""
        if len(self.devices) < 2:
            return str(side)
        words = (x for x in side.words.split("+") if not _DEVICE.fullmatch(x))
        return "+".join(words) + self._on(self.devices)

    @contextlib.contextmanager
    def checking(self, step: int) -> Iterator[None]:
        """Show the block as progress, and count its time for the closing line."""
        start = time.monotonic()
        try:
            with progress(f"checking step {step}"):
                yield
        finally:
            self._seconds += time.monotonic() - start

    def add(self, step: int, report: Report) -> list[str]:
        """Count a check, and return a line for each fault that is new."""
        return self.add_all(step, {"": report})

    def add_all(self, step: int, reports: Mapping[str, Report]) -> list[str]:
        """Like `add`, with a report for each device. One line covers all the devices."""
        self._checks += bool(reports)
        self._checks_of_outputs += any(x.output.verdict != "unchecked" for x in reports.values())
        rows = [row for report in reports.values() for row in report.rows]
        sentences = (text for report in reports.values() for text in report.not_compared)
        self._not_compared.update(dict.fromkeys(sentences, 1))
        self._verdict = self._verdict.after(step, rows, [x.output for x in reports.values()])
        for device, report in reports.items():
            self._count(step, device, report)
        lines = [*self._new_fault_lines(reports), *self._differing_output_lines(reports)]
        return [f"{self.label}step {step}: {line}" for line in lines]

    def _count(self, step: int, device: str, report: Report) -> None:
        before = self._device_verdicts[device]
        self._device_verdicts[device] = before.after(step, report.rows, [report.output])
        for row in report.rows:
            if row.verdict == "unchecked":
                self._unchecked.setdefault(row.name, (row.part, row.cause))
            else:
                self._checked[row.name] = row.part
        if report.output.verdict == "unchecked":
            self._why_outputs_unchecked = report.output.cause

    def _new_fault_lines(self, reports: Mapping[str, Report]) -> list[str]:
        faults = {device: report.faults for device, report in reports.items()}
        new: dict[tuple[str, ...], list[LayerDiff]] = defaultdict(list)
        for fault in faults_in_step_order(row for rows in faults.values() for row in rows):
            if fault.name not in self._faulty and _reason(fault) not in self._said_reasons:
                new[_reason(fault)].append(fault)
            self._faulty[fault.name] = fault.part
        self._said_reasons.update(new)
        groups, lines = list(new.values()), []
        for fault, *alike in groups[:_LINES_PER_CHECK]:
            devices = [x for x in faults if any(row.name == fault.name for row in faults[x])]
            others = count_rows((row.part for row in alike), "other")
            also = f" Likewise at fault: {others}." if alike else ""
            line = f"{fault.name} {fault.symptom}{self._on(devices)}: {fault.cause}{also}"
            lines.append(f"{line} See {quoted_source(fault)}" if fault.source_code else line)
        if more := [row.part for group in groups[_LINES_PER_CHECK:] for row in group]:
            lines.append(f"and {count_rows(more, 'more')} at fault.")
        return lines

    def _differing_output_lines(self, reports: Mapping[str, Report]) -> list[str]:
        devices = [
            device
            for device, report in reports.items()
            if report.output.verdict in FAULTS and all(x.part != "layer" for x in report.faults)
        ]
        if not devices or self._has_said_outputs_differ:
            return []
        self._has_said_outputs_differ = True
        cause = reports[devices[0]].output.cause
        return [f"no layer is at fault, but the outputs differ{self._on(devices)}: {cause}"]

    def _devices_with(self, *statuses: RunStatus) -> list[str]:
        return [x for x, verdict in self._device_verdicts.items() if verdict.status in statuses]

    def _on(self, some: Collection[str]) -> str:
        """Return words such as " on cpu:1", or nothing if there is only one device."""
        if len(self.devices) < 2:
            return ""
        if len(some) == len(self.devices):
            return f" on each of {len(some)} devices"
        listed = [device for device in self.devices if device in some]
        return f" on {list_devices(listed)}" if listed else ""

    def _conclusion(self) -> str:
        verdict, checks = self._verdict, count(self._checks, "check")
        step_parts = [part for part in self._checked.values() if part != "layer"]
        layers = count(len(self._checked) - len(step_parts), "layer")
        if (culprit := verdict.culprit) is not None:
            others = [part for name, part in self._faulty.items() if name != culprit.name]
            also = f" Also at fault: {count_rows(others, 'other')}." if others else ""
            if verdict.outputs_differ_step is not None and "layer" not in self._faulty.values():
                also += f" The outputs differ from step {verdict.outputs_differ_step}."
            began = f"from step {verdict.culprit_step}"
            return f"{culprit.name} {culprit.symptom} {began} ({checks}).{also}"
        if verdict.status == "outputs differ":
            return f"the outputs differ from step {verdict.outputs_differ_step} ({checks})."
        if verdict.status == "no layer checked":
            return "no layer could be checked." if step_parts else "nothing could be checked."
        if verdict.status == "outputs unchecked":
            return (
                f"the outputs could not be checked ({checks}): {self._why_outputs_unchecked} "
                f"No fault was found in the {layers} that could be checked."
            )
        checks = count_checks(self._checks_of_outputs, self._checks)
        rest = f", nor in {count_rows(step_parts, last='or')}" if step_parts else ""
        return f"no fault in {layers} over {checks}{self._on(self._devices_with('agrees'))}{rest}."

    def summary(self) -> str:
        """Return the closing line: the verdict, what was not checked, and the time taken."""
        text = self._conclusion()
        faulty = self._devices_with("layer at fault", "outputs differ")
        if faulty and (where := self._on(faulty)):
            cleared = len(self._devices_with("agrees"))
            text += f" Faults were{where}"
            text += f", and none on {count(cleared, 'other device')}." if cleared else "."
        missed = [x for x in self.devices if not self._device_verdicts[x].has_checked_layer]
        if missed and self._verdict.has_checked_layer:
            text += f" Nothing was checked{self._on(missed)}."
        if not faulty:  # A fault stands, whatever else was left out.
            text = " ".join((text, *left_out(self._not_compared, self._checks)))
        if self._unchecked:
            name, (_, cause) = next(iter(self._unchecked.items()))
            rows = count_rows(part for part, _ in self._unchecked.values())
            text += f" Unchecked in one or more checks: {rows} ({name}: {cause.rstrip('.')})."
        if self._why_outputs_unchecked and self._verdict.status != "outputs unchecked":
            why = self._why_outputs_unchecked
            text += f" The outputs were unchecked in one or more checks: {why}"
        if self.failed:
            text += f" {count(self.failed, 'check')} failed."
        if self.unstored:
            text += f" {count(self.unstored, 'check')} could not be stored."
        if self._seconds:
            text += f" Checking took {self._seconds:.1f} s."
        return self.label + text


def _reason(fault: LayerDiff) -> tuple[str, ...]:
    """Faults with the same reason share one line. A layer's fault always has its own."""
    return (fault.name,) if fault.part == "layer" else (fault.part, fault.kind, fault.symptom)
