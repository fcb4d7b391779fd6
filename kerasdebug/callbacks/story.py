"""What the terminal says about one target in the course of a `fit`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kerasdebug.diff.records import FAULTS, LayerDiff, Side
from kerasdebug.diff.report import Report
from kerasdebug.stats.drift import list_devices
from kerasdebug.text import count

_LINES_PER_CHECK = 3
_DEVICE = re.compile(r"[a-z]pu(:[0-9]+)?")


@dataclass
class Story:
    """Follows the reports of one target.

    Attributes:
        label: Starts each line when there are several targets.
        devices: Those that are checked, on all the workers.
        failed: Checks that ended in an error.
        unstored: Checks that could not be written.
    """

    label: str = ""
    devices: Sequence[str] = ()
    failed: int = 0
    unstored: int = 0
    _checks: int = 0
    _first_faults: dict[str, tuple[int, LayerDiff]] = field(default_factory=dict)
    _outputs_differ_from: int | None = None
    _outputs_unchecked: str = ""
    _unchecked: dict[str, str] = field(default_factory=dict)
    _checked: set[str] = field(default_factory=set)
    _checked_devices: set[str] = field(default_factory=set)
    _faulty_devices: set[str] = field(default_factory=set)

    def title(self, side: Side) -> str:
        """The target's name, from the side of any one device."""
        if len(self.devices) < 2:
            return str(side)
        words = (x for x in side.words.split("+") if not _DEVICE.fullmatch(x))
        return "+".join(words) + self._on(self.devices)

    def add(self, step: int, report: Report) -> list[str]:
        """Take in a check, and give a line for each layer that is at fault for the first time."""
        return self.add_all(step, {"": report})

    def add_all(self, step: int, reports: Mapping[str, Report]) -> list[str]:
        """Likewise, for a check on each of these devices. A line speaks for them all."""
        self._checks += bool(reports)
        new: dict[str, list[str]] = defaultdict(list)
        differing = []
        for device, report in reports.items():
            self._take(device, report)
            for fault in report.faults:
                if fault.name in new or fault.name not in self._first_faults:
                    self._first_faults.setdefault(fault.name, (step, fault))
                    new[fault.name].append(device)
            if report.output.verdict in FAULTS and not report.faults:
                differing.append(device)
        told = ((self._first_faults[name][1], x) for name, x in [*new.items()][:_LINES_PER_CHECK])
        lines = [f"{x.name} {x.symptom}{self._on(devices)}: {x.cause}" for x, devices in told]
        if len(new) > _LINES_PER_CHECK:
            lines.append(f"and {count(len(new) - _LINES_PER_CHECK, 'more layer')} at fault.")
        if differing and self._outputs_differ_from is None:
            self._outputs_differ_from = step
            where, cause = self._on(differing), reports[differing[0]].output.cause
            lines.append(f"no layer is at fault, but the outputs differ{where}: {cause}")
        return [f"{self.label}step {step}: {line}" for line in lines]

    def _take(self, device: str, report: Report) -> None:
        for layer in report.layers:
            if layer.verdict == "unchecked":
                self._unchecked.setdefault(layer.name, layer.cause)
            else:
                self._checked.add(layer.name)
                self._checked_devices.add(device)
        if report.output.verdict == "unchecked":
            self._outputs_unchecked = report.output.cause
        if report.faults or report.output.verdict in FAULTS:
            self._faulty_devices.add(device)

    def _on(self, some: Collection[str]) -> str:
        if len(self.devices) < 2:
            return ""
        if len(some) == len(self.devices):
            return f" on each of {len(some)} devices"
        return f" on {list_devices([device for device in self.devices if device in some])}"

    def summary(self) -> str:
        checks = count(self._checks, "check")
        if self._first_faults:
            step, culprit = next(iter(self._first_faults.values()))
            text = f"{culprit.name} {culprit.symptom} from step {step} ({checks})."
            if others := len(self._first_faults) - 1:
                text += f" Also at fault: {count(others, 'other layer')}."
        elif self._outputs_differ_from is not None:
            text = f"the outputs differ from step {self._outputs_differ_from} ({checks})."
        elif self._checked:
            where = self._on(self._checked_devices)
            text = f"no fault in {count(len(self._checked), 'layer')} over {checks}{where}."
        else:
            text = "nothing could be checked."
        if self._faulty_devices and (where := self._on(self._faulty_devices)):
            cleared = len(self._checked_devices - self._faulty_devices)
            text += f" Faults were{where}"
            text += f", and none on {count(cleared, 'other device')}." if cleared else "."
        missed = [device for device in self.devices if device not in self._checked_devices]
        if missed and self._checked:
            text += f" Nothing was checked{self._on(missed)}."
        if self._unchecked:
            name, cause = next(iter(self._unchecked.items()))
            text += f" Unchecked at times: {count(len(self._unchecked), 'layer')} ({name}: {cause})"
        if self._outputs_unchecked:
            text += f" The outputs were unchecked at times: {self._outputs_unchecked}"
        if self.failed:
            text += f" {count(self.failed, 'check')} failed."
        if self.unstored:
            text += f" {count(self.unstored, 'check')} could not be stored."
        return self.label + text
