"""Judges the rows that can't be run alone on the target, or whose rounding can't be imitated."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Plan, Slot
from kerasdebug.checker.harm import Harm
from kerasdebug.checker.looks import count_nonfinite, largest_finite, measure_noise, worst_of
from kerasdebug.checker.passes import Passes
from kerasdebug.checker.rows import OK, Outcome
from kerasdebug.diff import quantized
from kerasdebug.diff.judging import causes, limits
from kerasdebug.diff.judging.causes import Evidence, Judgement, is_healthy, unchecked
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.diff.measure import Measurement, measure, relative_error
from kerasdebug.diff.quantization import Quantization
from kerasdebug.diff.records import FAULTS
from kerasdebug.diff.rounding import jittered, jittered_on_grid
from kerasdebug.targets.protocol import Target

_NAMED_MEMBERS = 3


class GroupJudge:
    """Judges quantized rows, and every row of a target that takes no feeds.

    Such a row may stand for a fused group, so its noise is measured in passes of the whole model.
    """

    def __init__(self, passes: Passes, probe: Target, tolerance: float) -> None:
        self._passes, self._probe, self._tolerance = passes, probe, tolerance
        self._calls = calls = passes.own.calls
        self._pushed_out: dict[Slot, Quantization] = {}
        self.rows = [
            name
            for name in passes.expected.calls
            if name in calls and (calls[name].quantized or not passes.target.takes_feeds)
        ]

    @functools.cached_property
    def outcomes(self) -> dict[str, Outcome]:
        """Of all its rows, since a quantized row is weighed against the others."""
        found = {name: self._look(name) for name in self.rows}
        weighed = {
            name: outcome
            for name, outcome in found.items()
            if outcome.slot in self._calls[name].quantized
            and outcome.judgement.verdict != "unchecked"
        }
        harm = Harm(self._passes, self._pair, self._tolerance)
        found |= harm.weigh(weighed, self._coarse_in_places(weighed))
        faults = [name for name, outcome in found.items() if outcome.judgement.verdict in FAULTS]
        first = None
        for name in faults:
            may_inherit = first is not None or found[name].judgement.verdict == "precision"
            if may_inherit and self._is_off_range(name, found[name].slot, first is not None):
                blamed = "earlier layers' rounding" if first is None else self._label(first)
                cause = f"it is fed values that {blamed} has already spoiled."
                found[name] = replace(found[name], judgement=unchecked(cause), harm=math.nan)
            elif first is None:
                first = name
        return {name: self._with_members(name, outcome) for name, outcome in found.items()}

    @functools.cached_property
    def _first(self) -> dict[str, dict[Slot, Measurement]]:
        return {
            name: {slot: self._measure(name, slot) for slot in self._slots(name)}
            for name in self.rows
        }

    @functools.cached_property
    def _second(self) -> dict[str, dict[Slot, Measurement]]:
        """With noise, for each slot that fails its first look."""
        return self._with_noise({x: self._failed(x, self._first[x]) for x in self.rows}, jittered)

    def _coarse_in_places(self, outcomes: Mapping[str, Outcome]) -> dict[str, Measurement]:
        """The rows that are off only in channels or elements whose operands are small beside
        others on their scale, each with the measurement that allows for this."""
        failed = {name: self._failed(name, self._second[name]) for name in outcomes}
        patchy = {
            name: slots
            for name, slots in failed.items()
            if slots and all(found.fails_in_places for found in slots.values())
        }
        explained = {}
        for name, again in self._with_noise(patchy, jittered_on_grid).items():
            slot = outcomes[name].slot
            if slot in again and not self._failed(name, again):
                ratios = {x: getattr(again[slot], x) for x in ("channel_ratio", "element_ratio")}
                explained[name] = replace(patchy[name][slot], **ratios)
        return explained

    def _failed(self, name: str, measured: Mapping[Slot, Measurement]) -> dict[Slot, Measurement]:
        return {s: found for s, found in measured.items() if not self._passes_tests(name, s, found)}

    def _with_noise(
        self, rows: Mapping[str, Collection[Slot]], jitter: Callable[..., Array]
    ) -> dict[str, dict[Slot, Measurement]]:
        wanted = [slot for slots in rows.values() for slot in slots]
        noise = self._noise(wanted, jitter) if wanted else {}
        return {
            name: {slot: self._measure(name, slot, noise.get(slot)) for slot in slots}
            for name, slots in rows.items()
        }

    def _pair(self, slot: Slot) -> tuple[Array, Array]:
        """Both sides, less the cut where the range fits but earlier errors push values out."""
        expected, actual = self._passes.pair(slot)
        if grid := self._pushed_out.get(slot):
            expected = np.clip(expected, *grid.ends)
        return expected, actual

    def _slots(self, name: str) -> list[Slot]:
        passes = self._passes
        slots = [slot for slot in passes.compared(name) if slot.role in ("in", "out")]
        return [slot for slot in slots if slot in passes.expected.values]

    def _look(self, name: str, explain: bool = True) -> Outcome:
        call, first = self._calls[name], self._first[name]
        if call.error:
            return Outcome(causes.raised(call.error))
        if call.fused_into is not None:
            cause = f"it is fused into {self._label(call.fused_into)}, and is judged in that row."
            return Outcome(unchecked(cause))
        if not first:
            cause = "the target has no tensor that stands for it."
            outputs = call.slots("out")  # As an augmentation does at inference, with the inputs.
            hands_on = bool(outputs) and all(slot in call.sources for slot in outputs)
            return Outcome(OK if call.children or hands_on else unchecked(cause))
        final = self._second[name]
        failed = self._failed(name, final)
        # A row that only hands on a sublayer's tensor is told by what it computes itself.
        slot = worst_of(failed or {s: first[s] for s in first if s in call.quantized} or first)
        outcome = Outcome(OK, slot, first[slot], final.get(slot, first[slot]))
        if not failed:
            is_void = next(iter(first.values())).is_void
            return replace(outcome, judgement=unchecked(causes.VOID)) if is_void else outcome
        group = [self._calls[member] for member in [*self._members(name), name]]
        if any(member.slots("draw") or member.unshared_draws for member in group):
            return replace(outcome, judgement=unchecked(causes.RANDOM), is_unrepeatable=True)
        if self._is_spoiled(name):
            cause = "it is fed NaN or Inf that an earlier layer made on the target."
            return replace(outcome, judgement=unchecked(cause))
        judgement = self._explain(name, slot, failed[slot]) if explain else Judgement("wrong")
        return replace(outcome, judgement=judgement)

    def _passes_tests(self, name: str, slot: Slot, measured: Measurement) -> bool:
        return (
            measured.within_limits if slot in self._calls[name].quantized else is_healthy(measured)
        )

    def _format(self, name: str, slot: Slot) -> NumberFormat:
        if grid := self._calls[name].quantized.get(slot):
            return grid.number_format(self._passes.gives_probabilities(name))
        return self._passes.number_format(name)

    def _measure(self, name: str, slot: Slot, noise: Array | None = None) -> Measurement:
        expected, actual = self._passes.pair(slot)
        fmt = self._format(name, slot)
        if noise is not None:
            # A quantized step covers weights and inputs together, and each was jittered.
            step = limits.QUANTIZED[fmt.name].step / 2 if fmt.name in limits.QUANTIZED else fmt.step
            noise = noise * (step / limits.FORMATS["float32"].step)
        against = functools.partial(
            measure,
            target=actual,
            number_format=fmt,
            noise=noise,
            channel_axis=self._passes.channel_axis(slot, expected.ndim),
            tolerance=self._tolerance,
        )
        found, grid = against(expected), self._calls[name].quantized.get(slot)
        if grid and grid.step and not found.within_limits and not found.nonfinite:
            cut = against(np.clip(expected, *grid.ends))
            plain = self._passes.backend.to_numpy(self._passes.plain.values[slot])
            if against(plain, target=np.clip(plain, *grid.ends)).within_limits:
                self._pushed_out[slot] = grid
                return cut
            return replace(found, element_ratio=cut.element_ratio)
        is_decision = expected.dtype.kind in "biu" and expected.shape == actual.shape
        if is_decision and fmt.step > limits.FORMATS["float32"].step and expected.size:
            # Rounding flips an argmax or a comparison at near ties.
            limit = self._tolerance * max(limits.CHANNEL_LIMIT * fmt.step, 1 / expected.size)
            flipped = float(np.mean(expected != actual))
            return Measurement(expected.size, error=flipped, limit=limit, rms_ratio=flipped / limit)
        return found

    def _noise(self, slots: Collection[Slot], jitter: Callable[..., Array]) -> Mapping[Slot, Array]:
        """In float32."""
        passes, backend = self._passes, self._passes.backend

        def run(change: Callable[[Array], Array]) -> dict[Slot, Array]:
            shake = functools.partial(backend.changed, change=change)
            feeds = {slot: shake(value) for slot, value in passes.handed_on.items()}
            plan = Plan(frozenset(slots), feeds)
            values = self._probe.run(passes.subject.changed(shake), plan).values
            return {slot: backend.to_numpy(values[slot]) for slot in slots if slot in values}

        centre, float32 = run(lambda values: values), limits.FORMATS["float32"]
        return measure_noise(run, centre, float32, limits.GROUP_JITTERS, jitter=jitter)

    def _is_spoiled(self, name: str) -> bool:
        passes, calls = self._passes, self._passes.expected.calls
        group = [calls[member] for member in [*self._members(name), name]]
        slots = [slot for call in group for slot in call.slots("in")]
        slots += [s for call in group for child in call.children for s in calls[child].slots("out")]

        def nonfinite(values: Mapping[Slot, Array], slot: Slot) -> int:
            return count_nonfinite(passes.backend.to_numpy(values[slot])) if slot in values else 0

        given = {**passes.expected.values, **passes.handed_on}
        return any(
            nonfinite(given, slot) > nonfinite(passes.plain.values, slot)
            for slot in slots
            if slot not in self._first[name] or slot.row == name
        )

    def _is_off_range(self, name: str, slot: Slot | None, follows_fault: bool) -> bool:
        """Whether what it is fed gives values unlike those that its scales were calibrated on.

        Behind a fault its inputs count too, since a sigmoid hides how far its logits have moved.
        """
        passes, grid = self._passes, slot and self._calls[name].quantized.get(slot)
        if slot is None or not grid or not grid.step:
            return False
        slots = [slot, *(passes.expected.calls[name].slots("in") if follows_fault else ())]
        pairs = (
            [passes.backend.to_numpy(x.values[each]) for x in (passes.plain, passes.expected)]
            for each in slots
        )
        return any(relative_error(*pair) > limits.LOST_SIGNAL for pair in pairs)

    def _explain(self, name: str, slot: Slot, measured: Measurement) -> Judgement:
        passes, call = self._passes, self._passes.expected.calls[name]
        expected, actual = passes.pair(slot)
        fmt, grid = self._format(name, slot), self._calls[name].quantized.get(slot)
        doubt = passes.target.explain(passes.subject, name, call.operation)
        is_narrow = (grid is not None or fmt.is_half) and self._clears_in_float32(name)
        if grid and is_narrow and not measured.nonfinite and expected.shape == actual.shape:
            is_clipped = self._is_clipped(grid, expected, actual, measured)
            return quantized.beyond_rounding(grid, measured, expected, is_clipped, doubt)
        members = [passes.expected.calls[member] for member in [*self._members(name), name]]
        weights = [w for member in members for w in getattr(member.operation, "weights", ())]
        values = [passes.subject.weights[id(w)] for w in weights if id(w) in passes.subject.weights]
        largest = largest_finite([passes.backend.to_numpy(value) for value in values])
        evidence = Evidence(
            row_type="converted",
            number_format=fmt,
            measured=measured,
            # A file can't be tried in float32, so its weights stay in doubt.
            clears_in_float32=is_narrow and (not doubt or largest > fmt.largest),
            largest_weight=largest,
            nonfinite_counts=(count_nonfinite(expected), count_nonfinite(actual)),
            shapes=None if expected.shape == actual.shape else (expected.shape, actual.shape),
            known_difference=doubt,
        )
        return causes.judge(evidence)

    def _is_clipped(
        self, grid: Quantization, expected: Array, actual: Array, found: Measurement
    ) -> bool:
        """Whether the ends of its range account for most of the difference."""
        cut = measure(np.clip(expected, *grid.ends), actual, grid.number_format())
        return bool(grid.step) and (
            cut.within_limits or cut.max_abs_error < found.max_abs_error / 4
        )

    def _clears_in_float32(self, name: str) -> bool:
        if (wide := self._in_float32) is None:
            return True
        rows = [row for row in [*self._members(name), name] if row in wide.rows]
        return all(wide._look(row, explain=False).judgement.verdict != "wrong" for row in rows)

    @functools.cached_property
    def _in_float32(self) -> "GroupJudge | None":
        passes = self._passes
        if passes.target.takes_feeds or (target := passes.target.in_float32()) is passes.target:
            return None
        wide = Passes.of(
            passes.backend, passes.subject, passes.reference, target, passes.plain, passes.memory
        )
        return GroupJudge(wide, self._probe, self._tolerance)

    def _members(self, name: str) -> list[str]:
        return [member for member, call in self._calls.items() if call.fused_into == name]

    def _with_members(self, name: str, outcome: Outcome) -> Outcome:
        judgement = outcome.judgement
        if judgement.verdict not in FAULTS or not (members := self._members(name)):
            return outcome
        cause = f"together with {self._listed(members)}, {judgement.cause}"
        return replace(outcome, judgement=replace(judgement, cause=cause))

    def _listed(self, rows: Collection[str]) -> str:
        labels = list(map(self._label, rows))
        if len(labels) > _NAMED_MEMBERS:
            labels[_NAMED_MEMBERS - 1 :] = [f"{len(labels) - _NAMED_MEMBERS + 1:,} more"]
        return " and ".join(filter(None, (", ".join(labels[:-1]), labels[-1])))

    def _label(self, name: str) -> str:
        return name or self._passes.subject.model.name
