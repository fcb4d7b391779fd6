"""Runs the operations of a training step on both sides, each in its own dtypes."""

import functools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kerasdebug.capture.calls import Plan, Slot, StepOperation, Template, Tensor, Trace
from kerasdebug.capture.subject import EntryCall, Subject, layers_of
from kerasdebug.checker.passes import Passes, as_rerun
from kerasdebug.checker.sides import Sides
from kerasdebug.diff.judging.arithmetic import Product
from kerasdebug.diff.judging.limits import coarsest
from kerasdebug.targets.protocol import Target, TargetWrapper

# For each row: its operation, and its keyword arguments with an `Operand` for each tensor.
StepCalls = Mapping[str, tuple[StepOperation, Mapping[str, Any]]]


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that both sides are given.

    Attributes:
        value: Its values.
        dtypes: The dtypes that it has on the reference and on the target, where they may differ.
        mask: Its Keras mask.
        undecided: For a prediction or a logit, the value that a model that knows nothing gives.
    """

    value: Tensor
    dtypes: tuple[str, str] | None = None
    mask: Tensor | None = None
    undecided: float | None = None


def as_operands(nest: Any) -> Any:
    """Return a nest with each of its tensors as an `Operand`."""
    template, tensors = Template.split(nest)
    return template.fill([*map(Operand, tensors)])


def weight_dtypes(passes: Passes, weights: Iterable[Any]) -> dict[int, tuple[str, str]]:
    """Return the dtypes that the reference and the target store each weight in, by its `id`."""
    first, second = passes.reference.variable_dtypes(), passes.target.variable_dtypes()
    return {id(x): (first.get(id(x), x.dtype), second.get(id(x), x.dtype)) for x in weights}


class StepPasses(Passes):
    """The passes of some operations of a step. Each is an entry, so nothing needs to be fed.

    Attributes:
        undecided: `Operand.undecided` for each input that holds predictions or logits.
    """

    undecided: Mapping[Slot, float]

    @staticmethod
    def of(model_passes: Passes, calls: StepCalls) -> "StepPasses":
        """Run the reference, at the same moment of training. Raises `RerunFailed` if it can't."""
        entries, inputs = [], {}
        operands: dict[Slot, Operand] = {}
        for name, (operation, arguments) in calls.items():
            template, found = Template.split(
                ((), dict(arguments)), lambda x: isinstance(x, Operand)
            )
            slots = tuple(Slot(name, "in", position) for position in range(len(found)))
            entries.append(EntryCall(name, operation, template, slots))
            operands |= dict(zip(slots, found, strict=True))
        for slot, operand in operands.items():
            inputs[slot] = operand.value
            if operand.mask is not None:
                inputs[slot.mask] = operand.mask
        layers = tuple(x for entry in entries for x in layers_of(entry.operation))
        subject = replace(
            model_passes.subject,
            entries=tuple(entries),
            inputs=inputs,
            layers=layers,
            is_narrowed=True,
        )
        dtypes = [{s: x.dtypes[side] for s, x in operands.items() if x.dtypes} for side in (0, 1)]
        reference = _InDtypes(model_passes.reference, dtypes[0])
        probe = _InDtypes(model_passes.probe, _widened(dtypes[0]))
        is_probe = model_passes.probe is model_passes.reference and probe.dtypes == reference.dtypes
        sides = Sides(
            reference, _InDtypes(model_passes.target, dtypes[1]), reference if is_probe else probe
        )
        undecided = {s: x.undecided for s, x in operands.items() if x.undecided is not None}
        return _run_reference(model_passes, subject, sides, undecided)

    @functools.cached_property
    def own_plan(self) -> Plan:
        return Plan(frozenset(self.output_slots), self.with_masks_and_draws({}), self.plain.calls)

    def without(self, shortcut: str) -> "StepPasses":
        """Return the same passes, with each operation told to leave out this shortcut."""
        subject = without_shortcut(self.subject, shortcut)
        sides = Sides(self.reference, self.target, self.probe)
        return _run_reference(self, subject, sides, self.undecided)

    def on_sides(self, sides: Sides, plain: Trace) -> "StepPasses":
        passes = StepPasses(self.backend, self.subject, sides, plain, self.memory)
        passes.undecided = self.undecided
        return passes

    def release(self, keep: Container[Slot]) -> None:
        """Give back the room of these passes, but for the tensors that a report will hold."""
        for trace in filter(None, (self.plain, vars(self).get("own"))):
            dropped = {slot: value for slot, value in trace.values.items() if slot not in keep}
            self.memory.release(replace(trace, values=dropped))

    def arguments_of(self, name: str) -> Any:
        """Return a call's keyword arguments, with each tensor's slot in its place."""
        call = self.plain.calls[name]
        return call.arguments.fill(call.slots("in"))[1]

    def results_of(self, name: str) -> Any:
        """Return a call's result, with each tensor's slot in its place."""
        call = self.plain.calls[name]
        return call.result.fill(call.slots("out"))


def without_shortcut(subject: Subject, shortcut: str) -> Subject:
    """Return the same calls of a step's operations, each told to leave out this shortcut."""

    def plain(entry: EntryCall) -> EntryCall:
        args, kwargs = entry.arguments.nest
        return replace(entry, arguments=Template((args, {**kwargs, "without": shortcut})))

    return replace(subject, entries=tuple(map(plain, subject.entries)))


def _run_reference(
    like: Passes, subject: Subject, sides: Sides, undecided: Mapping[Slot, float]
) -> StepPasses:
    with as_rerun():
        plain = like.memory.keep(sides.reference.run(subject, Plan()))
    # The trace's copies count against the check's memory, and may be on disk.
    kept = {slot: plain.values.get(slot, value) for slot, value in subject.inputs.items()}
    sides = replace(sides, products=like.products)
    passes = StepPasses(like.backend, replace(subject, inputs=kept), sides, plain, like.memory)
    passes.undecided = undecided
    return passes


def _widened(dtypes: Mapping[Slot, str]) -> dict[Slot, str]:
    return {slot: "float32" if coarsest([x]).is_narrow else x for slot, x in dtypes.items()}


class _InDtypes(TargetWrapper):
    """A side that is given some inputs in the dtypes in which its own model would produce them."""

    def __init__(self, place: Target, dtypes: Mapping[Slot, str]) -> None:
        self.dtypes, self._place = dtypes, place
        self.self_check, self.is_recorded = place.self_check, place.is_recorded

    def run(self, subject: Subject, plan: Plan) -> Trace:
        return self._place.run(self._cast(subject), plan)

    def first_nonfinite_op(self, subject: Subject, plan: Plan) -> str | None:
        return self._place.first_nonfinite_op(self._cast(subject), plan)

    def products_in(self, subject: Subject, plan: Plan) -> frozenset[Product]:
        return self._place.products_in(self._cast(subject), plan)

    def explain(self, subject: Subject, row: str, operation: object) -> str | None:
        return self._place.explain(subject, row, operation)

    def in_float32(self) -> "_InDtypes":
        place, dtypes = self._place.in_float32(), _widened(self.dtypes)
        return self if place is self._place and dtypes == self.dtypes else _InDtypes(place, dtypes)

    def _cast(self, subject: Subject) -> Subject:
        def cast(entry: EntryCall) -> EntryCall:
            return replace(
                entry, dtypes={s: self.dtypes[s] for s in entry.input_slots if s in self.dtypes}
            )

        return replace(subject, entries=tuple(map(cast, subject.entries)))
