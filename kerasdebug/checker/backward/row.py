"""Judges one row's gradients: a first look, a second by replay, and trials for the cause."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Pull, Slot
from kerasdebug.checker.backward.edges import Edges, gradient_format
from kerasdebug.checker.looks import count_nonfinite, largest_finite
from kerasdebug.checker.passes import Passes
from kerasdebug.checker.replay import Operands, Replay
from kerasdebug.checker.rows import row_type
from kerasdebug.diff import gradients
from kerasdebug.diff.gradients import GradientEvidence, Trials, rms_of, typical_noise, with_noise
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.diff.measure import Measurement, measure_gradient
from kerasdebug.diff.rounding import jitter_size, jittered, rounded
from kerasdebug.targets.protocol import Target

Arrays = Mapping[Slot, Array]
Measured = dict[Slot, Measurement]


@dataclass(frozen=True)
class Look:
    """Both sides' gradients of one row, and their differences."""

    expected: Arrays
    actual: Arrays
    measured: Measured

    @property
    def agrees(self) -> bool:
        return all(found.within_limits for found in self.measured.values())

    @property
    def may_have_flipped(self) -> bool:
        """A flipped decision shows in more than a bias, which often is zero in theory."""
        failed = (slot for slot, found in self.measured.items() if not found.within_limits)
        return any(slot.role != "weight" or self.expected[slot].ndim > 1 for slot in failed)

    @property
    def is_blind(self) -> bool:
        """Whether zeros would pass for every gradient that is not zero."""
        telling = [x for x in self.measured.values() if x.reference_rms or x.is_void]
        return bool(telling) and all(x.limit >= 1 or x.is_void for x in telling)

    @property
    def worst(self) -> Slot:
        """One that is zero in theory says little while it is within its limit."""

        def severity(slot: Slot) -> tuple[bool, bool, bool, float]:
            found = self.measured[slot]
            is_telling = found.reference_rms > 0 and found.limit < 1
            return not found.within_limits, found.nonfinite > 0, is_telling, found.ratio

        return max(self.measured, key=severity)


