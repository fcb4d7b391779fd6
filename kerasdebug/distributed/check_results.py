"""The result of one device's check, in a form that can be sent to the other workers."""

import contextlib
from dataclasses import dataclass, field, replace

from kerasdebug.diff.records import FAULTS, LayerDiff, LayerValues, Metrics, Side
from kerasdebug.diff.report import Report
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.events.tensors import storable_values, worst_example

# The most bytes of values that one worker sends at one step. All the others receive them.
_MAX_BYTES = 1 << 24


@dataclass(frozen=True)
class CheckResult:
    """One check, or its failure.

    Attributes:
        target: The target's position in `target=`.
        device: The device's name among all the workers' devices.
        report: None if the check failed.
        failure: The warning to give for a failed check, unless one was given already.
        shortfall: A sentence on how the check was made smaller for lack of memory, if it was.
        values: The rows' values that are sent with the report, by index.
    """

    target: int
    device: str
    report: Report | None = None
    failure: str = ""
    shortfall: str = ""
    values: dict[int, LayerValues] = field(default_factory=dict)

    @property
    def is_faulty(self) -> bool:
        """Whether training is at fault. It is not for a metric, which changes no weight."""
        if (report := self.report) is None:
            return False
        return report.output.verdict in FAULTS or any(row.part != "metric" for row in report.faults)

    def unpacked(self) -> "CheckResult":
        """Return this result with a report whose `values()` reads from `self.values`."""
        if self.report is None:
            return self
        return replace(self, report=replace(self.report, values=self.values.get))


# The dataclasses that a message with check results may hold.
KINDS = (CheckResult, Report, LayerDiff, Metrics, Side, LayerValues)


class ValuePacker:
    """Picks the values that the chief would store, as far as they fit in a message."""

    def __init__(self, selection: IndexSelection) -> None:
        self._selection = selection
        self._faulted: set[tuple[int, str, str]] = set()
        self.start_step()

    def start_step(self) -> None:
        """Start a new step's budget of bytes."""
        self._room = _MAX_BYTES

    def pack(self, check: CheckResult) -> CheckResult:
        """Return the check with only the picked values, so that its activations can be freed."""
        kept: dict[int, LayerValues] = {}
        if (report := check.report) is not None:
            selected = self._selection.pick(report.rows)
            for row in sorted(selected, key=lambda row: row.verdict not in FAULTS):
                with contextlib.suppress(Exception):  # The chief notes what has no values.
                    kept |= self._values_that_fit(check, report, row)
        return replace(check, values=kept).unpacked()

    def _values_that_fit(
        self, check: CheckResult, report: Report, row: LayerDiff
    ) -> dict[int, LayerValues]:
        values = storable_values(report, row.index)
        if isinstance(values, str):
            return {}
        key = (check.target, check.device, row.name)
        is_first_fault = row.verdict in FAULTS and key not in self._faulted
        if not is_first_fault or _size(values) > self._room:
            values = worst_example(values, row.part)
        if _size(values) > self._room:
            return {}
        self._room -= _size(values)
        if is_first_fault:
            self._faulted.add(key)
        return {row.index: values}


def _size(values: LayerValues) -> int:
    return sum(array.nbytes for array in values.arrays().values())
