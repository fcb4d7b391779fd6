"""Words the lines that the terminal shows about one target during training."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kerasdebug.diff.judging.culprit import RunStatus, RunVerdict, faults_in_step_order
from kerasdebug.diff.records import FAULTS, Side
from kerasdebug.diff.report import Report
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
    _verdict: RunVerdict = field(default_factory=RunVerdict)
    _device_verdicts: dict[str, RunVerdict] = field(default_factory=lambda: defaultdict(RunVerdict))
    _faulty_layers: set[str] = field(default_factory=set)
    _checked_layers: set[str] = field(default_factory=set)
    _unchecked_layers: dict[str, str] = field(default_factory=dict)  # The first cause of each.
    _why_outputs_unchecked: str = ""
    _has_said_outputs_differ: bool = False

    def title(self, side: Side) -> str:
        """Return the target's name, given its description on any one of its devices."""
        if len(self.devices) < 2:
            return str(side)
        words = (x for x in side.words.split("+") if not _DEVICE.fullmatch(x))
        return "+".join(words) + self._on(self.devices)

    def add(self, step: int, report: Report) -> list[str]:
        """Count a check, and return a line for each layer that is at fault for the first time."""
        return self.add_all(step, {"": report})

    def add_all(self, step: int, reports: Mapping[str, Report]) -> list[str]:
        """Like `add`, with a report for each device. One line covers all the devices."""
        self._checks += bool(reports)
        rows = [row for report in reports.values() for row in report.layers]
        self._verdict = self._verdict.after(step, rows, [x.output for x in reports.values()])
        for device, report in reports.items():
            self._count(step, device, report)
        lines = [*self._new_fault_lines(reports), *self._differing_output_lines(reports)]
        return [f"{self.label}step {step}: {line}" for line in lines]

    def _count(self, step: int, device: str, report: Report) -> None:
        before = self._device_verdicts[device]
        self._device_verdicts[device] = before.after(step, report.layers, [report.output])
        for layer in report.layers:
            if layer.verdict == "unchecked":
                self._unchecked_layers.setdefault(layer.name, layer.cause)
            else:
                self._checked_layers.add(layer.name)
        if report.output.verdict == "unchecked":
            self._why_outputs_unchecked = report.output.cause

    def _new_fault_lines(self, reports: Mapping[str, Report]) -> list[str]:
        faults = {device: report.faults for device, report in reports.items()}
        lines = []
        for fault in faults_in_step_order(row for rows in faults.values() for row in rows):
            if fault.name not in self._faulty_layers:
                self._faulty_layers.add(fault.name)
                devices = [x for x in faults if any(row.name == fault.name for row in faults[x])]
                lines.append(f"{fault.name} {fault.symptom}{self._on(devices)}: {fault.cause}")
        if (more := len(lines) - _LINES_PER_CHECK) > 0:
            lines[_LINES_PER_CHECK:] = [f"and {count(more, 'more layer')} at fault."]
        return lines

    def _differing_output_lines(self, reports: Mapping[str, Report]) -> list[str]:
        devices = [d for d, x in reports.items() if x.output.verdict in FAULTS and not x.faults]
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
        layers = count(len(self._checked_layers), "layer")
        if (culprit := verdict.culprit) is not None:
            others = len(self._faulty_layers) - 1
            also = f" Also at fault: {count(others, 'other layer')}." if others else ""
            began = f"from step {verdict.culprit_step}"
            return f"{culprit.name} {culprit.symptom} {began} ({checks}).{also}"
        if verdict.status == "outputs differ":
            return f"the outputs differ from step {verdict.outputs_differ_step} ({checks})."
        if verdict.status == "no layer checked":
            return "nothing could be checked."
        if verdict.status == "outputs unchecked":
            return (
                f"the outputs could not be checked ({checks}): {self._why_outputs_unchecked} "
                f"No fault was found in the {layers} that could be checked."
            )
        return f"no fault in {layers} over {checks}{self._on(self._devices_with('agrees'))}."

    def summary(self) -> str:
        """Return the closing line: the culprit or the agreement, and what was not checked."""
        text = self._conclusion()
        faulty = self._devices_with("layer at fault", "outputs differ")
        if faulty and (where := self._on(faulty)):
            cleared = len(self._devices_with("agrees"))
            text += f" Faults were{where}"
            text += f", and none on {count(cleared, 'other device')}." if cleared else "."
        missed = [x for x in self.devices if not self._device_verdicts[x].has_checked_layer]
        if missed and self._checked_layers:
            text += f" Nothing was checked{self._on(missed)}."
        if self._unchecked_layers:
            name, cause = next(iter(self._unchecked_layers.items()))
            layers = count(len(self._unchecked_layers), "layer")
            text += f" Unchecked in one or more checks: {layers} ({name}: {cause})"
        if self._why_outputs_unchecked and self._verdict.status != "outputs unchecked":
            why = self._why_outputs_unchecked
            text += f" The outputs were unchecked in one or more checks: {why}"
        if self.failed:
            text += f" {count(self.failed, 'check')} failed."
        if self.unstored:
            text += f" {count(self.unstored, 'check')} could not be stored."
        return self.label + text
