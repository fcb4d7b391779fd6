"""Names the weights and the rows of a step."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from kerasdebug.capture.calls import Call
from kerasdebug.diff.judging.questions import StepKind

_PREFIXES = {"regularizer": "loss:regularizer", "added loss": "loss:add_loss"}


def row_name(kind: StepKind, owner: str) -> str:
    """Return the name of a row of the step, given the layer or the weight that it belongs to."""
    return f"{_PREFIXES.get(kind, kind)}:{owner}"


def unique(name: str, taken: Container[str]) -> str:
    """Return a name, with "#2" or the next free number if it is taken."""
    number, found = 1, name
    while found in taken:
        number += 1
        found = f"{name}#{number}"
    return found


def weight_rows(calls: Mapping[str, Call]) -> dict[int, str]:
    """Return the innermost row that holds each weight, by the weight's `id`."""
    rows: dict[int, str] = {}
    for name, call in calls.items():  # Sublayers finish first.
        for weight in getattr(call.operation, "weights", ()):
            rows.setdefault(id(weight), name)
    return rows


def named_weights(weights: Iterable[Any], rows: Mapping[int, str]) -> dict[str, Any]:
    """Return weights by names such as "block/dense/kernel", whose first part is a row's name."""
    named: dict[str, Any] = {}
    for weight in weights:
        row = rows.get(id(weight))
        named[unique(f"{row}/{weight.name}" if row else weight.path, named)] = weight
    return named
