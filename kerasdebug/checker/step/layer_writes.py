"""The rows for what layers give besides their outputs: new state, and added losses.

The model's own passes have recorded both, with each layer fed the reference's inputs.
"""

from collections.abc import Iterator, Mapping

from kerasdebug.capture.subject import writable_variables
from kerasdebug.checker.passes import Passes
from kerasdebug.checker.step.names import row_name, unique
from kerasdebug.checker.step.rows import RowSpec, SharedCall, StepRow
from kerasdebug.diff.judging.outcomes import Outcome


def state_rows(passes: Passes, layers: Mapping[str, Outcome]) -> Iterator[StepRow]:
    """Yield a row for each variable that one of these layers writes, at its first such call."""
    seen: set[int] = set()
    names: set[str] = set()
    for name, call in passes.expected.calls.items():
        shared = SharedCall(passes, name)
        on_target = passes.own.calls.get(name, call)
        for slot in {**call.writes, **on_target.writes}:
            variable = writable_variables(call.operation)[slot.position]
            is_first = id(variable) not in seen
            seen.add(id(variable))
            if is_first and name in layers:
                names.add(row := unique(f"state:{passes.label(name)}/{variable.name}", names))
                old = passes.subject.weights.get(id(variable))
                old = {slot: passes.backend.read(variable) if old is None else old}
                kind, tensors = type(call.operation).__name__, {slot: str(variable.name)}
                yield StepRow(shared, RowSpec(row, "state", kind, tensors, old), layers[name])


def added_loss_rows(
    passes: Passes, layers: Mapping[str, Outcome], total_loss: float
) -> Iterator[StepRow]:
    """Yield a row for each of these layers that adds a loss."""
    for name, call in passes.expected.calls.items():
        if name in layers and (slots := call.slots("loss")):
            row, kind = row_name("added loss", passes.label(name)), type(call.operation).__name__
            tensors = dict.fromkeys(slots, "its value")
            spec = RowSpec(row, "added loss", kind, tensors, total_loss=total_loss)
            yield StepRow(SharedCall(passes, name), spec, layers[name])
