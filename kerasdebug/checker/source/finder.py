"""Finds a fault's place in the code."""

import inspect
import linecache
import os
from dataclasses import dataclass

from kerasdebug.checker.faults.fault import Fault
from kerasdebug.diff.judging.limits import Limits


@dataclass(frozen=True)
class SourceLine:
    """A place in the code, as in "model.py:42", and the text of that line."""

    place: str
    code: str


def find_source(fault: Fault, limits: Limits) -> SourceLine | None:
    """Return the line at which a row goes wrong, or None if it has no Python code."""
    code = getattr(inspect.unwrap(type(fault.call.operation).call), "__code__", None)
    if code is None:
        return None
    text = linecache.getline(code.co_filename, code.co_firstlineno).strip()
    return SourceLine(f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}", text)
