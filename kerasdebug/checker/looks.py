"""The arithmetic of a look, which Keras layers and a session's operations share. No Keras."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.causes import Judgement, is_healthy
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.diff.measure import Measurement, relative_error
from kerasdebug.diff.records import FAULTS, Metrics, Verdict
from kerasdebug.diff.rounding import jitter_size, jittered
from kerasdebug.text import count

Key = TypeVar("Key")


def measure_noise(
    run: Callable[[Callable[[Array], Array]], Mapping[Key, Array]],
    centre: Mapping[Key, Array],
    number_format: limits.NumberFormat,
    jitters: int,
    size: float | None = None,
    jitter: Callable[..., Array] = jittered,
) -> dict[Key, Array]:
    """How far each float element moves under jitter, scaled up to the format's step.

    `run` applies the change that it is given to the operands, and returns the results. The
    jitter is the smallest there is, unless `size` is given.
    """
    size = size or jitter_size("float64" if number_format.name == "float64" else "float32")
    squares = {slot: np.zeros(x.shape) for slot, x in centre.items() if x.dtype.kind == "f"}
    for seed in range(jitters):
        moved = run(functools.partial(jitter, seed=seed, size=size))
        for slot, total in squares.items():
            if slot in moved and moved[slot].shape == total.shape:
                with np.errstate(invalid="ignore", over="ignore"):
                    change = np.square(moved[slot] - centre[slot], dtype=np.float64)
                total += np.where(np.isfinite(change), change, 0)
    scale = number_format.step / size
    return {slot: np.sqrt(total / jitters) * scale for slot, total in squares.items()}


def worst_of(measured: Mapping[Key, Measurement]) -> Key:
    def severity(slot: Key) -> tuple[bool, bool, float]:
        return not is_healthy(measured[slot]), measured[slot].nonfinite > 0, measured[slot].ratio

    return max(measured, key=severity)


def rounding_shift(before: Array, after: Array) -> float:
    if before.shape != after.shape or count_nonfinite(after) > count_nonfinite(before):
        return math.inf
    if before.size < limits.MIN_ELEMENTS_FOR_SHARES:
        return 0.0
    # An integer that is off by one is as wrong as any other.
    is_float = before.dtype.kind == "f"
    return relative_error(before, after) if is_float else float(np.mean(before != after))


def count_nonfinite(values: Array) -> int:
    return int(np.count_nonzero(~np.isfinite(values))) if values.dtype.kind == "f" else 0


def largest_finite(arrays: list[Array]) -> float:
    floats = (x for x in arrays if x.dtype.kind == "f")
    return max(
        (float(np.max(np.abs(x), where=np.isfinite(x), initial=0)) for x in floats), default=0
    )


def output_severity(measured: Measurement) -> tuple[bool, bool, float]:
    return measured.nonfinite > 0, measured.rms_ratio > 1, measured.error


def output_metrics(measured: Measurement, fmt: NumberFormat) -> Metrics:
    verdict: Verdict = "ok"
    cause = ""
    if measured.nonfinite:
        verdict, cause = "nonfinite", f"NaN or Inf differ in {count(measured.nonfinite, 'place')}."
    elif not measured.rms_ratio <= 1:
        verdict = "precision" if fmt.is_half or fmt.name in limits.QUANTIZED else "wrong"
        cause = f"they are {measured.error:.2g} apart, and rounding explains {measured.limit:.2g}."
    elif measured.error > limits.MAX_OWN_ERROR:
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


def row_metrics(
    judgement: Judgement,
    first: Measurement | None,
    final: Measurement | None,
    carried_error: float,
    picture: Callable[[], Array],
) -> Metrics:
    """A row's first and last look. `picture` pools its difference, and is asked only at a fault."""
    verdict, symptom, cause = judgement.verdict, judgement.symptom, judgement.cause
    if first is None or final is None:
        nothing = 0.0 if verdict == "ok" else math.nan
        return Metrics(
            verdict, nothing, carried_error, rms_ratio=nothing, symptom=symptom, cause=cause
        )
    if verdict in FAULTS:
        difference = picture()
    else:
        with np.errstate(over="ignore"):
            difference = np.array(first.peaks).astype(np.float32).reshape(-1, 1)
    explained = max(0.0, first.error - final.error) if verdict == "ok" else 0.0
    return Metrics(
        verdict=verdict,
        own_error=first.error,
        carried_error=carried_error,
        limit=final.limit + explained,
        rms_ratio=final.rms_ratio,
        scale_ratio=final.scale_ratio,
        channel_ratio=final.channel_ratio,
        element_ratio=final.element_ratio,
        max_abs_error=first.max_abs_error,
        nonfinite=first.nonfinite,
        symptom=symptom,
        cause=cause,
        difference=difference,
    )
