"""Rounds and jitters values, to learn how much of a difference rounding explains."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging.limits import FORMATS

_GOLDEN = 0x9E3779B97F4A7C15
_MIXER = 0xBF58476D1CE4E5B9
_RMS_OF_HALF_STEP = 3**-0.5  # Of an error that is spread evenly up to it.


def rounded(values: Array, dtypes: Iterable[str | None]) -> Array:
    """Pass floats through these dtypes and back. Gives `values` itself if none is narrower."""
    if values.dtype.kind != "f":
        return values
    result = values
    for name in dict.fromkeys(dtypes):
        if name in FORMATS and FORMATS[name].step > FORMATS[values.dtype.name].step:
            with np.errstate(over="ignore", invalid="ignore"):
                narrow = result.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
            result = narrow.astype(values.dtype)
    return result


def jitter_size(dtype: str) -> float:
    """The relative size of one jitter in float32 or float64: their spacing at 1."""
    return float(np.finfo(dtype).eps)


def jittered(values: Array, seed: int, size: float) -> Array:
    """Multiply each float by 1 ± `size`.

    The sign is a hash of the value and whole numbers are left alone, so that ties, zeros and
    token ids survive.
    """
    if values.dtype.kind != "f":
        return values
    width = 8 * values.dtype.itemsize
    word = np.dtype(f"u{values.dtype.itemsize}").type
    flat = np.ascontiguousarray(values).reshape(-1)
    mixed = flat.view(word) ^ word(((seed + 1) * _MIXER % 2**64) >> (64 - width))
    mixed *= word(_GOLDEN >> (64 - width))
    mixed ^= mixed >> word(width // 2 - 1)
    mixed *= word(_MIXER >> (64 - width) | 1)
    with np.errstate(invalid="ignore", over="ignore"):
        # The hash's top bit, read as a float's sign.
        factor = np.copysign(values.dtype.type(size), mixed.view(values.dtype))
        factor *= flat != np.rint(flat)
        factor += 1
        factor *= flat
    result: Array = factor.reshape(values.shape)
    return result


def jittered_on_grid(values: Array, seed: int, size: float) -> Array:
    """Likewise, but as a scale rounds a matrix: by the largest value in each row or column."""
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
