"""Finds what a layer's rounding alone does to the outputs, and which losses matter."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Plan, Slot
from kerasdebug.checker.outputs import output_slots
from kerasdebug.checker.passes import Passes
from kerasdebug.checker.rows import OK, Outcome
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.causes import Judgement, thrown_off
from kerasdebug.diff.measure import Measurement, relative_error
from kerasdebug.diff.quantized import (
    amplified,
    channel_losses,
    lost_channels,
    lost_inside,
    too_coarse,
)
from kerasdebug.progress import progress

_ANSWER_STEPS = 4
_LEAST_STEP = 2.0**-8  # That of quantized probabilities, for those that stay floats.


class Harm:
    """Adds one row's own error to a pass of the reference, in which all else is exact."""

    def __init__(
        self, passes: Passes, pair: Callable[[Slot], tuple[Array, Array]], tolerance: float
    ) -> None:
        self._passes, self._pair, self._tolerance = passes, pair, tolerance
        self._finals = output_slots(passes)
        self._sparing: set[str] = set()  # Rows whose whole error costs the outputs no channel.
        self._flipping: set[str] = set()  # Those whose error leaves most examples as they are.

    def weigh(
        self, outcomes: Mapping[str, Outcome], excuses: Mapping[str, Measurement]
    ) -> dict[str, Outcome]:
        """Give quantized rows their harm, and fault those that round away what the outputs need.

        A faulty row that has one of the `excuses` is cleared with it, if it does no unusual harm.
        """

        def size(name: str) -> tuple[bool, float]:
            outcome = outcomes[name]
            return outcome.judgement.verdict != "ok", outcome.first.error if outcome.first else 0.0

        if not outcomes:
            return {}
        names = sorted(outcomes, key=size, reverse=True)[: limits.WEIGHED_LAYERS]
        harms: dict[str, float] = {}
        with progress("weighing quantized layers") as show:
            for name in names:
                show(f"{len(harms)} of {len(names)}")
                slots = self._passes.own.calls[name].quantized
                outputs = self._outputs({s: self._change(s) for s in slots})
                harms[name] = self._error(outputs)
                if not self._loses_output_channels(outputs, self._share(name, outcomes[name])):
                    self._sparing.add(name)
                if self._typical_error(outputs) <= limits.MAX_OWN_ERROR:
                    self._flipping.add(name)
            found = {}
            for name, outcome in outcomes.items():
                outcome = replace(outcome, harm=harms.get(name, math.nan))
                others = [harm for row, harm in harms.items() if row != name and harm > 0]
                usual = float(np.median(others or [0]))
                slight = self._tolerance * limits.MAX_OWN_ERROR
                if name in excuses and outcome.harm <= max(slight, limits.HARM_ABOVE_USUAL * usual):
                    outcome = replace(outcome, judgement=OK, final=excuses[name])
                if outcome.judgement.verdict == "ok":
                    loss = self._loss(name, outcome, usual)
                    outcome = loss or self._dominance(name, outcome, others) or outcome
                found[name] = outcome
        return found

    def thrown_off(self, outcomes: Mapping[str, Outcome], total: float) -> dict[str, Outcome]:
        """Fault the 16-bit row whose rounded operands make up most of the `total` error."""
        passes, notable = self._passes, self._tolerance * limits.NOTABLE_ROUNDING_SHIFT
        shifted = (x for x, outcome in outcomes.items() if outcome.judgement.verdict == "ok")
        shifted = (x for x in shifted if outcomes[x].shift > notable)
        suspects = [name for name in shifted if not passes.gives_probabilities(name)]
        for name in suspects[: limits.WEIGHED_LAYERS] if total > notable / 2 else ():
            outcome = outcomes[name]
            assert outcome.slot is not None
            assert outcome.first is not None
            harm = self._error(self._outputs({outcome.slot: self._change(outcome.slot)}))
            # Where the error grows on its way, every layer's does.
            if max(notable, total) / 2 < harm < 2 * outcome.shift:
                symptom, cause = thrown_off(passes.number_format(name), outcome.shift)
                judgement = Judgement("precision", symptom, cause)
                return {name: replace(outcome, judgement=judgement, final=outcome.first)}
        return {}

    def _dominance(self, name: str, outcome: Outcome, others: list[float]) -> Outcome | None:
        """Ordinary rounding that alone costs the outputs their signal, where the rest does not."""
        limit, measured = self._share(name, outcome), outcome.first
        is_alone = math.hypot(*others) <= self._tolerance * limits.HARM_OF_LOST_PART
        if name in self._flipping or not (outcome.harm > limit and is_alone):
            return None
        assert outcome.slot is not None
        assert measured is not None
        grid = self._passes.own.calls[name].quantized[outcome.slot]
        final = replace(measured, limit=measured.error * limit / outcome.harm)
        final = replace(final, rms_ratio=outcome.harm / limit)
        return replace(outcome, judgement=amplified(grid, measured, outcome.harm), final=final)

    def _loss(self, name: str, outcome: Outcome, usual: float) -> Outcome | None:
        passes, slot, measured = self._passes, outcome.slot, outcome.first
        assert slot is not None
        assert measured is not None
        grid, (expected, actual) = passes.own.calls[name].quantized[slot], self._pair(slot)
        if expected.dtype.kind != "f":
            return None
        share = self._share(name, outcome)
        is_probability = passes.gives_probabilities(name)
        # Probabilities that nothing computes with are measured against 1.
        is_answer = is_probability and any(self._origin(final) == slot for final in self._finals)
        if is_answer and measured.max_abs_error <= _ANSWER_STEPS * max(grid.step, _LEAST_STEP):
            return None
        notable = self._tolerance * limits.HARM_OF_LOST_PART
        # Where every layer's rounding is amplified, that of a small part is too.
        notable = max(notable, limits.HARM_ABOVE_USUAL * usual)

        def fault(error: float) -> Outcome:
            final = replace(measured, limit=share * measured.error / error, rms_ratio=error / share)
            return replace(outcome, judgement=too_coarse(grid, measured, error), final=final)

        slight = self._tolerance * limits.MAX_OWN_ERROR
        if grid.wiped_out and measured.error > slight and outcome.harm > slight:
            final = replace(measured, limit=slight, rms_ratio=measured.error / slight)
            return replace(outcome, judgement=lost_inside(grid, measured), final=final)

        if measured.size >= limits.MIN_ELEMENTS_FOR_SHARES:
            if measured.error > share and outcome.harm > limits.MAX_OWN_ERROR:
                return fault(measured.error)
            # A large offset takes up the range, and leaves nothing for what varies.
            if outcome.harm > notable and (spread := float(np.std(expected))) > 0:
                error = measured.error * measured.reference_rms / spread
                if error > share:
                    return fault(error)

        axis = passes.channel_axis(slot, expected.ndim)
        losses = channel_losses(expected, actual, axis, share)
        lost = losses > 1
        if not lost.any() or is_answer:
            return None
        # What large channels drown may seem to do little harm, since they dominate the outputs too.
        is_crowded = lost.mean() >= limits.CROWDED_OUT_CHANNELS and measured.error < share / 2
        if name in self._sparing and outcome.harm < notable and not is_crowded:
            return None
        shape = [-1 if at == axis % expected.ndim else 1 for at in range(expected.ndim)]
        outputs = self._outputs({slot: self._change(slot) * lost.reshape(shape)})
        harm = self._error(outputs)
        if (
            harm > notable
            or (is_crowded and not is_probability and harm > 0)
            or self._loses_output_channels(outputs, share)
        ):
            final = replace(measured, channel_ratio=float(losses.max()))
            return replace(outcome, judgement=lost_channels(grid, lost), final=final)
        return None

    def _share(self, name: str, outcome: Outcome) -> float:
        assert outcome.slot is not None
        return self._tolerance * self._passes.own.calls[name].quantized[outcome.slot].lost_at

    def _loses_output_channels(self, outputs: Mapping[Slot, Array], share: float) -> bool:
        """An output's channels may be unrelated things, such as boxes and scores."""
        passes = self._passes
        for slot, actual in outputs.items():
            origin = self._origin(slot)
            expected = passes.backend.to_numpy(passes.plain.values[slot])
            if expected.dtype.kind == "f" and not passes.gives_probabilities(origin.row):
                axis = passes.channel_axis(origin, expected.ndim)
                lost = channel_losses(expected, actual, axis, share) > 1
                if lost.size and lost.mean() >= limits.LOST_OUTPUT_CHANNELS:
                    return True
        return False

    def _origin(self, slot: Slot) -> Slot:
        while source := self._passes.plain.calls[slot.row].sources.get(slot):
            slot = source
        return slot

    def _change(self, slot: Slot) -> Array:
        expected, actual = self._pair(slot)
        if expected.shape != actual.shape or expected.dtype.kind != "f":
            return np.zeros(expected.shape, expected.dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(np.nan_to_num(actual - expected, posinf=0, neginf=0))

    def _outputs(self, changes: Mapping[Slot, Array]) -> dict[Slot, Array]:
        passes, to_numpy = self._passes, self._passes.backend.to_numpy
        plain = passes.plain.values
        feeds = {s: self._moved(s, change) for s, change in changes.items() if change.any()}
        if feeds:
            calls, skipped = passes.plain.calls, self._rows_up_to(feeds)
            known = {slot: plain[slot] for name in skipped for slot in calls[name].slots("out")}
            given = passes.with_masks_and_draws({**known, **feeds})
            plan = Plan(frozenset(self._finals), given, calls, skipped=skipped)
            plain = {**plain, **passes.reference.run(passes.subject, plan).values, **feeds}
        return {slot: to_numpy(plain[slot]) for slot in self._finals}

    def _moved(self, slot: Slot, change: Array) -> Array:
        """Values that have one sign keep it, as on the target, so that a logarithm stays finite."""
        plain = self._passes.backend.to_numpy(self._passes.plain.values[slot])
        is_positive = (plain >= 0).all() and (self._pair(slot)[1] >= 0).all()
        return np.maximum(plain + change, 0) if is_positive else plain + change

    def _rows_up_to(self, changed: Collection[Slot]) -> frozenset[str]:
        """The layers without sublayers that have finished before any change can reach them."""
        calls, rows = self._passes.plain.calls, {slot.row for slot in changed}
        # A changed input is that of a row whose sublayers finish before it does.
        rows |= {row for row in calls for name in rows if row.startswith(f"{name}/")}
        earlier = itertools.takewhile(lambda name: name not in rows, calls)
        return frozenset(
            x for x in earlier if calls[x].parent is not None and not calls[x].children
        )

    def _error(self, outputs: Mapping[Slot, Array]) -> float:
        to_numpy, plain = self._passes.backend.to_numpy, self._passes.plain.values
        errors = (relative_error(to_numpy(plain[slot]), x) for slot, x in outputs.items())
        return max(errors, default=math.nan)

    def _typical_error(self, outputs: Mapping[Slot, Array]) -> float:
        """The median example's. A decision that flips at a near tie leaves it at zero."""
        to_numpy, plain = self._passes.backend.to_numpy, self._passes.plain.values
        sides = (np.atleast_1d(to_numpy(plain[slot]), x) for slot, x in outputs.items())
        errors = ([*map(relative_error, *both)] or [0.0] for both in sides)
        return max((float(np.median(each)) for each in errors), default=0.0)