class RowGradients:
    """One row of one check.

    `seeds` are the gradients that both sides are given, and `flowed` those of the reference's
    whole backward pass.
    """

    def __init__(
        self,
        passes: Passes,
        probe: Target,
        tolerance: float,
        name: str,
        edges: Edges,
        seeds: Arrays,
        flowed: Arrays,
    ) -> None:
        self._passes = passes
        self._probe = probe
        self._tolerance = tolerance
        self._name = name
        self._edges = edges
        self._seeds = seeds
        self._flowed = flowed
        self._format = gradient_format(passes, name, edges)

    def look(self, expected: Arrays, actual: Arrays, fmt: NumberFormat | None = None) -> Look:
        """A gradient that nothing reached on a side is zero there."""
        ours, theirs = (
            {s: side.get(s, _zeros(shape)) for s, shape in self._edges.wanted.items()}
            for side in (expected, actual)
        )
        fmt = fmt or self._format
        measured = {s: measure_gradient(ours[s], theirs[s], fmt, self._tolerance) for s in ours}
        return Look(ours, theirs, measured)

    def second_look(self, actual: Arrays) -> Look:
        """Against the reference on operands rounded as the target's are, allowing for noise."""
        own = self._passes.own
        operands = self._replay.as_rounded_in(own)
        seeds = {
            slot: rounded(seed, [own.calls[slot.row].dtypes.get(slot)])
            for slot, seed in self._seeds.items()
            if slot.row in own.calls
        }
        return self._compare(self._passes.reference, operands, seeds, actual, self._format)

    def has_nonfinite_operands(self) -> bool:
        values, to_numpy = self._passes.expected.values, self._passes.backend.to_numpy
        exact = self._replay.exact
        outputs = [to_numpy(values[slot]) for slot in self._edges.given]
        return any(
            map(count_nonfinite, [*exact.tensors.values(), *exact.weights.values(), *outputs])
        )

    def trials(self, slot: Slot) -> Trials:
        """Run the row alone on both sides, changing one thing at a time."""
        passes, exact = self._passes, self._replay.exact
        if self._format.is_half:
            reference, target = passes.reference.in_float32(), passes.target.in_float32()
            float32 = limits.coarsest([reference.float32_format, target.float32_format])
            if reference.side == target.side or self._agree(reference, target, exact, float32):
                return Trials(True, slot.role == "weight" and self._agrees_on_short_sums(slot))
        else:
            reference, target, float32 = passes.reference, passes.target, self._format
        tensors = {
            key: value if key.role == "draw" else gradients.untied(value, seed)
            for seed, (key, value) in enumerate(exact.tensors.items())
        }
        apart = replace(exact, tensors=tensors)
        is_tie = self._agree(reference, target, apart, float32)
        return Trials(without_ties=is_tie and not self._agree(reference, target, exact, float32))

    def evidence(self, look: Look, trials: Trials) -> GradientEvidence:
        passes, slot = self._passes, look.worst
        call = passes.expected.calls[self._name]
        expected, actual = look.expected[slot], look.actual[slot]
        if slot.role == "weight":
            subject = f"its {call.operation.weights[slot.position].name}'s gradient"
        elif slot.row == self._name:
            subject = "its input's gradient"
        else:
            subject = f"the gradient that it hands to {slot.row}"
        return GradientEvidence(
            row_type=row_type(call),
            subject=subject,
            number_format=self._format,
            measured=look.measured[slot],
            trials=trials,
            target_rms=rms_of(actual),
            largest=largest_finite([expected]),
            terms=self._terms(slot),
            nonfinite_counts=(count_nonfinite(expected), count_nonfinite(actual)),
            known_difference=passes.target.explain(passes.subject, self._name, call.operation),
        )

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self._passes, self._name)

    def _run(self, place: Target, operands: Operands, seeds: Arrays) -> dict[Slot, Array]:
        subject, plan = self._replay.request(operands, [])
        pull = Pull(seeds, self._edges.wanted, is_cut=True)
        found = place.run(subject, replace(plan, pull=pull)).values
        return {slot: self._passes.backend.to_numpy(gradient) for slot, gradient in found.items()}

    def _agree(
        self, reference: Target, target: Target, operands: Operands, fmt: NumberFormat
    ) -> bool:
        actual = self._run(target, operands, self._seeds)
        return self._compare(reference, operands, self._seeds, actual, fmt).agrees

    def _agrees_on_short_sums(self, slot: Slot) -> bool:
        passes, seeds = self._passes, {s: gradients.thinned(x) for s, x in self._seeds.items()}
        actual = self._run(passes.target, self._replay.exact, seeds)
        operands = self._replay.as_rounded_in(passes.own)
        look = self._compare(passes.reference, operands, seeds, actual, self._format)
        return look.measured[slot].within_limits

    def _compare(
        self,
        reference: Target,
        operands: Operands,
        seeds: Arrays,
        actual: Arrays,
        fmt: NumberFormat,
    ) -> Look:
        """Each kind of noise takes more replays, so it is measured only while it is needed."""
        expected = self._run(reference, operands, seeds)
        look = self.look(expected, actual, fmt)
        if look.agrees or any(found.nonfinite for found in look.measured.values()):
            return look
        centre = expected if reference is self._probe else self._run(self._probe, operands, seeds)
        failed = [slot for slot, found in look.measured.items() if not found.within_limits]
        is_tiny = any(look.expected[slot].size < 4 for slot in failed)
        jitters = limits.TINY_LAYER_JITTERS if is_tiny else limits.LAYER_JITTERS

        def noise(size: float) -> dict[Slot, float]:
            changes: dict[Slot, list[float]] = {slot: [] for slot in look.measured}
            for seed in range(jitters):
                change = functools.partial(jittered, seed=seed, size=size)
                # Gradients are linear in the seeds, so this changes only how they are rounded.
                factor = 1 + math.sqrt((seed + 1) / (jitters + 3))
                scaled = {s: np.asarray(change(x) * x.dtype.type(factor)) for s, x in seeds.items()}
                moved = self._run(self._probe, operands.changed(change), scaled)
                for slot, found in changes.items():
                    with np.errstate(invalid="ignore"):
                        both = slot in moved and slot in centre
                        found.append(rms_of(moved[slot] / factor - centre[slot]) if both else 0.0)
            return {slot: typical_noise(found) for slot, found in changes.items()}

        least = jitter_size("float64" if fmt.name == "float64" else "float32")
        smooth = {slot: moved * fmt.step / least for slot, moved in noise(least).items()}
        # What is exactly zero on one side may be the rounding of large terms on the other.
        terms = max(map(rms_of, seeds.values()))
        for slot, found in look.measured.items():
            smooth[slot] += terms * (fmt.floor if found.reference_rms else fmt.step)

        def widened(flips: Mapping[Slot, float]) -> Look:
            measured = {s: with_noise(x, fmt, smooth[s], flips.get(s, 0)) for s, x in first.items()}
            for slot in (slot for slot in measured if slot.role == "weight" and fmt.is_half):
                true_rms = rms_of(self._flowed[slot]) if slot in self._flowed else 0.0
                measured[slot] = gradients.as_a_sum(measured[slot], self._terms(slot), true_rms)
            return replace(look, measured=measured)

        first = look.measured
        # Only a jitter as large as real rounding flips the decisions inside a layer.
        return again if (again := widened({})).agrees else widened(noise(fmt.step))

    def _terms(self, slot: Slot) -> int:
        """About how many output gradients each element of a weight's gradient adds up."""
        channels = max(self._edges.wanted[slot][-1:], default=1)
        return max(seed.size for seed in self._seeds.values()) // channels


def _zeros(shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(np.float32(0), shape)
