"""Finds a fault's place in the code."""

import contextlib
import inspect
import linecache
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import StepOperation
from kerasdebug.capture.statements.functions import function_of, users_functions
from kerasdebug.capture.subject import attributes_restored, stateless
from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.source.passes import StatementPasses
from kerasdebug.checker.source.rows import StatementGradients, StatementRow
from kerasdebug.diff.judging.gradient_evidence import GradientEvidence
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.judging.questions import Arrays, Row, TensorPair
from kerasdebug.diff.judging.statements import Symptom, blame_gradient, blame_value
from kerasdebug.diff.measure import measure


@dataclass(frozen=True)
class SourceLine:
    """A place in the code, as in "model.py:42", and the text of that line."""

    place: str
    code: str

    @staticmethod
    def at(file: str, line: int) -> "SourceLine":
        text = linecache.getline(file, line).strip()
        # By its name alone, a file of Keras would look like one of the user's.
        path, package = Path(file), Path(keras.__file__).parent
        is_keras = path.is_relative_to(package)
        name = path.relative_to(package.parent).as_posix() if is_keras else path.name
        return SourceLine(f"{name}:{line}", text)


def find_source(fault: FaultyCall, limits: Limits) -> SourceLine | None:
    """Return the line at which a row goes wrong, or None if it has no Python code.

    Where the line can't be told, that is the first line of the function that computes the row.
    """
    # The verdicts stand by now, so not even a lack of memory may cost the report.
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        if found := _faulty_line(fault, limits):
            return found
    with contextlib.suppress(Exception):
        return _first_line(function_of(_part_at_fault(fault)))
    operation = fault.call.operation
    with contextlib.suppress(Exception):  # What a Lambda was given need not be written in Python.
        return None if isinstance(operation, StepOperation) else _first_line(operation.call)
    return None


def _faulty_line(fault: FaultyCall, limits: Limits) -> SourceLine | None:
    sides = fault.passes.reference, fault.passes.target
    if any(x.is_recorded or x.self_check or not x.takes_feeds for x in sides):
        return None
    if fault.key is None or not users_functions(fault.call.operation):
        return None
    passes = StatementPasses(fault)
    if fault.gradient:
        row = _blamed_gradient(passes, fault.gradient, limits)
    else:
        row = _blamed_value(passes, fault, limits)
    if not (isinstance(row, StatementRow) and row.span.is_exact and row.span.statement.file):
        return None
    return SourceLine.at(row.span.statement.file, row.span.statement.line)


def _blamed_value(passes: StatementPasses, fault: FaultyCall, limits: Limits) -> Row | None:
    assert fault.key is not None
    key, fmt = fault.key, fault.passes.number_format(fault.call_name)
    reference, target = fault.passes.pair(key)
    if not measure(reference, passes.plain[key], fmt, limits).within_limits:
        return None  # Watched and by itself, it no longer computes what it did in the model.

    def spoilt_by(row: Row) -> Array:
        return passes.on_reference({slot: passes.own[slot] for slot in row.tensors()})[key]

    rows = [StatementRow(passes, span) for span in passes.spans]
    symptom = Symptom(TensorPair(passes.plain[key], target), fmt)
    return blame_value(rows, symptom, spoilt_by, limits)


def _blamed_gradient(
    passes: StatementPasses, evidence: GradientEvidence, limits: Limits
) -> Row | None:
    key, shapes = evidence.look.worst, passes.float_shapes
    symptom = Symptom(evidence.look.pair(key), evidence.row.number_format)
    flow = passes.gradients(passes.reference, {}, evidence.upstream, shapes)
    reference, target = (
        passes.gradients(side, passes.exact, flow, shapes)
        for side in (passes.reference, passes.target)
    )

    def spoilt_by(errors: Arrays) -> Array:
        # Gradients are linear in the upstream ones, so the errors go backward by themselves.
        moved = passes.gradients(passes.reference, {}, errors, {key: evidence.row.shapes[key]})
        return np.asarray(symptom.pair.reference + moved.get(key, 0))

    rows = (StatementGradients(passes, span, flow, reference) for span in reversed(passes.spans))
    reached = ((row, target) for row in rows if row.upstream and row.shapes)
    return blame_gradient(reached, symptom, spoilt_by, limits)


def _part_at_fault(fault: FaultyCall) -> Any:
    """The layer, or for a part of the step the user's loss, metric, regularizer or optimizer."""
    call, passes = fault.call, fault.passes
    if not isinstance(call.operation, StepOperation):
        return call.operation
    if len(parts := call.operation.parts()) == 1:
        return parts[0]
    inputs = [keras.ops.convert_to_tensor(passes.expected.values[s]) for s in call.slots("in")]
    results = call.result.fill([slot == fault.key for slot in call.slots("out")])
    named = results.items() if isinstance(results, dict) else ()
    name = next((name for name, x in named if any(keras.tree.flatten(x))), None)
    with (
        passes.backend.isolated(passes.subject.layers),
        attributes_restored(passes.subject.layers),
        stateless(passes.backend, [], passes.subject.weights.get),
    ):
        return call.operation.part_behind(call.arguments.fill(inputs)[1], name)


def _first_line(function: Any) -> SourceLine:
    code = inspect.unwrap(function).__code__
    file, line = code.co_filename, code.co_firstlineno
    after = linecache.getlines(file)[line - 1 :]
    if after and after[0].lstrip().startswith("@"):  # Python counts from the first decorator.
        line += next(at for at, text in enumerate(after) if text.lstrip().startswith("def "))
    return replace(SourceLine.at(file, line), code="")  # No line of it is to blame.
