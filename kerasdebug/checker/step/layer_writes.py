"""The rows for what layers give besides their outputs: new state, and added losses.

The model's own passes have recorded both, with each layer fed the reference's inputs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from kerasdebug.checker.passes import Passes
from kerasdebug.checker.step.rows import RowSpec, SharedCall, StepRow
from kerasdebug.diff.judging.outcomes import Outcome


def state_rows(
    passes: Passes, layers: Mapping[str, Outcome], names: Mapping[int, str]
) -> Iterator[StepRow]:
    """Yield a row for each variable that one of these layers writes, at its first such call."""
    seen: set[int] = set()
    for name, call in passes.expected.calls.items():
        shared = SharedCall(passes, name)
        for slot in call.writes:
            variable: Any = call.operation.weights[slot.position]
            is_first = id(variable) not in seen
            seen.add(id(variable))
            if is_first and name in layers:
                old = {slot: passes.subject.weights[id(variable)]}
                kind, tensors = type(call.operation).__name__, {slot: str(variable.name)}
                spec = RowSpec(f"state:{names[id(variable)]}", "state", kind, tensors, old)
                yield StepRow(shared, spec, layers[name])


def added_loss_rows(
    passes: Passes, layers: Mapping[str, Outcome], total_loss: float
) -> Iterator[StepRow]:
    """Yield a row for each of these layers that adds a loss."""
    for name, call in passes.expected.calls.items():
        if name in layers and (slots := call.slots("loss")):
            row, kind = f"loss:add_loss:{passes.label(name)}", type(call.operation).__name__
            tensors = dict.fromkeys(slots, "its value")
            spec = RowSpec(row, "added loss", kind, tensors, total_loss=total_loss)
            yield StepRow(SharedCall(passes, name), spec, layers[name])
