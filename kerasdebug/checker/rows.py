"""Judges each row: a first look at the own pass, and a second for the few that fail it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import is_dense_float
from kerasdebug.capture.calls import ROOT, Call, Plan, Slot
from kerasdebug.checker.looks import (
    count_nonfinite,
    largest_finite,
    measure_noise,
    rounding_shift,
    worst_of,
)
from kerasdebug.checker.passes import Passes
from kerasdebug.checker.replay import Operands, Replay, route
from kerasdebug.diff.judging import causes, limits
from kerasdebug.diff.judging.causes import (
    RANDOM,
    Evidence,
    Judgement,
    RowType,
    is_healthy,
    unchecked,
)
from kerasdebug.diff.measure import Measurement, measure, relative_error
from kerasdebug.diff.rounding import rounded
from kerasdebug.errors import brief
from kerasdebug.targets.protocol import Target, ends_the_check
from kerasdebug.targets.settings import unlike_settings

OK = Judgement("ok")


@dataclass(frozen=True)
class Outcome:
    """A row's judgement, and its worst tensor.

    Attributes:
        judgement: The verdict and its cause.
        slot: The worst tensor.
        first: That tensor against the reference as it ran.
        final: The same at the last look that was taken.
        is_unrepeatable: Whether its output differs between runs, whatever the side.
        harm: The error that a quantized row alone causes in the outputs.
        shift: How far rounding its inputs and weights alone moves it, where that was measured.
    """

    judgement: Judgement
    slot: Slot | None = None
    first: Measurement | None = None
    final: Measurement | None = None
    is_unrepeatable: bool = False
    harm: float = math.nan
    shift: float = 0.0


@dataclass(frozen=True)
class _SecondLook:
    slot: Slot
    measured: Measurement
    shift: float


class RowJudge:
    """Judges the rows of one check.

    Args:
        passes: The check.
        probe: The reference's model in eager float32, on which rounding is studied.
        tolerance: Multiplies every limit.
    """

    def __init__(self, passes: Passes, probe: Target, tolerance: float) -> None:
        self._passes = passes
        self._probe = probe
        self._tolerance = tolerance

    def judge(self, name: str, explain: bool = True) -> Outcome:
        """Judge a row. Without `explain`, every fault is just `wrong`."""
        passes = self._passes
        passes.memory.trim()
        call = passes.own.calls.get(name)
        if call is None:
            return Outcome(unchecked("the target has no such call, so its parent answers for it."))
        if call.error:
            return Outcome(causes.raised(call.error))
        slots = passes.compared(name)
        if not slots:
            return Outcome(OK if call.children else unchecked("it gives no tensor."))

        first = {slot: self._measure(name, slot, *passes.pair(slot)) for slot in slots}
        slot = worst_of(first)
        outcome = Outcome(OK, slot, first[slot], first[slot])
        failed = [slot for slot in slots if not is_healthy(first[slot])]
        if not failed and (other := self._other_draws(name)):
            return replace(outcome, judgement=other)
        if not failed:
            is_void = first[slots[0]].is_void  # Its first output.
            return replace(outcome, judgement=unchecked(causes.VOID)) if is_void else outcome
        if call.unshared_draws or passes.expected.calls[name].unshared_draws:
            return replace(outcome, judgement=unchecked(RANDOM), is_unrepeatable=True)
        try:
            return self._look_again(name, failed, first, explain)
        except Exception as error:
            if ends_the_check(error):
                raise
            # An eager kernel may refuse what a compiled one takes, such as an id past a table.
            if self._probe is not passes.reference and not passes.number_format(name).is_half:
                return RowJudge(passes, passes.reference, self._tolerance).judge(name, explain)
            cause = f"it differs, but raised when run alone to find out why ({brief(error)})."
            return replace(outcome, judgement=unchecked(cause))

    def _other_draws(self, name: str) -> Judgement | None:
        """Both sides were handed the same draws, which hides how each would have drawn."""
        passes, call = self._passes, self._passes.expected.calls[name]
        if not call.slots("draw"):
            return None
        layers = [x.layer_of(name, call.operation) for x in (passes.reference, passes.target)]
        if layers[0] is layers[1]:
            return None
        for key, ours, theirs in unlike_settings(*layers):
            if any(isinstance(x, float) for x in keras.tree.flatten(ours)):
                return causes.other_draws(key, ours, theirs)
        return None

    def _look_again(
        self, name: str, failed: list[Slot], first: Mapping[Slot, Measurement], explain: bool
    ) -> Outcome:
        passes, replay = self._passes, Replay(self._passes, name)
        slot = worst_of(first)
        operands = (*replay.exact.tensors.values(), *replay.exact.weights.values())
        if first[slot].nonfinite and any(map(count_nonfinite, operands)) and passes.nan_weight:
            cause = f"it is fed NaN or Inf, and {passes.nan_weight} has already turned NaN."
            return Outcome(unchecked(cause), slot, first[slot], first[slot])
        if (maker := self._spoiled_by(replay)) is not None:
            fmt = passes.number_format(maker).name
            cause = f"it is fed values that {self._label(maker)} has already lost in {fmt}."
            return Outcome(unchecked(cause), slot, first[slot], first[slot])

        look = self._second_look(name, replay, failed)
        measured = look.measured
        outcome = Outcome(OK, look.slot, first[look.slot], measured, shift=look.shift)
        if look.shift <= limits.MAX_ROUNDING_SHIFT and is_healthy(measured):
            if measured.limit < 1 or measured.error == 0 or self._is_excused(name, look):
                return outcome
            cause = "rounding alone moves its output so far that zeros would pass."
            return replace(outcome, judgement=unchecked(cause))
        if look.shift <= limits.MAX_ROUNDING_SHIFT and self._is_excused(name, look):
            return replace(outcome, final=Measurement(measured.size))
        if doubt := self._doubt_replay(replay, look.slot):
            return replace(outcome, judgement=unchecked(doubt), is_unrepeatable=doubt == RANDOM)
        if look.shift > limits.MAX_ROUNDING_SHIFT:
            outcome = replace(outcome, final=first[look.slot])
        if not explain:
            return replace(outcome, judgement=Judgement("wrong"))
        assert outcome.final is not None
        evidence = self._evidence(name, replay, replace(look, measured=outcome.final))
        return replace(outcome, judgement=causes.judge(evidence))

    def _spoiled_by(self, replay: Replay) -> str | None:
        """The earlier row whose output doesn't fit its own dtype, if this row is fed one."""
        for slot, exact in replay.exact.tensors.items():
            for maker, dtype in route(self._passes, self._passes.own, slot):
                lost = exact if maker is None else rounded(exact, [dtype])
                if lost is not exact and relative_error(exact, lost) > limits.MAX_OWN_ERROR:
                    return maker
        return None

    def _second_look(self, name: str, replay: Replay, slots: list[Slot]) -> _SecondLook:
        """Measure against the reference that the target's rounding gives, then allow for noise."""
        passes = self._passes
        pairs = {slot: passes.pair(slot) for slot in slots}
        expected = {slot: pair[0] for slot, pair in pairs.items()}
        ours, theirs = (replay.as_rounded_in(trace) for trace in (passes.expected, passes.own))
        centre: Mapping[Slot, Array] | None = None
        shifts = dict.fromkeys(slots, 0.0)
        if not ours.is_same(theirs):
            centre = replay.run(self._probe, theirs, slots)
            is_probe = self._probe is passes.reference
            before = expected if is_probe else replay.run(self._probe, ours, slots)
            for slot in centre.keys() & before.keys():
                shifts[slot] = rounding_shift(before[slot], centre[slot])
                expected[slot] = _moved(expected[slot], before[slot], centre[slot])

        def worst(noise: Mapping[Slot, Array]) -> _SecondLook:
            measured = {
                slot: self._measure(name, slot, expected[slot], pairs[slot][1], noise.get(slot))
                for slot in slots
            }
            most_moved = max(slots, key=shifts.__getitem__)
            slot = (
                most_moved if shifts[most_moved] > limits.MAX_ROUNDING_SHIFT else worst_of(measured)
            )
            return _SecondLook(slot, measured[slot], shifts[slot])

        look = worst({})
        is_decided = look.shift > limits.MAX_ROUNDING_SHIFT or look.measured.nonfinite
        if is_decided or is_healthy(look.measured):
            return look
        return worst(self._noise(name, replay, theirs, slots, centre))

    def _noise(
        self,
        name: str,
        replay: Replay,
        operands: Operands,
        slots: list[Slot],
        centre: Mapping[Slot, Array] | None,
    ) -> dict[Slot, Array]:
        if centre is None:
            centre = replay.run(self._probe, operands, slots)
        is_tiny = any(value.size < 4 for value in centre.values())
        return measure_noise(
            lambda change: replay.run(self._probe, operands.changed(change), slots),
            centre,
            self._passes.number_format(name),
            limits.TINY_LAYER_JITTERS if is_tiny else limits.LAYER_JITTERS,
        )

    def _is_excused(self, name: str, look: _SecondLook) -> bool:
        """Whether a 16-bit difference is one that matters to nobody."""
        passes, measured = self._passes, look.measured
        fmt = passes.number_format(name)
        if not fmt.is_half or measured.nonfinite or look.slot.role != "out":
            return False
        expected, actual = passes.pair(look.slot)
        if expected.dtype.kind in "biu" and expected.shape == actual.shape:
            # A comparison or an argmax flips at near ties.
            is_rare = np.mean(expected != actual) <= limits.MAX_OWN_ERROR
            return bool(is_rare) and self._clears_in_float32(name)
        # Probabilities near zero are measured against 1, not against themselves.
        is_small = measured.within_limits and measured.max_abs_error <= fmt.step
        return is_small and passes.gives_probabilities(name)

    def _doubt_replay(self, replay: Replay, slot: Slot) -> str | None:
        """Why running the row by itself says nothing about it, if that is so."""

        def run() -> Array | None:
            return replay.run(self._probe, replay.exact, [slot]).get(slot)

        def agree(one: Array | None, other: Array | None) -> bool:
            # Not equality: a GPU may add in another order each time.
            float32 = limits.FORMATS["float32"]
            return one is None or other is None or measure(one, other, float32).within_limits

        once, is_probe = run(), self._probe is self._passes.reference
        if is_probe and agree(self._passes.pair(slot)[0], once):
            return None
        if not agree(once, run()):
            return RANDOM
        return "it differs, but gives other values again when it runs alone." if is_probe else None

    def _evidence(self, name: str, replay: Replay, look: _SecondLook) -> Evidence:
        passes, call = self._passes, self._passes.expected.calls[name]
        fmt = passes.number_format(name)
        expected, actual = passes.pair(look.slot)
        evidence = Evidence(
            row_type=row_type(call),
            number_format=fmt,
            measured=look.measured,
            nonfinite_counts=(count_nonfinite(expected), count_nonfinite(actual)),
            shapes=None if expected.shape == actual.shape else (expected.shape, actual.shape),
            is_added_loss=look.slot.role == "loss",
            known_difference=passes.target.explain(passes.subject, name, call.operation),
        )
        if not fmt.is_half or not self._clears_in_float32(name):
            return evidence

        # Either side may be the one in 16 bits.
        theirs = passes.own.calls[name]
        target_is_coarse = limits.coarsest([theirs.compute_dtype, *theirs.dtypes.values()]).is_half
        trace = passes.own if target_is_coarse else passes.expected
        side = passes.target if target_is_coarse else passes.reference
        exact, narrow = replay.exact, replay.as_rounded_in(trace)
        inputs = [x for slot, x in exact.tensors.items() if narrow.tensors[slot] is not x]
        weights = [w for key, w in exact.weights.items() if narrow.weights[key] is not w]
        held = vars(call.operation).values()
        constants = [x for x in held if keras.ops.is_tensor(x) and is_dense_float(x)]
        has_nonfinite = any(map(count_nonfinite, exact.tensors.values()))
        with np.errstate(over="ignore", invalid="ignore"):
            squares = [np.square(x, dtype=np.float64).sum(axis=-1) for x in inputs if x.ndim]
        return replace(
            evidence,
            clears_in_float32=True,
            rounding_shift=look.shift,
            has_whole_inputs=any(np.array_equal(x, np.rint(x)) for x in inputs),
            largest_input=largest_finite(inputs),
            largest_weight=largest_finite(weights),
            largest_constant=largest_finite([*map(passes.backend.to_numpy, constants)]),
            largest_output=largest_finite([expected if target_is_coarse else actual]),
            largest_sum_of_squares=largest_finite(squares),
            nonfinite_op=None
            if has_nonfinite or fmt.name != "float16"
            else side.first_nonfinite_op(*replay.request(exact, [])),
        )

    def _clears_in_float32(self, name: str) -> bool:
        judge = self._in_float32
        return judge is None or judge.judge(name, explain=False).judgement.verdict != "wrong"

    @functools.cached_property
    def _in_float32(self) -> "RowJudge | None":
        """The same check without 16-bit layers, or None if both sides would then be one."""
        passes = self._passes
        reference, target = passes.reference.in_float32(), passes.target.in_float32()
        if target.side == reference.side:
            return None
        is_same = reference is passes.reference
        expected = passes.expected if is_same else passes.run(reference, Plan())
        wide = Passes(passes.backend, passes.subject, reference, target, expected, passes.memory)
        return RowJudge(wide, self._probe, self._tolerance)

    def _measure(
        self, name: str, slot: Slot, expected: Array, actual: Array, noise: Array | None = None
    ) -> Measurement:
        return measure(
            expected,
            actual,
            self._passes.number_format(name),
            noise=noise,
            channel_axis=self._passes.channel_axis(slot, expected.ndim),
            tolerance=self._tolerance,
        )

    def _label(self, name: str) -> str:
        return name or self._passes.subject.model.name


def row_type(call: Call) -> RowType:
    is_layer = isinstance(call.operation, keras.layers.Layer)
    return "model" if call.name == ROOT else "layer" if is_layer else "operation"


def _moved(expected: Array, before: Array, after: Array) -> Array:
    """Move the reference as the probe moved, so that a fault of the reference itself stays."""
    if before is expected or not (expected.shape == before.shape == after.shape):
        return after
    if expected.dtype.kind != "f":
        return np.where(before == after, expected, after)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(before), expected + (after - before), expected)
