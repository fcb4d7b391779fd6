"""Judges the model's outputs, from a run on the target in which no layer is watched."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Plan, Slot, Tensor, Trace
from kerasdebug.checker.looks import measure_noise, output_metrics, output_severity
from kerasdebug.checker.passes import Passes
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.causes import RAISES
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.diff.measure import Measurement, measure, relative_error
from kerasdebug.diff.records import Metrics
from kerasdebug.diff.rounding import rounded
from kerasdebug.targets.protocol import Target

# Measuring noise takes four passes, so it is reused until the error has grown this many times.
_REMEASURE_AT = 2.0
# Fused kernels round a quantized model in other places than watched ones do.
_WATCHED_SLACK = 2.0


@dataclass(frozen=True)
class _Noise:
    limit: float  # The relative error that it allows.
    error: float  # The error at the time.


class OutputJudge:
    """Judges the outputs of successive checks of one model on one target."""

    def __init__(self, probe: Target, tolerance: float) -> None:
        self._probe = probe
        self._tolerance = tolerance
        self._noise: dict[Slot, _Noise] = {}

    def judge(
        self,
        passes: Passes,
        untouched: Trace,
        carried: Trace,
        feeds: Mapping[Slot, Tensor],
        has_faults: bool,
        harms: Sequence[float] = (),
    ) -> Metrics:
        """Give the metrics of the worst output.

        `feeds` are those of the two traces, and `harms` those of the healthy quantized rows.
        """
        slots = output_slots(passes)
        for entry in passes.subject.entries:
            if error := untouched.calls[entry.name].error:
                return Metrics("unchecked", cause=f"the model raised on the target ({error}).")
        # The other rows were given the reference's values in its place. A user's run gets none.
        if raised := next((call for call in passes.own.calls.values() if call.error), None):
            return Metrics("unchecked", cause=f"{raised.name} {RAISES} ({raised.error}).")
        if not slots or any(slot in feeds for slot in slots):
            return Metrics("unchecked", cause="the model gives no tensor that can be compared.")
        if not passes.target.takes_feeds and any(slot.role == "out" for slot in feeds):
            return Metrics("unchecked", cause="the target draws random numbers of its own.")
        if any(slot not in untouched.values for slot in slots):
            return Metrics("wrong", symptom="differ", cause="the target gives fewer outputs.")

        to_numpy = passes.backend.to_numpy
        names = passes.expected.calls.keys() & passes.own.calls.keys()
        fmt = limits.coarsest(passes.number_format(name).name for name in names)
        expected = {slot: to_numpy(passes.plain.values[slot]) for slot in slots}
        measured = {}
        for slot in slots:
            actual = to_numpy(untouched.values[slot])
            found = measure(expected[slot], actual, fmt, tolerance=self._tolerance)
            if expected[slot].dtype.kind not in "fc" and not has_faults:
                # Rounding may flip a decision such as argmax. Watching layers must not.
                watched = measure(to_numpy(carried.values[slot]), actual, fmt)
                found = replace(found, rms_ratio=watched.rms_ratio)
            measured[slot] = found

        if all(found.is_void for found in measured.values()):
            return Metrics("unchecked", cause="they are all NaN or Inf, on both sides.")

        if grids := [
            grid for call in passes.own.calls.values() for grid in call.quantized.values()
        ]:
            # Each row's error has been judged, so the outputs may hold what these add up to.
            limit = limits.RMS_LIMIT * self._tolerance * math.hypot(*harms)
            for slot, found in measured.items():
                summed = relative_error(expected[slot], to_numpy(carried.values[slot]))
                allowed = max(found.limit, limit, 0 if has_faults else _WATCHED_SLACK * summed)
                if 0 < allowed < math.inf:
                    measured[slot] = replace(found, limit=allowed, rms_ratio=found.error / allowed)
            fmt = max((limits.QUANTIZED[grid.name] for grid in grids), key=lambda each: each.step)
            return output_metrics(max(measured.values(), key=output_severity), fmt)

        noisy = [slot for slot in slots if 1 < measured[slot].rms_ratio < math.inf]
        if any(self._is_stale(slot, measured[slot], has_faults) for slot in noisy):
            self._measure_noise(passes, feeds, expected, measured, fmt, has_faults)
        for slot in noisy:
            limit = self._noise[slot].limit
            ratio = measured[slot].error / limit if limit else math.inf
            measured[slot] = replace(measured[slot], limit=limit, rms_ratio=ratio)
        return output_metrics(max(measured.values(), key=output_severity), fmt)

    def _is_stale(self, slot: Slot, measured: Measurement, has_faults: bool) -> bool:
        if (known := self._noise.get(slot)) is None:
            return True
        return not has_faults and measured.error > min(known.limit, _REMEASURE_AT * known.error)

    def _measure_noise(
        self,
        passes: Passes,
        feeds: Mapping[Slot, Tensor],
        expected: Mapping[Slot, Array],
        measured: Mapping[Slot, Measurement],
        fmt: NumberFormat,
        has_faults: bool,
    ) -> None:
        backend, subject = passes.backend, passes.subject

        def run(change: Callable[[Array], Array]) -> dict[Slot, Array]:
            def perturb(tensor: Tensor) -> Tensor:
                return backend.changed(tensor, change)

            plan = Plan(frozenset(expected), feeds, perturb=perturb)
            values = self._probe.run(subject.changed(perturb), plan).values
            return {slot: backend.to_numpy(values[slot]) for slot in expected}

        centre = expected if self._probe is passes.reference else run(lambda values: values)

        def jitter(size: float | None) -> dict[Slot, Array]:
            return measure_noise(run, centre, fmt, limits.OUTPUT_JITTERS, size)

        def rounding() -> dict[Slot, Array]:
            def run_rounded(_: object) -> dict[Slot, Array]:
                return run(lambda values: rounded(values, [fmt.name]))

            return measure_noise(run_rounded, centre, fmt, 1, fmt.step)

        def limits_under(noises: Mapping[Slot, Array]) -> dict[Slot, float]:
            return {
                s: measure(expected[s], expected[s], fmt, noise=x, tolerance=self._tolerance).limit
                for s, x in noises.items()
            }

        found = limits_under(jitter(None))
        # A tiny jitter flips no decision, such as a threshold's. A large one may miss a rare flip.
        coarse: list[Callable[[], dict[Slot, Array]]] = [lambda: jitter(fmt.step), rounding]
        for coarser in coarse:
            if fmt.is_half and not has_faults and any(measured[s].error > found[s] for s in found):
                found = {s: max(found[s], limit) for s, limit in limits_under(coarser()).items()}
        self._noise |= {slot: _Noise(limit, measured[slot].error) for slot, limit in found.items()}


def output_slots(passes: Passes) -> list[Slot]:
    calls = passes.expected.calls
    return [slot for entry in passes.subject.entries for slot in calls[entry.name].slots("out")]
