"""Which of a model's tensors are logged, and under what names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kerasdebug.capture.backend import dtype_of, load_backend
from kerasdebug.capture.calls import Call, Slot, Tensor
from kerasdebug.capture.entries import build_for_input, subject_of_input
from kerasdebug.checker.sides import run_reference
from kerasdebug.summaries.tensors import is_real
from kerasdebug.targets.local import LocalTarget, Setup


@dataclass(frozen=True)
class Weight:
    """A trainable weight, with its layer and that layer's row name."""

    tag: str
    variable: Any
    row: str
    layer: Any


def weights_of(model: Any) -> list[Weight]:
    """Each trainable weight once, tagged `<layer>/<weight>`."""
    trainable = {id(variable) for variable in model.trainable_variables}
    found, seen = [], set()
    taken: Counter[str] = Counter()

    def distinct(path: str) -> str:
        taken[path] += 1
        return path if taken[path] == 1 else f"{path}#{taken[path]}"

    def visit(layer: Any, row: str) -> None:
        seen.add(id(layer))
        for variable in layer._trainable_variables:
            if id(variable) in trainable:
                trainable.remove(id(variable))
                tag = distinct(f"{row or model.name}/{variable.name}")
                found.append(Weight(tag, variable, row, layer))
        for child in layer._layers:
            if id(child) not in seen:
                visit(child, distinct(f"{row}/{child.name}" if row else child.name))

    visit(model, "")
    return found


def logged_rows(calls: Mapping[str, Call]) -> set[str]:
    """All rows but those that only hand on a sublayer's output."""
    return {
        name
        for name, call in calls.items()
        if not call.children
        or not (call.is_graph or all(slot in call.sources for slot in call.slots("out")))
    }


def named_outputs(values: Mapping[Slot, Tensor], model: Any) -> Iterator[tuple[str, Tensor]]:
    for slot, tensor in values.items():
        if is_real(dtype_of(tensor)):
            yield slot.row or model.name, tensor


def activations_of(model: Any, x: Any, training: bool) -> list[tuple[str, Tensor]]:
    """Each row's outputs in one eager pass, which leaves the model as it was."""
    backend = load_backend()
    build_for_input(backend, model, x)
    place = LocalTarget(backend, model, Setup(backend.devices()[0], "eager", None))
    trace = run_reference(place, subject_of_input(backend, model, x, training, {}))
    rows = logged_rows(trace.calls)
    outputs = {s: value for s, value in trace.values.items() if s.role == "out" and s.row in rows}
    return list(named_outputs(outputs, model))
