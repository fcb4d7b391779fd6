"""A device's check, in the form in which it travels to the other workers."""

import contextlib
from dataclasses import dataclass, field, replace

from kerasdebug.diff.records import FAULTS, LayerDiff, LayerValues, Metrics, Side
from kerasdebug.diff.report import Report
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.events.tensors import worst_example

# Of values, for one worker's checks at one step. Every worker is sent every other's.
_MAX_BYTES = 1 << 24


@dataclass(frozen=True)
class Parcel:
    """One check, or its failure.

    Attributes:
        target: Its place in `target=`.
        device: Its name among all the workers' devices.
        report: None if the check failed.
        failure: The warning that this gave.
        shortfall: How lack of memory made it smaller.
        values: Those of the report that travel with it, by index.
    """

    target: int
    device: str
    report: Report | None = None
    failure: str = ""
    shortfall: str = ""
    values: dict[int, LayerValues] = field(default_factory=dict)

    @property
    def is_faulty(self) -> bool:
        report = self.report
        return report is not None and (bool(report.faults) or report.output.verdict in FAULTS)

    def unpacked(self) -> "Parcel":
        """With a report that gives the `values`."""
        if self.report is None:
            return self
        return replace(self, report=replace(self.report, values=self.values.get))


KINDS = (Parcel, Report, LayerDiff, Metrics, Side, LayerValues)


class Packer:
    """Picks the values that the chief would store, as far as there is room."""

    def __init__(self, selection: IndexSelection) -> None:
        self._selection = selection
        self._faulted: set[tuple[int, str, str]] = set()
        self.start_step()

    def start_step(self) -> None:
        self._room = _MAX_BYTES

    def pack(self, check: Parcel) -> Parcel:
        """Let go of the check's other activations."""
        kept: dict[int, LayerValues] = {}
        if check.report is not None:
            with contextlib.suppress(Exception):  # The chief notes what has no values.
                self._pick(check, check.report, kept)
        return replace(check, values=kept).unpacked()

    def _pick(self, check: Parcel, report: Report, kept: dict[int, LayerValues]) -> None:
        selected = self._selection.pick(report.layers)
        for layer in sorted(selected, key=lambda layer: layer.verdict not in FAULTS):
            if (values := report.values(layer.index)) is None:
                continue
            key = (check.target, check.device, layer.name)
            is_first_fault = layer.verdict in FAULTS and key not in self._faulted
            if not is_first_fault or _size(values) > self._room:
                values = worst_example(values)
            if _size(values) <= self._room:
                kept[layer.index], self._room = values, self._room - _size(values)
                self._faulted |= {key} if is_first_fault else set()


def _size(values: LayerValues) -> int:
    if any(array.dtype.hasobject for array in values.arrays().values()):
        return _MAX_BYTES + 1  # Strings would have to be pickled.
    return sum(array.nbytes for array in values.arrays().values())
