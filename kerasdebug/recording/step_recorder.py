"""Keeps what a side gives for the losses, the metrics and the update of a step."""

from collections.abc import Iterator, Mapping

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Call, Plan, Trace
from kerasdebug.capture.step.losses import BatchMetrics
from kerasdebug.capture.step.update import Update
from kerasdebug.capture.subject import Subject
from kerasdebug.checker.step.passes import without_shortcut
from kerasdebug.diff.judging.questions import RerunFailed
from kerasdebug.recording.step_keys import CallKeys, StepKeys
from kerasdebug.targets.protocol import Target, TargetWrapper


class StepRecorder(TargetWrapper):
    """Takes the reference's place in a check of a step, and is asked just what `verify` will ask.

    Attributes:
        arrays: What it has kept, by the keys of `StepKeys`.
    """

    is_recorded = True

    def __init__(self, backend: Backend, place: Target, numbers: Mapping[int, int]) -> None:
        self.arrays: dict[str, Array] = {}
        self._backend, self._place, self._keys = backend, place, StepKeys(numbers)
        self._last: dict[str, CallKeys] = {}

    def in_float32(self) -> Target:
        raise RerunFailed("only the step itself is recorded")

    def run(self, subject: Subject, plan: Plan) -> Trace:
        trace = self._place.run(subject, plan)
        if plan.pull:
            scale = np.float32(np.max(next(iter(plan.pull.seeds.values()))))
            for slot, gradient in trace.values.items():
                if key := self._last[slot.row].gradients.get(slot):
                    self.arrays[key] = np.asarray(self._backend.to_numpy(gradient) / scale)
        elif plan.record is None:
            self._last = self._keep(trace)
            # These say why a loss or an update differs between backends.
            for shortcut in {x for call in trace.calls.values() for x in _shortcuts(call, trace)}:
                self._keep(self._place.run(without_shortcut(subject, shortcut), plan))
        return trace

    def _keep(self, trace: Trace) -> dict[str, CallKeys]:
        found = {name: self._keys.of(call) for name, call in trace.calls.items()}
        for keys in found.values():
            for slot, key in (*keys.inputs.items(), *keys.results.items()):
                self.arrays[key] = self._backend.to_numpy(trace.values[slot])
        return found


def _shortcuts(call: Call, trace: Trace) -> Iterator[str]:
    """The shortcuts that a backend could take in a call."""
    given = call.arguments.nest[1]
    if given.get("without"):
        return
    if isinstance(call.operation, Update):
        yield from ["sparse"] if given["lookups"] else []
    elif isinstance(call.operation, BatchMetrics):
        yield from ["softmax", "sigmoid"] if any(given["logits"]) else []
        yield from ["mask"] if any(s.mask in trace.values for s in call.slots("in")) else []
    else:
        yield from (activation[0] for activation in given.get("activations", ()) if activation)
