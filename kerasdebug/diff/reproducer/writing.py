"""Makes a reproducer small, runs it, and saves it."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kerasdebug.diff.measure import count_nonfinite, largest_finite
from kerasdebug.diff.reproducer import running
from kerasdebug.diff.reproducer.case import FaultCase, largest_gap, tolerance_for
from kerasdebug.diff.reproducer.running import ScriptFailed, SideProcesses
from kerasdebug.diff.reproducer.script import DATA_SUFFIX, Script, write_script
from kerasdebug.diff.reproducer.shrinking import shrink
from kerasdebug.errors import UsageError
from kerasdebug.paths import local_path
from kerasdebug.progress import progress

NOT_RUN = "It was written from a log, and has not been run."

_SHRINKING_SECONDS = 120
_VANISHED = 0.01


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
    values = first = processes.values(case)
    gap, size = largest_gap(*first), largest_finite(first[:1])
    if gap <= case.tolerance:
        raise ScriptFailed("the two sides agree when the culprit is made anew, and runs by itself")
    deadline, small = time.monotonic() + _SHRINKING_SECONDS, case

    def shows_fault(candidate: FaultCase) -> bool:
        nonlocal values, small
        if time.monotonic() > deadline:
            return False
        show(f"trying {_count_inputs(candidate):,} input values")
        try:
            found = processes.values(candidate)
        except ScriptFailed:
            return False
        new_gap, new_size = largest_gap(*found), largest_finite(found[:1])
        # Larger values have larger rounding errors, which must not pass for the fault.
        least = gap / 2 * max(1.0, new_size / size if size else 1.0)
        if new_gap < least or math.isinf(new_gap) != math.isinf(gap):
            return False
        # Beside NaN, the tolerance comes from the reference alone. It must not be cut down to zero.
        has_vanished = new_size < _VANISHED * largest_finite(values[:1])
        is_cut = _count_inputs(candidate) < _count_inputs(small)
        if math.isinf(gap) and is_cut and has_vanished and not count_nonfinite(found[0]):
            return False
        values, small = found, candidate
        return True

    if case.sides[0].execution != "recorded":  # A recording has no values for other inputs.
        shrink(case, shows_fault)
    return replace(small, tolerance=tolerance_for(*values, case.rounding_share))


def _count_inputs(case: FaultCase) -> int:
    return sum(values.size for values in case.inputs.values())
