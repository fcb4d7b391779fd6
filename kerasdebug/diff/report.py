"""The result of one check."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kerasdebug.diff import render
from kerasdebug.diff.export import Export
from kerasdebug.diff.judging.causes import RAISES
from kerasdebug.diff.judging.culprit import faults_in_step_order, find_culprit
from kerasdebug.diff.names import as_patterns, matches
from kerasdebug.diff.records import FAULTS, LayerDiff, LayerValues, Metrics, Side
from kerasdebug.diff.reproducer.case import FaultCase, giving
from kerasdebug.diff.reproducer.writing import write_reproducer
from kerasdebug.errors import KerasDebugWarning, UsageError
from kerasdebug.text import printable

_NO_VALUES = "The check gave no values for this row."
_NO_CASE = "the check kept nothing from which to write one"
_PICKLED_BYTES = 64 * 10**6


@dataclass(frozen=True, repr=False)
class Report:
    """How each layer on the target compares with the reference, for one batch.

    A report can be copied and pickled. A pickle holds the values of its faults and then of its
    first rows, until these pass 64 MB.

    Attributes:
        layers: Every layer's row, in the order in which the calls finish.
        reference: Where the reference ran.
        target: Where the target ran.
        output: The model's outputs, from a run on the target that nothing watched. Its verdict
            is `ok` when they agree.
        values: Gives both sides' values for a row's index, or None where there are none.
        why_no_values: Says in a sentence why `values` gives None for an index.
        note: Says how the check differs from what was asked for, if it does.
        step_rows: The rows of the rest of the training step: layer state, loss terms, updates and
            metrics. They are numbered after the layers.
        not_compared: What the check left out, in short sentences.
        differences: From `verify`: how the two machines differ, and the two models' settings.
        _culprit_case: Gives what `reproducer` writes its script from, or else the reason that there
            is none, as a clause.
    """

    layers: list[LayerDiff]
    reference: Side
    target: Side
    output: Metrics
    values: Callable[[int], LayerValues | None] = field(default=lambda index: None, compare=False)
    why_no_values: Callable[[int], str] = field(default=lambda index: _NO_VALUES, compare=False)
    note: str = ""
    step_rows: list[LayerDiff] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    _culprit_case: Callable[[], FaultCase | str] = field(default=lambda: _NO_CASE, compare=False)

    @property
    def rows(self) -> list[LayerDiff]:
        """`layers`, and then the rows of the rest of the training step."""
        return [*self.layers, *self.step_rows]

    @property
    def faults(self) -> list[LayerDiff]:
        """The rows at fault. Those that only inherit an error are not among them."""
        return [row for row in self.rows if row.verdict in FAULTS]

    @property
    def unchecked(self) -> list[LayerDiff]:
        """The rows that could not be judged. Each one's `cause` says why."""
        return [row for row in self.rows if row.verdict == "unchecked"]

    @property
    def culprit(self) -> LayerDiff | None:
        """The first fault in the step's order: forward, state, loss, backward, update, metric."""
        return find_culprit(self.rows)

    @property
    def by_harm(self) -> list[LayerDiff]:
        """The quantized layers, those whose error alone moves the outputs most coming first."""
        weighed = (layer for layer in self.layers if layer.harm >= 0)
        return sorted(weighed, key=lambda layer: -layer.harm)

    @property
    def output_error(self) -> float:
        """Relative L2 error of the model's worst output."""
        return self.output.carried_error

    @property
    def ok(self) -> bool:
        """No row is at fault, the outputs agree, and at least one layer was checked."""
        checked = any(layer.verdict != "unchecked" for layer in self.layers)
        return checked and not self.faults and self.output.verdict == "ok"

    def assert_ok(self, ignore: str | Iterable[str] = (), strict: bool = False) -> None:
        """Raise an AssertionError that holds this report, unless it is `ok`.

        Args:
            ignore: Globs of rows whose verdicts don't count, such as "block1" or "metric:*". A
                layer's name covers its state, regularizers and updates too. An ignored layer that
                is at fault, or raises, also excuses the outputs.
            strict: Whether an unchecked row fails too.
        """
        __tracebackhide__ = True
        patterns = as_patterns(ignore, "ignore")
        counted = [row for row in self.rows if not any(_is_named(p, row) for p in patterns)]
        verdicts = {row.verdict for row in counted}
        has_checked_layer = any(row.part == "layer" and row.verdict == "ok" for row in counted)
        if verdicts & FAULTS or not has_checked_layer:
            raise AssertionError(str(self))
        raising = {row.name for row in self.layers if row.forward.symptom == RAISES}
        is_excused = any(layer.verdict in FAULTS for layer in self.layers) or (
            raising and raising.isdisjoint(row.name for row in counted)
        )
        if self.output.verdict != "ok" and not is_excused:
            raise AssertionError(str(self))
        if strict and "unchecked" in verdicts:
            raise AssertionError(f"strict=True rejects unchecked rows.\n{self}")

    def export(self, path: str | os.PathLike[str], index: str | int = "0-9") -> Path:
        """Write both sides' values, for a bug report or a diff tool, and give the path.

        Warns if the culprit is left out, or a selected row has no values.

        Args:
            path: A .json, .zip or .npz file, or a new folder.
            index: Which rows: as in "0-3,9,10-100", "-1" for all, or "faults".
        """
        export = Export(self, index)
        written = export.save(path)
        for note in export.notes():
            warnings.warn(note, KerasDebugWarning, stacklevel=2)
        return written

    def reproducer(self, path: str | os.PathLike[str]) -> Path:
        """Write a short script that shows the culprit's fault by itself, and give the path.

        The script needs only Keras. It prints both sides' values, and exits with 1 while they
        differ. It is run in other processes, to make its input small and to see that it fails.
        Warns if it doesn't fail, or if the report comes from a log, whose script is never run.

        Args:
            path: A .py file. Large arrays go into a second file, whose name has ".npz" added.
        """
        written, doubt = write_reproducer(culprit_case_of(self), path)
        if doubt:
            warnings.warn(f"Wrote {written.name}. {doubt}", KerasDebugWarning, stacklevel=2)
        return written

    def __copy__(self) -> "Report":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Report":
        # The values are never changed, and may take gigabytes, so the copy shares them.
        lists = ("layers", "step_rows", "not_compared", "differences")
        return replace(self, **{name: copy.deepcopy(getattr(self, name), memo) for name in lists})

    def __getstate__(self) -> dict[str, Any]:
        kept = _PickledValues(self.rows, self.values, self.why_no_values)
        if not isinstance(case := self._culprit_case(), str) and case.nbytes > _PICKLED_BYTES:
            case = "its arrays were too large to be pickled with the report"
        functions = {"values": kept.get, "why_no_values": kept.why_missing}
        return vars(self) | functions | {"_culprit_case": giving(case)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Through the constructor, so that a field that an older pickle lacks gets its default.
        vars(self).update(vars(Report(**state)))

    def __bool__(self) -> bool:
        raise TypeError("A Report is neither true nor false. Use report.ok or report.assert_ok().")

    def __repr__(self) -> str:
        return render.as_text(self)

    def _repr_html_(self) -> str:
        return render.as_html(self)


def culprit_case_or_reason(report: Report) -> FaultCase | str:
    """Return what the culprit's reproducer is written from, or the reason that there is none."""
    return report._culprit_case()


def culprit_case_of(report: Report) -> FaultCase:
    """Return what the culprit's reproducer is written from, or raise if there is nothing."""
    if (culprit := report.culprit) is None:
        raise UsageError("No row is at fault, so there is nothing to reproduce.")
    if isinstance(case := culprit_case_or_reason(report), str):
        raise UsageError(printable(f"There is no reproducer for {culprit.name}: {case}."))
    return case


def _is_named(pattern: str, row: LayerDiff) -> bool:
    """Whether a glob names a row, with or without the "update:" or the like that it starts with."""
    bare = row.name if row.part == "layer" else row.name.rpartition(":")[2]
    return matches(pattern, row.name) or matches(pattern, bare)


class _PickledValues:
    """Holds the arrays that go into a report's pickle, which can't hold its model or its files."""

    def __init__(
        self,
        rows: list[LayerDiff],
        values: Callable[[int], LayerValues | None],
        why_no_values: Callable[[int], str],
    ) -> None:
        self._values: dict[int, LayerValues] = {}
        self._reasons: dict[int, str] = {}
        size = 0
        for index in dict.fromkeys(row.index for row in (*faults_in_step_order(rows), *rows)):
            if size > _PICKLED_BYTES:
                self._reasons[index] = "These values were too large to be pickled with the report."
            elif (found := values(index)) is None:
                self._reasons[index] = why_no_values(index)
            else:
                self._values[index] = found
                size += sum(array.nbytes for array in found.arrays().values())

    def get(self, index: int) -> LayerValues | None:
        return self._values.get(index)

    def why_missing(self, index: int) -> str:
        return self._reasons.get(index, _NO_VALUES)
