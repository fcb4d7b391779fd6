"""Judges each operation: a first look at the own pass, and a second for the few that fail it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from kerasdebug.arrays import Array
from kerasdebug.checker import looks
from kerasdebug.diff.judging import causes, limits
from kerasdebug.diff.judging.causes import Evidence, Judgement, is_healthy, unchecked
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.diff.measure import Measurement, measure, relative_error
from kerasdebug.diff.rounding import rounded
from kerasdebug.errors import brief
from kerasdebug.sessions import replay
from kerasdebug.sessions.forward import Forward
from kerasdebug.sessions.graphs import Op
from kerasdebug.sessions.places import REFERENCE, Place
from kerasdebug.sessions.replay import DtypeOf, Replay
from kerasdebug.sessions.runs import Values

Operands = dict[tuple[Op, int], Array]

# A layer keeps such values to itself: the mean of what was just centred, say.
_RESIDUE = unchecked("its output is zero but for rounding, on the reference too.")


@dataclass(frozen=True)
class Outcome:
    """An operation's judgement, its worst tensor's name, and the first and last look at that."""

    judgement: Judgement
    tensor: str | None = None
    first: Measurement | None = None
    final: Measurement | None = None
    shift: float = 0.0


class OwnPass:
    """Runs operations in one place, each from inputs of its own.

    Attributes:
        errors: Why an operation can't run there.
    """

    def __init__(self, forward: Forward, place: Place, dtype_of: DtypeOf) -> None:
        self.place, self.dtype_of = place, dtype_of
        self.errors: dict[Op, str] = {}
        self._forward = forward
        self._replays: dict[Op, Replay] = {}
        self._parts: dict[Replay, Sequence[Op]] = {}

    def run(self, ops: Sequence[Op], operands: Callable[[Sequence[Op]], Operands]) -> Values:
        """What is built for some operations is kept, and runs for all of them from then on."""
        values: Values = {}
        for part in dict.fromkeys(self._replays[op] for op in ops if op in self._replays):
            values |= part.run(operands(self._parts[part]))
        new = [op for op in ops if op not in self._replays and op not in self.errors]
        return values | self._run_new(new, operands) if new else values

    def replay_of(self, op: Op) -> Replay:
        return self._replays[op]

    def _run_new(self, ops: Sequence[Op], operands: Callable[[Sequence[Op]], Operands]) -> Values:
        try:
            part = replay.separate(self.place, ops, self._forward, self.dtype_of)
            values = part.run(operands(ops))
        except (tf.errors.OpError, TypeError) as error:
            if len(ops) == 1:
                self.errors[ops[0]] = brief(error)
                return {}
            # Bisect by type first, since a missing kernel fails every operation of its type.
            ops, half = sorted(ops, key=lambda op: op.type), len(ops) // 2
            return self._run_new(ops[:half], operands) | self._run_new(ops[half:], operands)
        self._parts[part] = ops
        self._replays |= dict.fromkeys(ops, part)
        return values


class RowJudge:
    """Judges operations on one target, check after check.

    Args:
        forward: The operations' graph.
        own: The target.
        probe: The reference, on which rounding is studied.
        tolerance: Multiplies every limit.
    """

    def __init__(self, forward: Forward, own: OwnPass, probe: OwnPass, tolerance: float) -> None:
        self._forward = forward
        self._own = own
        self._probe = probe
        self._tolerance = tolerance
        self._float32 = "tf32" if own.place.uses_tf32 else "float32"
        self._formats: dict[Op, NumberFormat] = {}

    def judge(
        self, ops: Sequence[Op], expected: Values, explain: bool = True
    ) -> tuple[dict[Op, Outcome], Values]:
        """Give the outcomes and the own pass. Without `explain`, every fault is just `wrong`."""
        actual = self._own.run(ops, lambda some: _operands(some, expected))
        outcomes = {op: self._first_look(op, expected, actual) for op in ops}
        failed = [op for op in ops if (x := outcomes[op].first) and not is_healthy(x)]
        for op in failed:
            if (cause := self._spoiled(op, expected)) is not None:
                outcomes[op] = replace(outcomes[op], judgement=unchecked(cause))
        suspects = {op: outcomes[op] for op in failed if outcomes[op].judgement.verdict == "ok"}
        outcomes |= self._second_look(suspects, expected, actual)
        for op in suspects:
            live = (self._forward.maker(x) for x in op.inputs if self._forward.is_live(x))
            if {x in outcomes and outcomes[x].judgement is _RESIDUE for x in live} == {True}:
                outcomes[op] = replace(outcomes[op], judgement=_RESIDUE)
        faults = [op for op in suspects if outcomes[op].judgement.verdict == "wrong"]
        if explain and faults:
            cleared = self._clear_in_float32(faults, expected)
            for op in faults:
                evidence = self._evidence(op, outcomes[op], expected, actual, op in cleared)
                outcomes[op] = replace(outcomes[op], judgement=causes.judge(evidence))
        return outcomes, actual

    def number_format(self, op: Op) -> NumberFormat:
        """The coarsest that it really ran in, and never finer than the reference."""
        if op not in self._formats:
            self._formats[op] = limits.coarsest([self._float32, *self._dtypes(op)])
        return self._formats[op]

    def _dtypes(self, op: Op) -> list[str]:
        given = self._own.replay_of(op).dtypes
        outputs = [given[x.name] for x in self._forward.results(op)]
        return replay.input_dtypes(op, self._own.dtype_of(op)) + outputs

    def _first_look(self, op: Op, expected: Values, actual: Values) -> Outcome:
        if op in self._own.errors:
            return Outcome(causes.raised(self._own.errors[op]))
        names = [x.name for x in self._forward.results(op)]
        device = self._own.replay_of(op).device_of(names[0])
        if device not in (None, self._own.place.device):
            return Outcome(unchecked(f"TensorFlow put it on {device}, and not on the target."))
        measured = {x: self._measure(op, expected[x], actual[x]) for x in names}
        name = looks.worst_of(measured)
        return Outcome(Judgement("ok"), name, measured[name], measured[name])

    def _spoiled(self, op: Op, expected: Values) -> str | None:
        """Whether it is fed a value that doesn't fit the dtype of the operation that made it."""
        for tensor in op.inputs:
            maker, exact = self._forward.maker(tensor), expected[tensor.name]
            if maker in self._formats and (fmt := self._formats[maker]).is_half:
                lost = rounded(exact, [fmt.name])
                if lost is not exact and relative_error(exact, lost) > limits.MAX_OWN_ERROR:
                    return f"it is fed values that {maker.name} has already lost in {fmt.name}."
        return None

    def _rounded_operands(self, ops: Sequence[Op], expected: Values) -> Operands:
        return {
            (op, at): rounded(expected[op.inputs[at].name], [dtype])
            for op in ops
            for at, dtype in enumerate(replay.input_dtypes(op, self._own.dtype_of(op)))
        }

    def _second_look(
        self, suspects: Mapping[Op, Outcome], expected: Values, actual: Values
    ) -> dict[Op, Outcome]:
        """Measure against the reference that the target's rounding gives, and allow for noise."""

        def probe(ops: Sequence[Op], change: Callable[[Array], Array]) -> Values:
            return self._probe.run(
                ops,
                lambda some: {
                    k: change(x) for k, x in self._rounded_operands(some, expected).items()
                },
            )

        def look(op: Op, noise: Values) -> Outcome:
            names = [x.name for x in self._forward.results(op)]
            shifts = {x: looks.rounding_shift(expected[x], centre[x]) for x in names}
            moved = max(names, key=shifts.__getitem__)
            measured = {x: self._measure(op, centre[x], actual[x], noise.get(x)) for x in names}
            name = looks.worst_of(measured)
            first = self._measure(op, expected[name], actual[name])
            # Such an output is too coarse to show the noise of each channel or element.
            is_explained = measured[name].rms_ratio <= 1
            if is_explained and self._is_residue(op, expected[name], noise.get(name)):
                return Outcome(_RESIDUE, name, first, measured[name])
            if shifts[moved] > limits.MAX_ROUNDING_SHIFT:
                first = self._measure(op, expected[moved], actual[moved])
                return Outcome(Judgement("wrong"), moved, first, first, shifts[moved])
            return Outcome(_judgement(measured[name]), name, first, measured[name], shifts[name])

        centre = probe(list(suspects), lambda values: values)
        outcomes = {op: look(op, {}) for op in suspects}
        groups: dict[tuple[NumberFormat, int], list[Op]] = {}
        for op, outcome in outcomes.items():
            if outcome.judgement.verdict == "wrong" and outcome.final:
                is_tiny = outcome.final.size < 4
                jitters = limits.TINY_LAYER_JITTERS if is_tiny else limits.LAYER_JITTERS
                groups.setdefault((self.number_format(op), jitters), []).append(op)
        for (fmt, jitters), ops in groups.items():
            middle = {x.name: centre[x.name] for op in ops for x in self._forward.results(op)}
            noise = looks.measure_noise(functools.partial(probe, ops), middle, fmt, jitters)
            outcomes |= {op: look(op, noise) for op in ops}
        return outcomes

    def _is_residue(self, op: Op, expected: Array, noise: Array | None) -> bool:
        """Whether float32's own rounding could account for all of the reference's output."""
        in_float32 = limits.FORMATS["float32"].step / self.number_format(op).step
        return noise is not None and bool(np.abs(expected).sum() < noise.sum() * in_float32)

    def _clear_in_float32(self, faults: Sequence[Op], expected: Values) -> set[Op]:
        narrow = [op for op in faults if self.number_format(op).is_half]
        if self._in_float32 is None:
            return set(narrow)
        outcomes, _ = self._in_float32.judge(narrow, expected, explain=False)
        return {op for op in narrow if outcomes[op].judgement.verdict != "wrong"}

    @functools.cached_property
    def _in_float32(self) -> "RowJudge | None":
        """The same target without 16-bit operations, or None if that is the reference."""
        place = replace(self._own.place, precision="float32")
        if place == REFERENCE:
            return None
        own = OwnPass(self._forward, place, self._probe.dtype_of)
        return RowJudge(self._forward, own, self._probe, self._tolerance)

    def _evidence(
        self, op: Op, outcome: Outcome, expected: Values, actual: Values, clears: bool
    ) -> Evidence:
        assert outcome.tensor is not None
        assert outcome.final is not None
        ours, theirs = expected[outcome.tensor], actual[outcome.tensor]
        exact, narrow = _operands([op], expected), self._rounded_operands([op], expected)
        inputs = [x for key, x in exact.items() if narrow[key] is not x]
        has_nonfinite = any(map(looks.count_nonfinite, (*exact.values(), ours)))
        return Evidence(
            row_type="operation",
            number_format=self.number_format(op),
            measured=outcome.final,
            clears_in_float32=clears,
            rounding_shift=outcome.shift,
            has_whole_inputs=any(x.size > 1 and np.array_equal(x, np.rint(x)) for x in inputs),
            largest_input=looks.largest_finite(inputs),
            largest_output=looks.largest_finite([ours]),
            nonfinite_op=op.type if looks.count_nonfinite(theirs) and not has_nonfinite else None,
            nonfinite_counts=(looks.count_nonfinite(ours), looks.count_nonfinite(theirs)),
            shapes=None if ours.shape == theirs.shape else (ours.shape, theirs.shape),
        )

    def _measure(
        self, op: Op, expected: Array, actual: Array, noise: Array | None = None
    ) -> Measurement:
        fmt, axis = self.number_format(op), channel_axis(op, expected)
        return measure(
            expected, actual, fmt, noise=noise, channel_axis=axis, tolerance=self._tolerance
        )


def channel_axis(op: Op, values: Array) -> int:
    has_layout = values.ndim > 2 and any(x.name == "data_format" for x in op.op_def.attr)
    return 1 if has_layout and op.get_attr("data_format").startswith(b"NC") else -1


def _operands(ops: Sequence[Op], expected: Values) -> Operands:
    return {(op, at): expected[x.name] for op in ops for at, x in enumerate(op.inputs)}


def _judgement(measured: Measurement) -> Judgement:
    if not is_healthy(measured):
        return Judgement("wrong")
    if measured.limit < 1 or measured.error == 0:
        return Judgement("ok")
    return unchecked("rounding alone moves its output so far that zeros would pass.")
