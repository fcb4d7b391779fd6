"""Answers the judge's questions about a row that can be run again by itself."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import is_dense_float
from kerasdebug.capture.calls import ROOT, Call, Plan, Slot, Tensor, Trace
from kerasdebug.checker.passes import Passes, as_rerun
from kerasdebug.checker.replay import LayerReplay, Operands, route
from kerasdebug.checker.rows import KerasRow
from kerasdebug.diff.judging.limits import coarsest, jitters_for
from kerasdebug.diff.judging.questions import Arrays, HalfValues, RerunFailed, TensorPair
from kerasdebug.diff.measure import count_nonfinite
from kerasdebug.diff.rounding import Change, jitter_size, measure_sensitivity


class LayerRow(KerasRow):
    """A layer or a plain operation, which the target ran on the reference's inputs."""

    def __init__(self, passes: Passes, name: str) -> None:
        super().__init__(passes, name)
        is_layer = isinstance(self._call.operation, keras.layers.Layer)
        self.kind = "model" if name == ROOT else "layer" if is_layer else "operation"
        self.reruns_on_reference = passes.probe is passes.reference
        self._rounded_results: Arrays | None = None
        if (on_target := passes.own.calls.get(name)) is None:
            self.obstacle = "the target has no such call, so its parent answers for it."
        elif reason := _why_incomparable(self._call) or _why_incomparable(on_target):
            self.obstacle = reason
        elif not self._call.children and not self._tensors:
            self.obstacle = "it gives no tensor."
        elif self.self_check == "again":  # It is meant to draw its own numbers.
            self.is_random = on_target.unshared_draws
        else:
            self.is_random = on_target.unshared_draws or self._call.unshared_draws

    @functools.cached_property
    def replay(self) -> LayerReplay:
        """Runs the row by itself."""
        return LayerReplay(self._passes, self.name)

    @functools.cached_property
    def rounded_operands(self) -> Operands:
        """Its operands as the target's layer got them."""
        return self.replay.as_rounded_in(self._passes.own)

    def tensors(self) -> list[Slot]:
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> list[Slot]:
        return self._passes.compared(self.name)

    def input_makers(self) -> Iterator[tuple[str, str, Array]]:
        for slot, exact in self.replay.exact.tensors.items():
            for maker, dtype in route(self._passes, self._passes.own, slot):
                if maker is not None and dtype is not None:
                    yield self._passes.label(maker), dtype, exact

    def nan_weight(self) -> str | None:
        return self._passes.nan_weight if self.replay.exact.has_nonfinite else None

    def different_draw_setting(self) -> tuple[str, object, object] | None:
        if not self._call.slots("draw"):
            return None
        passes = self._passes
        row = passes.subject, self.name, self._call.operation
        found = passes.target.different_float_setting(*row)
        return found or passes.reference.different_float_setting(*row)

    def masked_difference(self) -> Arrays:
        passes, slot = self._passes, Slot(self.name, "out", 0)
        if slot not in passes.masked_steps.masks:
            return {}
        expected = passes.expected_array(slot)
        difference = passes.backend.to_numpy(passes.own.values[slot]) - expected
        return {slot: difference - passes.masked_steps.zeroed(slot, difference)}

    def model_outputs_with_masks(self, keys: Sequence[Slot]) -> list[TensorPair]:
        passes, plain, to_numpy = self._passes, self._passes.plain, self._passes.backend.to_numpy
        if any(key.role != "out_mask" for key in keys):
            return []
        wanted = frozenset([*passes.output_slots, *(s for s in plain.values if s.role == "loss")])
        feeds = {s: passes.expected.values[s] for s in (key._replace(role="out") for key in keys)}

        def run(trace: Trace) -> Mapping[Slot, Tensor]:
            masks = {key: trace.values[key] for key in keys if key in trace.values}
            plan = Plan(wanted, passes.with_masks_and_draws({}) | feeds | masks, plain.calls)
            with as_rerun():
                return passes.probe.run(passes.subject, plan).values

        def array_in(values: Mapping[Slot, Tensor], slot: Slot) -> Array:
            return to_numpy(values[slot]) if slot in values else np.array([])

        # The outputs' own masks count too, since the loss uses them.
        both = run(passes.expected), run(passes.own)
        return [
            TensorPair(array_in(both[0], slot), array_in(both[1], slot))
            for slot in both[0].keys() | both[1].keys()
        ]

    def overridden_dtype(self) -> tuple[str, bool] | None:
        if self.kind == "operation" or not self._passes.overrides_dtypes:
            return None
        is_mixed = any(coarsest([x.compute_dtype]).is_narrow for x in self._passes.subject.layers)
        is_float32 = self._call.operation.compute_dtype == "float32"
        return self._passes.label(self.name), is_mixed and is_float32

    def with_other_draws(self, keys: Sequence[Slot], change: Change) -> Arrays:
        operands = self.rounded_operands
        draws = {slot: operands.tensors[slot] for slot in self._call.slots("draw")}
        changed = {slot: change(x) for slot, x in draws.items() if x.dtype.kind == "f"}
        if not changed:
            return {}
        return self._run(replace(operands, tensors={**operands.tensors, **changed}), keys)

    def rerun(self, key: Slot) -> Array | None:
        return self._run(self.replay.exact, [key]).get(key)

    def rounded(self, keys: Sequence[Slot]) -> dict[Slot, tuple[Array | None, Array]]:
        on_reference = self.replay.as_rounded_in(self._passes.expected)
        if on_reference.is_same(self.rounded_operands):
            return {}
        after = self._rounded_results = self._run(self.rounded_operands, keys)
        if self.reruns_on_reference:
            return {slot: (None, value) for slot, value in after.items()}
        before = self._run(on_reference, keys)
        return {slot: (before[slot], after[slot]) for slot in after.keys() & before.keys()}

    def sensitivity(self, keys: Sequence[Slot], by_scale: bool = False) -> Arrays:
        operands = self.rounded_operands
        unchanged = self._rounded_results or self._run(operands, keys)
        return measure_sensitivity(
            lambda change: self._run(operands.changed(change), keys),
            unchanged,
            jitters_for(value.size for value in unchanged.values()),
            jitter_size(self.number_format.name),
        )

    def in_float32(self) -> list["LayerRow"]:
        wide = self._passes.in_float32()
        if wide and self.name not in wide.expected.calls:
            raise RerunFailed("the model makes no such call in float32")
        return [LayerRow(wide, self.name)] if wide else []

    def half_values(self, key: Slot) -> HalfValues:
        passes, exact = self._passes, self.replay.exact
        narrow = self.replay.as_rounded_in(passes.own if self._is_target_half else passes.expected)
        held = vars(self._call.operation).values()
        return HalfValues(
            [x for slot, x in exact.tensors.items() if narrow.tensors[slot] is not x],
            [passes.pair(key)[0 if self._is_target_half else 1]],
            [w for weight, w in exact.weights.items() if narrow.weights[weight] is not w],
            [
                passes.backend.to_numpy(x)
                for x in held
                if keras.ops.is_tensor(x) and is_dense_float(x) and not passes.backend.is_traced(x)
            ],
        )

    def first_nonfinite_op(self, key: Slot) -> str | None:
        exact = self.replay.exact
        if self.number_format.name != "float16" or any(
            map(count_nonfinite, exact.tensors.values())
        ):
            return None
        side = self._passes.target if self._is_target_half else self._passes.reference
        with as_rerun():
            return side.first_nonfinite_op(*self.replay.request(exact, []))

    @property
    def _is_target_half(self) -> bool:
        """Either side may be the one in 16 bits."""
        call = self._passes.own.calls[self.name]
        return coarsest([call.compute_dtype, *call.dtypes.values()]).is_narrow

    def _run(self, operands: Operands, slots: Sequence[Slot]) -> Arrays:
        side = self._passes.reference if self.reruns_on_reference else self._passes.probe
        try:
            with as_rerun():
                found = self.replay.run(side, operands, slots)
            zeroed = self._passes.masked_steps.masks.keys() & found.keys()
            return found | {
                slot: self._passes.masked_steps.zeroed(slot, found[slot]) for slot in zeroed
            }
        except RerunFailed:
            if self.reruns_on_reference or self.number_format.is_narrow:
                raise
        # An eager kernel may refuse what a compiled one takes, such as an id past a table's end.
        self.reruns_on_reference = True
        return self._run(operands, slots)


def _why_incomparable(call: Call) -> str | None:
    return call.left_the_cpu or call.incomparable
