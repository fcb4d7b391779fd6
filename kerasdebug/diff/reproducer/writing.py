"""Makes a reproducer small, runs it, and saves it."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.measure import largest_finite
from kerasdebug.diff.reproducer import running
from kerasdebug.diff.reproducer.case import FaultCase
from kerasdebug.diff.reproducer.running import ScriptFailed, SideProcesses
from kerasdebug.diff.reproducer.script import DATA_SUFFIX, Script, write_script
from kerasdebug.diff.reproducer.shrinking import shrink
from kerasdebug.errors import UsageError
from kerasdebug.paths import local_path
from kerasdebug.progress import progress
from kerasdebug.text import printable

if TYPE_CHECKING:
    from kerasdebug.diff.report import Report

NOT_RUN = "It was written from a log, and has not been run."

_SHRINKING_SECONDS = 120


def culprit_case_of(report: "Report") -> FaultCase:
    """Return what the culprit's script is written from, or raise if there is nothing."""
    if (culprit := report.culprit) is None:
        raise UsageError("No row is at fault, so there is nothing to reproduce.")
    if isinstance(case := report._culprit_case(), str):
        raise UsageError(printable(f"There is no reproducer for {culprit.name}: {case}."))
    return case


def script_from_log(case: FaultCase) -> Script:
    """Return the script of a stored case, which says that it has not been run."""
    return write_script(case, NOT_RUN)


def script_path(path: str | os.PathLike[str]) -> Path:
    """Return where a script goes, or raise if that is no place for one."""
    if (found := local_path(path, "path")).suffix != ".py":
        raise UsageError(f"A reproducer is a Python script, so {found.name!r} must end in .py.")
    return found


def write_reproducer(case: FaultCase, path: str | os.PathLike[str]) -> tuple[Path, str]:
    """Save a case's script, and return its path, and why it is not known to show the fault.

    The reason is empty if the script was run and did show it.
    """
    destination = script_path(path)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kerasdebug", dir=destination.parent) as scratch:
            draft = Path(scratch, "reproducer.py")
            script, doubt = (
                (script_from_log(case), NOT_RUN) if case.is_from_log else _tried(case, draft)
            )
            running.save(script, draft)
            if script.data is not None:
                os.replace(f"{draft}{DATA_SUFFIX}", f"{destination}{DATA_SUFFIX}")
            draft.replace(destination)
    except OSError as error:
        raise UsageError(f"Cannot write {str(destination)!r}: {error.strerror}.") from error
    return destination, doubt


def _tried(case: FaultCase, draft: Path) -> tuple[Script, str]:
    """Return the smallest script that shows the fault, or else the whole one and the reason."""
    with progress("writing a reproducer") as show:
        try:
            with contextlib.ExitStack() as stack:
                small = _smallest(case, SideProcesses(case, draft.parent, stack), show)
            show("running it in a new process")
            for each in dict.fromkeys((small, case)):
                script = write_script(each, "They did when it was written.")
                running.save(script, draft)
                if running.sides_differ(draft):
                    return script, ""
            reason = "the fault doesn't show in a new process"
        except ScriptFailed as error:
            reason = str(error)
    doubt = f"It was run, and does not reproduce the fault: {reason}."
    return write_script(case, "It was run, and does NOT reproduce the fault."), doubt


def _smallest(case: FaultCase, processes: SideProcesses, show: Callable[[str], None]) -> FaultCase:
    first = processes.values(case)
    if _agree(*first, case.tolerance):
        raise ScriptFailed("the two sides agree when the culprit runs by itself")
    if case.sides[0].execution == "recorded":
        return case  # A recording has no values for other inputs.
    is_nonfinite, size = not _agree(*first, math.inf), largest_finite(first[:1])
    deadline, tolerance = time.monotonic() + _SHRINKING_SECONDS, case.tolerance

    def shows_fault(candidate: FaultCase) -> bool:
        nonlocal tolerance
        if time.monotonic() > deadline:
            return False
        show(f"trying {sum(x.size for x in candidate.inputs.values()):,} input values")
        try:
            found = processes.values(candidate)
        except ScriptFailed:
            return False
        # Larger values have larger rounding errors, which must not pass for the fault.
        scaled = case.tolerance * max(1.0, largest_finite(found[:1]) / size if size else 1.0)
        if _agree(*found, scaled) or _agree(*found, math.inf) == is_nonfinite:
            return False
        tolerance = scaled
        return True

    return replace(shrink(case, shows_fault), tolerance=tolerance)


def _agree(reference: Array, target: Array, tolerance: float) -> bool:
    """As the script decides it. With an infinite tolerance, only shapes, NaN and Inf can differ."""
    is_same_shape, most = reference.shape == target.shape, min(tolerance, 1e300)
    return is_same_shape and bool(np.allclose(target, reference, 0, float(f"{most:.2g}"), True))
