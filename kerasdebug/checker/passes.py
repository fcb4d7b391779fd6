"""The reference's pass and the target's own pass, and how their tensors pair up."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Call, Plan, Slot, Tensor, Trace
from kerasdebug.capture.subject import Subject
from kerasdebug.checker.looks import count_nonfinite
from kerasdebug.checker.memory import Memory
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.targets.protocol import Target


@dataclass
class Passes:
    """Both sides of one check, where each target layer was fed the reference's inputs.

    Where the target takes no feeds, each reference layer was fed the target's inputs instead.
    A row answers for its outputs, and for the inputs that it computes for its sublayers.
    """

    backend: Backend
    subject: Subject
    reference: Target
    target: Target
    expected: Trace
    memory: Memory
    _formats: dict[str, NumberFormat] = field(default_factory=dict)
    _plain: Trace | None = None

    @staticmethod
    def of(
        backend: Backend,
        subject: Subject,
        reference: Target,
        target: Target,
        plain: Trace,
        memory: Memory,
    ) -> "Passes":
        """Start from the reference's pass with nothing fed to it."""
        passes = Passes(backend, subject, reference, target, plain, memory, _plain=plain)
        if not target.takes_feeds:
            passes.expected = passes.run(reference, Plan(None, passes.handed_on))
        return passes

    def run(self, side: Target, plan: Plan) -> Trace:
        """A whole pass whose tensors count against the check's memory."""
        return self.memory.run(side, self.subject, plan)

    @property
    def plain(self) -> Trace:
        """The reference's pass with nothing fed to it."""
        return self._plain or self.expected

    @functools.cached_property
    def own(self) -> Trace:
        return self.run(self.target, self.own_plan if self.target.takes_feeds else Plan())

    @functools.cached_property
    def handed_on(self) -> Mapping[Slot, Tensor]:
        """The values that the layers of both sides start from."""
        if self.target.takes_feeds:
            return self.own_plan.feeds
        plain = self.plain.values
        fitting = {
            slot: value
            for slot, value in self.own.values.items()
            if slot in plain and tuple(value.shape) == tuple(plain[slot].shape)
        }
        return self.with_masks_and_draws(fitting)

    @functools.cached_property
    def own_plan(self) -> Plan:
        calls, values = self.expected.calls, self.expected.values
        watched = frozenset(slot for call in calls.values() for slot in _answers_for(call, calls))
        # A graph's outputs are its sublayers', and are only needed should it raise.
        wanted = [*watched, *(slot for c in calls.values() for slot in c.slots("out"))]
        feeds = {slot: values[slot] for slot in sorted(set(wanted)) if slot.role != "loss"}
        return Plan(watched, self.with_masks_and_draws(feeds), calls)

    def with_masks_and_draws(self, feeds: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
        values = self.expected.values
        masks = {slot.mask: values[slot.mask] for slot in feeds if slot.mask in values}
        return {**feeds, **masks, **self._draws}

    @functools.cached_property
    def _draws(self) -> dict[Slot, Tensor]:
        return {slot: value for slot, value in self.plain.values.items() if slot.role == "draw"}

    @functools.cached_property
    def nan_weight(self) -> str | None:
        """Once training has spoilt one, how each side hands NaN on is an effect, and no cause."""
        variables, weights = self.subject.variables.values(), self.subject.weights
        trainable = (v for v in variables if v.trainable and "float" in v.dtype)
        spoilt = (v for v in trainable if np.isnan(self.backend.to_numpy(weights[id(v)])).any())
        return next((str(v.path) for v in spoilt), None)

    def compared(self, name: str) -> list[Slot]:
        """The slots that a row answers for, as far as the target recorded them."""
        calls = self.expected.calls
        slots = [slot for slot in _answers_for(calls[name], calls) if slot in self.own.values]
        recorded = (self.expected.values, self.own.values)
        tensors = [slot for slot in slots if slot.role != "loss"]
        masks = [s.mask for s in tensors if any(s.mask in values for values in recorded)]
        # A loss is often a small difference of large terms, so only its NaN or Inf is judged.
        losses = [s for s in slots if s.role == "loss" and any(map(count_nonfinite, self.pair(s)))]
        return [*tensors, *masks, *losses]

    def pair(self, slot: Slot) -> tuple[Array, Array]:
        """The reference's and the target's values. A missing mask masks nothing."""
        sides = [trace.values.get(slot) for trace in (self.expected, self.own)]
        ours, theirs = (None if side is None else self.backend.to_numpy(side) for side in sides)
        if ours is None or theirs is None:
            present = theirs if ours is None else ours
            assert present is not None
            unmasked = np.ones_like(present)
            return (unmasked, present) if ours is None else (present, unmasked)
        return ours, theirs

    def number_format(self, name: str) -> NumberFormat:
        """The coarser side's real compute type for a row."""
        if name not in self._formats:
            self._formats[name] = self._find_format(name)
        return self._formats[name]

    def _find_format(self, name: str) -> NumberFormat:
        dtypes: list[str | None] = []
        for trace, side in ((self.expected, self.reference), (self.own, self.target)):
            call = trace.calls[name]
            found = [call.compute_dtype, *(call.dtypes[slot] for slot in call.slots("out"))]
            if call.autocast_dtype is None:
                found += [call.dtypes[slot] for slot in call.slots("in")]
            for child in filter(trace.calls.__contains__, call.children):
                found += trace.calls[child].dtypes.values()
            dtypes += [side.float32_format if dtype == "float32" else dtype for dtype in found]
        return limits.coarsest(dtypes)

    def gives_probabilities(self, name: str) -> bool:
        operation = self.expected.calls[name].operation
        activation = getattr(operation, "activation", type(operation))
        return getattr(activation, "__name__", "").lower() in ("sigmoid", "softmax")

    def channel_axis(self, slot: Slot, rank: int) -> int:
        layout = getattr(self.expected.calls[slot.row].operation, "data_format", None)
        return 1 if layout == "channels_first" and rank > 2 else -1


def _answers_for(call: Call, calls: Mapping[str, Call]) -> list[Slot]:
    if call.is_graph and call.children:
        return []
    inputs = (slot for child in call.children for slot in calls[child].slots("in"))
    return [*call.slots("out"), *inputs, *call.slots("loss")]
