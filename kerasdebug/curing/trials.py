"""Checks a model with some of its layers in float32, and remembers what came of it."""

import sys
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from kerasdebug.checker.compare import check_once
from kerasdebug.checker.options import Options
from kerasdebug.checker.sides import SameSides
from kerasdebug.curing.layers import LayerGraph
from kerasdebug.curing.result import error_in_words
from kerasdebug.diff.judging.causes import RAISES
from kerasdebug.diff.records import LayerDiff
from kerasdebug.diff.report import Report
from kerasdebug.errors import UsageError, is_out_of_memory
from kerasdebug.progress import progress
from kerasdebug.targets.request import Request
from kerasdebug.targets.runtimes.target import RuntimeTarget
from kerasdebug.targets.words import Words
from kerasdebug.text import count

_LONG_SECONDS = 10


@dataclass(frozen=True)
class CureTrial:
    """The result of one check.

    Attributes:
        ok: Whether the check passed.
        report: Its report, without the values. None if it didn't run.
        size: The bytes of the converted model, if there is one.
    """

    ok: bool
    report: Report | None = None
    size: int = 0

    @property
    def suspects(self) -> list[LayerDiff]:
        """The rows that are at fault, or that raise on the target."""
        if self.report is None:
            return []
        raising = [row for row in self.report.unchecked if row.symptom == RAISES]
        return [*self.report.faults, *raising]

    def __str__(self) -> str:
        if self.report is None:
            return "passes" if self.ok else "doesn't run"
        outcome = "passes" if self.ok else count(len(self.suspects), "fault")
        return f"{outcome}, output error {error_in_words(self.report.output_error)}"


class CureTrials:
    """Runs each check once, however often it is asked for.

    Attributes:
        checks: How many checks have run. For int8, each converts the model.
        exported: The converted model of the last check that passed.
    """

    def __init__(self, graph: LayerGraph, x: Any, y: Any, words: Words) -> None:
        self.checks, self.exported = 0, b""
        self._graph, self._x, self._y, self._words = graph, x, y, words
        self._done: dict[tuple[Words, frozenset[int]], CureTrial] = {}
        self._start = time.monotonic()

    def keeping(self, keep: Collection[str]) -> CureTrial:
        """Return the trial with these layers in float32."""
        return self._trial(self._words, keep, f"{count(len(keep), 'layer')} in float32")

    def in_float32(self) -> CureTrial:
        """Return the trial of the same target without 16 bits or int8."""
        words = self._words
        words = replace(words, precision="float32") if words.precision else Words("litert")
        return self._trial(words, (), "all in float32")

    def _trial(self, words: Words, keep: Collection[str], what: str) -> CureTrial:
        key = words, self._graph.ids(keep)
        if key not in self._done:
            self.checks += 1
            title = f"cure, check {self.checks}, with {what}"
            with progress(title):
                self._done[key] = self._check(words, keep)
            # A conversion shows its own progress in that line, and a notebook shows none of it.
            if sys.stderr and time.monotonic() - self._start > _LONG_SECONDS:
                print(f"kerasdebug: {title}: {self._done[key]}", file=sys.stderr, flush=True)
        return self._done[key]

    def _check(self, words: Words, keep: Collection[str]) -> CureTrial:
        options = replace(Options.parse(None, keep, 1.0, None, None), studies_faults=False)
        requests = Request(Words()), Request(words)
        try:
            report, target = check_once(self._graph.model, self._x, requests, options, self._y)
        except UsageError as error:
            if not self._done or is_out_of_memory(error):
                raise
            # With nothing left in 16 bits, the target may be the reference itself.
            return CureTrial(ok=isinstance(error, SameSides))
        exported = target.exported if isinstance(target, RuntimeTarget) else b""
        if report.ok and words == self._words:
            self.exported = exported
        # The values would hold on to every tensor of every check.
        bare = Report(
            report.layers,
            report.reference,
            report.target,
            report.output,
            step_rows=report.step_rows,
        )
        return CureTrial(report.ok, bare, len(exported))
