"""Decides whether the model's outputs agree, in a run on the target in which nothing is watched."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from kerasdebug.arrays import Array
from kerasdebug.diff.judging.doubts import all_zeros
from kerasdebug.diff.judging.limits import (
    OUTPUT_JITTERS,
    QUANTIZED,
    REMEASURE_AT_GROWTH,
    Limits,
    NumberFormat,
)
from kerasdebug.diff.judging.outcomes import Outcome
from kerasdebug.diff.judging.questions import Arrays, Key
from kerasdebug.diff.measure import Measurement, holds_only_zeros, measure, relative_error
from kerasdebug.diff.records import FAULTS, Metrics, Verdict
from kerasdebug.diff.rounding import Change, jitter_size, rounded, sensitivity_so_far
from kerasdebug.text import count


@dataclass(frozen=True)
class ModelOutputs:
    """What the judge needs to know of the model's outputs.

    Attributes:
        reference: The reference's.
        target: The target's, from a run in which nothing was watched.
        number_format: The coarsest float format of any row.
        watched: Returns one output from a run on the target in which every row was watched.
        rerun: Returns the reference's outputs with a change applied to the weights and to every
            row's output. Given None, it changes nothing.
        batch: Returns the model's inputs.
        makers: The rows that compute the outputs.
        quantized_format: The coarsest format of any quantized row.
        nan_weight: Returns a weight that training has turned NaN, if there is one.
        is_self_check: Whether the target is the model itself, in the reference's own precision.
    """

    reference: Arrays
    target: Arrays
    number_format: NumberFormat
    watched: Callable[[Key], Array]
    rerun: Callable[[Change | None], Arrays]
    batch: Callable[[], Iterable[Array]] = tuple
    makers: Collection[str] = ()
    quantized_format: NumberFormat | None = None
    nan_weight: Callable[[], str | None] = lambda: None
    is_self_check: bool = False


class OutputJudge:
    """Judges the outputs of one model on one target, check after check.

    Measuring their noise takes several passes. So it stops once the noise that was found explains
    their error, and the result is kept for the later checks.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._noise_limits: dict[Key, float] = {}
        self._errors_then: dict[Key, float] = {}
        self._stopped_early = False

    def judge(self, outputs: ModelOutputs, outcomes: Mapping[str, Outcome]) -> Metrics:
        """Return the metrics of the worst output. `outcomes` are the rows' in the same check."""
        if outputs.reference.keys() - outputs.target.keys():
            return Metrics("wrong", symptom="differ", cause="the target gives fewer outputs.")
        rows = outcomes.values()
        has_faults = any(row.verdict in FAULTS for row in rows)
        measured = {key: self._measure(outputs, key, has_faults) for key in outputs.reference}
        if all(found.is_void for found in measured.values()):
            return Metrics("unchecked", cause="they are all NaN or Inf, on both sides.")
        if outputs.quantized_format:
            measured |= dict(self._allow_for_harms(outputs, measured, rows, has_faults))
        else:
            measured |= self._allow_for_noise(outputs, measured, has_faults)
        worst = max(measured.values(), key=lambda x: (x.nonfinite > 0, x.rms_ratio > 1, x.error))
        metrics = self._metrics(worst, outputs.quantized_format or outputs.number_format)
        if metrics.verdict in FAULTS and not has_faults and (weight := outputs.nan_weight()):
            return Metrics("unchecked", cause=f"{weight} has already turned NaN.")
        return _with_coverage(metrics, outputs, outcomes) if metrics.verdict == "ok" else metrics

    def _measure(self, outputs: ModelOutputs, key: Key, has_faults: bool) -> Measurement:
        expected, actual = outputs.reference[key], outputs.target[key]
        found = measure(expected, actual, outputs.number_format, self._limits)
        if expected.dtype.kind in "fc" or has_faults:
            return found
        # Rounding may flip a decision such as an argmax, so the test is that watching flips none.
        watched = measure(outputs.watched(key), actual, outputs.number_format)
        return replace(found, rms_ratio=watched.rms_ratio)

    def _allow_for_harms(
        self,
        outputs: ModelOutputs,
        measured: dict[Key, Measurement],
        rows: Collection[Outcome],
        has_faults: bool,
    ) -> Iterator[tuple[Key, Measurement]]:
        """Each quantized row's error has been judged, so the outputs may hold their sum."""
        harms = (row.harm for row in rows if row.verdict == "ok" and row.harm > 0)
        summed = self._limits.summed_harms * math.hypot(*harms)
        for key, found in measured.items():
            # Fused kernels round in other places than watched ones do.
            watched = relative_error(outputs.reference[key], outputs.watched(key))
            slack = 0 if has_faults else self._limits.unwatched_error * watched
            if 0 < (limit := max(found.limit, summed, slack)) < math.inf:
                yield key, found.against(limit)

    def _allow_for_noise(
        self, outputs: ModelOutputs, measured: dict[Key, Measurement], has_faults: bool
    ) -> dict[Key, Measurement]:
        def is_stale(key: Key) -> bool:
            if key not in self._noise_limits:
                return True
            error, limit = measured[key].error, self._noise_limits[key]
            if has_faults:
                return self._stopped_early and error > limit
            return error > min(limit, REMEASURE_AT_GROWTH * self._errors_then[key])

        noisy = [key for key, found in measured.items() if 1 < found.rms_ratio < math.inf]
        if any(map(is_stale, noisy)):
            found: dict[Key, float] = {}
            for allowed in self._limits_under_noise(outputs, has_faults):
                found = {key: max(limit, found.get(key, 0)) for key, limit in allowed.items()}
                self._stopped_early = all(measured[key].error <= found[key] for key in found)
                if self._stopped_early:
                    break
            self._noise_limits |= found
            self._errors_then |= {key: measured[key].error for key in found}
        return {key: measured[key].against(self._noise_limits[key]) for key in noisy}

    def _limits_under_noise(
        self, outputs: ModelOutputs, has_faults: bool
    ) -> Iterator[dict[Key, float]]:
        """Yield the limits after each pass, with ever coarser changes, until the caller stops."""
        fmt, unchanged = outputs.number_format, outputs.rerun(None)
        trials = [(outputs.rerun, OUTPUT_JITTERS, jitter_size(fmt.name))]
        if fmt.is_narrow and not has_faults:
            # A tiny jitter flips no threshold, and a large one may miss a rare flip.
            trials.append((outputs.rerun, OUTPUT_JITTERS, fmt.step))
            trials.append((lambda _: outputs.rerun(lambda x: rounded(x, [fmt.name])), 1, fmt.step))
        passes = (sensitivity_so_far(run, unchanged, n, size) for run, n, size in trials)
        for sensitivities in itertools.chain.from_iterable(passes):
            allowed = {}
            for key, sensitivity in sensitivities.items():
                same, noise = outputs.reference[key], sensitivity * fmt.step
                allowed[key] = measure(same, same, fmt, self._limits, noise=noise).limit
            yield allowed

    def _metrics(self, measured: Measurement, fmt: NumberFormat) -> Metrics:
        verdict: Verdict = "ok"
        cause = ""
        if measured.nonfinite:
            verdict = "nonfinite"
            cause = f"NaN or Inf differ in {count(measured.nonfinite, 'place')}."
        elif not measured.rms_ratio <= 1:
            verdict = "precision" if fmt.is_narrow or fmt.name in QUANTIZED else "wrong"
            cause = (
                f"they are {measured.error:.2g} apart, and rounding explains {measured.limit:.2g}."
            )
        elif measured.error > self._limits.own_error:
            cause = f"rounding in {fmt.name} adds up to {measured.error:.0%} of the outputs."
        return Metrics(
            verdict,
            carried_error=measured.error,
            limit=measured.limit,
            rms_ratio=measured.rms_ratio,
            max_abs_error=measured.max_abs_error,
            nonfinite=measured.nonfinite,
            symptom="" if verdict == "ok" else "differ",
            cause=cause,
        )


def _with_coverage(metrics: Metrics, outputs: ModelOutputs, rows: Mapping[str, Outcome]) -> Metrics:
    """Outputs that agree say nothing about rows that saw only zeros, or that were replaced."""
    if any(row.rule == all_zeros.__name__ for row in rows.values()):
        if holds_only_zeros(outputs.batch()):
            return Metrics("unchecked", cause="the batch is all zeros; pass real examples.")
        if holds_only_zeros(outputs.reference.values()):
            return Metrics("unchecked", cause="they are all zeros, on both sides.")
    replaced = [name for name, row in rows.items() if row.is_random and row.verdict == "unchecked"]
    if last := next((name for name in replaced if name in outputs.makers), None):
        return Metrics("unchecked", cause=f"they come from {last}, which draws random numbers.")
    if metrics.cause:
        return metrics
    if not replaced:
        is_rounded = outputs.is_self_check and metrics.carried_error > 0
        cause = f"the outputs differ by {metrics.carried_error:.1e}, which is rounding."
        return replace(metrics, cause=cause) if is_rounded else metrics
    cause = f"{replaced[0]} is random, so the layers behind it were given the reference's values."
    return replace(metrics, cause=cause)
