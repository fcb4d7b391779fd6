"""Rounds and jitters values, to learn how much of a difference rounding explains."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import ml_dtypes
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging.limits import FORMATS, UNTYING_NOISE
from kerasdebug.diff.measure import BLOCK, rms_of

Key = TypeVar("Key")
Change = Callable[[Array], Array]

_GOLDEN = 0x9E3779B97F4A7C15
_MIXER = 0xBF58476D1CE4E5B9
_RMS_OF_HALF_STEP = 3**-0.5  # Of an error that is spread evenly up to it.


def rounded(values: Array, dtypes: Iterable[str | None]) -> Array:
    """Return floats passed through these dtypes and back: `values` itself if none is narrower."""
    if values.dtype.kind != "f":
        return values
    result = values
    for name in dict.fromkeys(dtypes):
        if name in FORMATS and FORMATS[name].step > FORMATS[values.dtype.name].step:
            with np.errstate(over="ignore", invalid="ignore"):
                result = _narrowed(result, name).astype(values.dtype)
    return result


def _narrowed(values: Array, name: str) -> Array:
    if name == "TF32":  # It has float16's digits and float32's range.
        mantissas, exponents = np.frexp(values)
        return np.asarray(np.ldexp(mantissas.astype(np.float16).astype(values.dtype), exponents))
    return values.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def jitter_size(dtype: str) -> float:
    """Return the smallest jitter for a layer in this format: float32's or float64's spacing."""
    return float(np.finfo("float64" if dtype == "float64" else "float32").eps)


def jittered(values: Array, seed: int, size: float) -> Array:
    """Return each float multiplied by 1 ± `size`.

    The sign is a hash of the value and whole numbers are left alone, so that ties, zeros and
    token ids survive.
    """
    if values.dtype.kind == "c":
        parts = np.ascontiguousarray(values).view(values.real.dtype)
        return jittered(parts, seed, size).view(values.dtype).reshape(values.shape)
    if values.dtype.kind != "f":
        return values
    width = 8 * values.dtype.itemsize
    word = np.dtype(f"u{values.dtype.itemsize}").type
    flat = np.ascontiguousarray(values).reshape(-1)
    result = np.empty_like(flat)
    for start in range(0, flat.size, BLOCK):
        block = flat[start : start + BLOCK]
        mixed = block.view(word) ^ word(((seed + 1) * _MIXER % 2**64) >> (64 - width))
        mixed *= word(_GOLDEN >> (64 - width))
        mixed ^= mixed >> word(width // 2 - 1)
        mixed *= word(_MIXER >> (64 - width) | 1)
        # The hash's top bit becomes the sign of `size`.
        mixed &= word(1 << (width - 1))
        mixed |= values.dtype.type(size).view(word)
        with np.errstate(invalid="ignore", over="ignore"):
            factor = mixed.view(values.dtype)
            factor *= block != np.rint(block)
            factor += 1
            np.multiply(factor, block, out=result[start : start + BLOCK])
    return result.reshape(values.shape)


def jittered_by_scale(values: Array, seed: int, size: float) -> Array:
    """Return a matrix jittered as quantizing rounds it: by each row's or column's largest value."""
    moved = jittered(values, seed, size)
    if values.ndim < 2 or values.dtype.kind != "f" or not values.size:
        return moved
    # A depthwise kernel ends in an axis of one.
    sizes = np.atleast_1d(np.abs(np.nan_to_num(values, posinf=0, neginf=0)).squeeze())
    sizes = sizes.reshape(-1, sizes.shape[-1])
    largest = np.maximum(sizes.max(axis=0), sizes.max(axis=1, keepdims=True))
    with np.errstate(invalid="ignore"):
        signs = np.nan_to_num(np.sign(moved - values))
    steps = largest.reshape(values.shape) * values.dtype.type(size * _RMS_OF_HALF_STEP)
    return np.asarray(values + signs * steps)


def measure_sensitivity(
    run: Callable[[Change], Mapping[Key, Array]],
    unchanged: Mapping[Key, Array],
    jitters: int,
    size: float,
    jitter: Callable[..., Array] = jittered,
) -> dict[Key, Array]:
    """Return how far each float result moves per unit of relative change in the operands.

    Multiplied by a format's step, that is the noise which rounding to the format causes.

    Args:
        run: Applies a change to every operand, and returns the results.
        unchanged: The results without a change.
        jitters: How many runs to make.
        size: The relative size of each change.
        jitter: Makes the change.
    """
    return collections.deque(sensitivity_so_far(run, unchanged, jitters, size, jitter), 1).pop()


def sensitivity_so_far(
    run: Callable[[Change], Mapping[Key, Array]],
    unchanged: Mapping[Key, Array],
    jitters: int,
    size: float,
    jitter: Callable[..., Array] = jittered,
) -> Iterator[dict[Key, Array]]:
    """After each run, yield the least that `measure_sensitivity` can still come to."""
    squares = {key: np.zeros(x.shape) for key, x in unchanged.items() if x.dtype.kind in "fc"}
    for seed in range(jitters):
        moved = run(functools.partial(jitter, seed=seed, size=size))
        for key, total in squares.items():
            if key in moved and moved[key].shape == total.shape:
                with np.errstate(invalid="ignore", over="ignore"):
                    change = np.square(np.abs(moved[key] - unchanged[key]), dtype=np.float64)
                total += np.where(np.isfinite(change), change, 0)
        yield {key: np.sqrt(total / jitters) / size for key, total in squares.items()}


def untied(values: Array, seed: int) -> Array:
    """Return floats that are each moved a little, so that no two are equal or at a kink."""
    if values.dtype.kind != "f":
        return values
    noise = np.random.default_rng(seed).standard_normal(values.shape)
    return np.asarray(values + UNTYING_NOISE * (rms_of(values) or 1.0) * noise, values.dtype)


def moved_alike(expected: Array, before: Array, after: Array) -> Array:
    """Move the reference as the rerun moved, so that a fault of the reference itself stays."""
    if not (expected.shape == before.shape == after.shape):
        return after
    if expected.dtype.kind not in "fc":
        return np.where(before == after, expected, after)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(before), expected + (after - before), expected)
