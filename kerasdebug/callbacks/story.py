"""What the terminal says about one target in the course of a `fit`."""

from dataclasses import dataclass, field

from kerasdebug.diff.records import FAULTS, LayerDiff
from kerasdebug.diff.render import count
from kerasdebug.diff.report import Report

_LINES_PER_CHECK = 3


@dataclass
class Story:
    """Follows the reports of one target.

    Attributes:
        label: Starts each line when there are several targets.
        failed: Checks that ended in an error.
        unstored: Checks that could not be written.
    """

    label: str = ""
    failed: int = 0
    unstored: int = 0
    _checks: int = 0
    _first_faults: dict[str, tuple[int, LayerDiff]] = field(default_factory=dict)
    _outputs_differ_from: int | None = None
    _outputs_unchecked: str = ""
    _unchecked: dict[str, str] = field(default_factory=dict)
    _checked: set[str] = field(default_factory=set)

    def add(self, step: int, report: Report) -> list[str]:
        """Take in a check, and give a line for each layer that is at fault for the first time."""
        self._checks += 1
        for layer in report.layers:
            if layer.verdict == "unchecked":
                self._unchecked.setdefault(layer.name, layer.cause)
            else:
                self._checked.add(layer.name)
        new = [fault for fault in report.faults if fault.name not in self._first_faults]
        self._first_faults |= {fault.name: (step, fault) for fault in new}
        lines = [f"{x.name} {x.symptom}: {x.cause}" for x in new[:_LINES_PER_CHECK]]
        if len(new) > _LINES_PER_CHECK:
            lines.append(f"and {count(len(new) - _LINES_PER_CHECK, 'more layer')} at fault.")
        if report.output.verdict == "unchecked":
            self._outputs_unchecked = report.output.cause
        differs = report.output.verdict in FAULTS and not report.faults
        if differs and self._outputs_differ_from is None:
            self._outputs_differ_from = step
            lines.append(f"no layer is at fault, but the outputs differ: {report.output.cause}")
        return [f"{self.label}step {step}: {line}" for line in lines]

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
            text = f"no fault in {count(len(self._checked), 'layer')} over {checks}."
        else:
            text = "nothing could be checked."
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
