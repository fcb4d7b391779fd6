"""Measures the difference between two tensors against what rounding allows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging.limits import Limits, NumberFormat

# Elements per block: the block and its temporaries stay in the processor's cache.
BLOCK = 1 << 16
# Sums of float32 squares are trusted for an rms in this range; the rest is redone in float64.
_SAFE_RMS = (1e-12, 1e15)
_HEALTHY_POOL = 4
_FAULTY_POOL = 64
DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class Measurement:
    """One tensor's difference. The ratios are multiples of their limits."""

    size: int
    reference_rms: float = 0.0
    error: float = 0.0
    limit: float = 0.0
    rms_ratio: float = 0.0
    scale_ratio: float = 0.0
    channel_ratio: float = 0.0
    element_ratio: float = 0.0
    max_abs_error: float = 0.0
    nonfinite: int = 0
    is_void: bool = False  # Whether both sides are the same NaN or Inf throughout.
    peaks: tuple[float, ...] = (0.0,)  # The largest difference in each quarter of the tensor.

    @property
    def ratio(self) -> float:
        return max(self.rms_ratio, self.scale_ratio, self.channel_ratio, self.element_ratio)

    @property
    def within_limits(self) -> bool:
        return not self.nonfinite and self.ratio <= 1

    @property
    def fails_in_places(self) -> bool:
        """Whether a channel or an element is off, in a tensor that passes as a whole."""
        return self.ratio > 1 >= max(self.rms_ratio, self.scale_ratio)

    def against(self, limit: float) -> "Measurement":
        """Return the same error, held to another limit for the whole difference."""
        return replace(self, limit=limit, rms_ratio=_quotient(self.error, limit))

    def against_size(self, difference: float, allowed: float) -> "Measurement":
        """Return the same error, held to one absolute limit in place of the four tests."""
        limit, ratio = _quotient(allowed, self.reference_rms), _quotient(difference, allowed)
        others = dict.fromkeys(("scale_ratio", "channel_ratio", "element_ratio"), math.nan)
        return replace(self, limit=limit, rms_ratio=ratio, **others)  # type: ignore[arg-type]


def measure(
    reference: Array,
    target: Array,
    number_format: NumberFormat,
    limits: Limits = DEFAULT_LIMITS,
    *,
    noise: Array | None = None,
    channel_axis: int = -1,
) -> Measurement:
    """Return the results of the four tests. Anything but floats must be equal.

    Args:
        reference: The reference's values.
        target: The target's values.
        number_format: The coarser side's.
        limits: Those of the four tests.
        noise: How far each element moves through rounding alone, where that was measured.
        channel_axis: The axis of the worst-channel test.
    """
    if reference.shape != target.shape:
        return _unequal(reference.size, math.inf, math.nan)
    if reference.size == 0:
        return Measurement(0)
    if reference.dtype.kind not in "fc" or target.dtype.kind not in "fc":
        if np.array_equal(reference, target):
            return Measurement(reference.size)
        largest = float(np.max(absolute_difference(reference, target)))
        return _unequal(reference.size, relative_error(reference, target), largest)

    reference, target = _alike(reference, target)
    expected, actual = _matrix(reference, channel_axis), _matrix(target, channel_axis)
    if noise is not None and reference.dtype.kind == "c":
        noise = noise * (1 + 1j)
    spread = None if noise is None else _matrix(noise, channel_axis)
    with np.errstate(all="ignore"):
        result = _measure_finite(expected, actual, spread, number_format, limits)
        low, high = _SAFE_RMS
        if low < result.reference_rms < high and math.isfinite(result.error):
            return result
        expected, actual, mismatches = _finite_part(expected, actual)
        result = _measure_finite(expected, actual, spread, number_format, limits)
    if mismatches:
        return replace(result, nonfinite=mismatches, error=math.inf, rms_ratio=math.inf)
    return replace(result, is_void=result.reference_rms == 0 and not np.isfinite(reference).any())


def measure_gradient(
    reference: Array, target: Array, fmt: NumberFormat, limits: Limits
) -> Measurement:
    """Return the results of a gradient's two tests: of the whole difference, and of the scale."""
    if reference.size == 0:
        return Measurement(0)
    expected, actual = _matrix(reference, -1).reshape(-1, 1), _matrix(target, -1).reshape(-1, 1)
    mismatches = 0
    with np.errstate(all="ignore"):
        size, error, product, peaks = _gradient_sums(expected, actual)
        low, high = _SAFE_RMS
        if not (low**2 * len(expected) < size < high**2 * len(expected) and math.isfinite(error)):
            expected, actual, mismatches = _finite_part(expected, actual)
            size, error, product, peaks = _gradient_sums(expected, actual)
    rms = math.sqrt(size / len(expected))
    allowance = fmt.step * rms + fmt.floor
    limit = limits.gradient_rms * allowance
    error = math.inf if mismatches else math.sqrt(error / len(expected))
    return Measurement(
        size=reference.size,
        reference_rms=rms,
        error=_quotient(error, rms),
        limit=limit / rms if rms else 0.0,
        rms_ratio=error / limit,
        scale_ratio=abs(product) / len(expected) / rms / allowance / limits.scale if rms else 0.0,
        max_abs_error=max(peaks),
        nonfinite=mismatches,
        is_void=rms == 0 and not np.isfinite(reference).any(),
        peaks=tuple(peaks),
    )


def measure_flips(reference: Array, target: Array, limit: float) -> Measurement:
    """Return the share of integers or booleans that differ, as an error with this limit."""
    return Measurement(reference.size, error=float(np.mean(reference != target))).against(limit)


def _gradient_sums(reference: Array, target: Array) -> tuple[float, float, float, list[float]]:
    size = error = product = 0.0
    peaks = [0.0] * min(len(reference), _HEALTHY_POOL)
    for quarter, block in _blocks(len(reference), 1, len(peaks)):
        expected = reference[block]
        difference = target[block] - expected
        size += float(np.vdot(expected, expected))
        error += float(np.vdot(difference, difference))
        product += float(np.vdot(difference, expected))
        peaks[quarter] = max(peaks[quarter], float(difference.max()), -float(difference.min()))
    return size, error, product, peaks


def relative_error(reference: Array, target: Array) -> float:
    """Return the relative L2 error. Matching NaN and Inf are left out; others make it infinite."""
    if reference.shape != target.shape:
        return math.inf
    if reference.dtype.kind in "OSU":
        return float(np.mean(reference != target)) if reference.size else 0.0
    reference, target = _alike(reference, target)
    expected, actual = _matrix(reference, -1).reshape(-1, 1), _matrix(target, -1).reshape(-1, 1)
    with np.errstate(all="ignore"):
        size, error = _sums_of_squares(expected, actual)
        low, high = _SAFE_RMS
        if not (low**2 * len(expected) < size < high**2 * len(expected) and math.isfinite(error)):
            expected, actual, mismatches = _finite_part(expected, actual)
            size, error = (0.0, math.inf) if mismatches else _sums_of_squares(expected, actual)
    return math.sqrt(_quotient(error, size))


def count_nonfinite(values: Array) -> int:
    """Return how many values are NaN or Inf."""
    return int(np.count_nonzero(~np.isfinite(values))) if values.dtype.kind in "fc" else 0


def holds_only_zeros(arrays: Iterable[Array]) -> bool:
    """Return whether there are floats among these arrays, and all of them are zero."""
    floats = [x for x in arrays if x.dtype.kind in "fc" and x.size]
    return bool(floats) and not any(x.any() for x in floats)


def largest_finite(arrays: Iterable[Array]) -> float:
    """Return the largest finite magnitude among the floats."""
    floats = (x for x in arrays if x.dtype.kind == "f")
    return max(
        (float(np.max(np.abs(x), where=np.isfinite(x), initial=0)) for x in floats), default=0
    )


def largest_of(arrays: Iterable[Array]) -> float:
    """Return the largest magnitude, or NaN if a value is NaN."""
    ends = [end for values in arrays if values.size for end in (values.max(), -values.min())]
    return float(np.max(ends, initial=0))


def rms_of(values: Array) -> float:
    """Return the root mean square, with NaN and Inf counted as zeros."""
    with np.errstate(all="ignore"):
        squares = np.square(values, dtype=np.float64)
    return math.sqrt(np.sum(squares, where=np.isfinite(squares)) / max(values.size, 1))


def absolute_difference(reference: Array, target: Array) -> Array:
    """Return |target − reference|: 0 where NaN or Inf match, and Inf where they don't."""
    if reference.dtype.kind in "OSU":
        return np.asarray(reference != target, np.float32)
    common = np.result_type(reference, target, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.asarray(np.abs(np.subtract(target, reference, dtype=common)))
    if not np.isfinite(difference).all():
        difference[np.isnan(difference)] = np.inf
        difference[_same(reference, target)] = 0
    return difference


def pooled_difference(reference: Array, target: Array, channel_axis: int) -> Array:
    """Return the difference, max-pooled into a picture of (examples and positions) × channels."""
    if reference.shape != target.shape or reference.size == 0:
        return np.zeros((0, 0), np.float32)
    picture = _matrix(absolute_difference(reference, target), channel_axis)
    for axis, length in enumerate(picture.shape):
        bins = min(length, _FAULTY_POOL)
        picture = np.maximum.reduceat(picture, np.arange(bins) * length // bins, axis=axis)
    with np.errstate(over="ignore"):
        return picture.astype(np.float32)


def _measure_finite(
    reference: Array, target: Array, noise: Array | None, fmt: NumberFormat, limits: Limits
) -> Measurement:
    rows, channels = reference.shape
    reference_squares = _channel_squares(reference)
    rms = math.sqrt(reference_squares.sum() / reference.size)
    channel_size = np.maximum(np.sqrt(reference_squares / rows), rms)
    channel_noise = np.zeros(channels) if noise is None else np.sqrt(_channel_squares(noise) / rows)

    # Element allowances are kept in units of the step, which saves a multiplication.
    least_size = channel_size.astype(reference.dtype)
    least_noise = ((channel_noise + fmt.floor) / fmt.step).astype(reference.dtype)
    squares, product, worst = np.zeros(channels), 0.0, 0.0
    peaks = [0.0] * min(rows, _HEALTHY_POOL)
    for quarter, block in _blocks(rows, channels, len(peaks)):
        expected = reference[block]
        difference = target[block] - expected
        product += float(np.vdot(difference, expected))
        np.abs(difference, out=difference)
        peak = float(difference.max())
        if peak == 0:
            continue
        peaks[quarter] = max(peaks[quarter], peak)
        squares += np.einsum("ij,ij->j", difference, difference)
        allowed = np.abs(expected)
        np.maximum(allowed, least_size, out=allowed)
        if noise is None:
            allowed += least_noise[0]
        else:
            allowed += np.maximum((noise[block] + fmt.floor) / fmt.step, least_noise)
        difference /= allowed
        worst = max(worst, float(difference.max()) / fmt.step)

    error_rms = math.sqrt(squares.sum() / reference.size)
    noise_rms = math.sqrt(float(np.mean(channel_noise**2)))
    allowance = fmt.step * rms + fmt.floor + noise_rms
    channel_allowance = fmt.step * channel_size + fmt.floor + channel_noise
    scale = abs(product) / reference.size / rms if rms else 0.0
    worst_channel = float(np.max(np.sqrt(squares / rows) / channel_allowance))
    return Measurement(
        size=reference.size,
        reference_rms=rms,
        error=_quotient(error_rms, rms),
        limit=limits.rms * allowance / rms if rms else 0.0,
        rms_ratio=error_rms / allowance / limits.rms,
        scale_ratio=scale / allowance / limits.scale,
        channel_ratio=worst_channel / limits.channel,
        element_ratio=worst / limits.element,
        max_abs_error=max(peaks),
        peaks=tuple(peaks),
    )


def _blocks(rows: int, channels: int, parts: int = 1) -> Iterator[tuple[int, slice]]:
    height = max(1, BLOCK // channels)
    for part in range(parts):
        stop = rows * (part + 1) // parts
        for start in range(rows * part // parts, stop, height):
            yield part, slice(start, min(start + height, stop))


def _channel_squares(matrix: Array) -> Array:
    squares = np.zeros(matrix.shape[1])
    for _, block in _blocks(*matrix.shape):
        squares += np.einsum("ij,ij->j", matrix[block], matrix[block])
    return squares


def _sums_of_squares(reference: Array, target: Array) -> tuple[float, float]:
    size = error = 0.0
    for _, block in _blocks(len(reference), 1):
        difference = target[block] - reference[block]
        size += float(np.vdot(reference[block], reference[block]))
        error += float(np.vdot(difference, difference))
    return size, error


def _alike(reference: Array, target: Array) -> tuple[Array, Array]:
    """Make both complex if one of them is."""
    if "c" not in (reference.dtype.kind, target.dtype.kind):
        return reference, target
    dtype = np.result_type(reference, target)
    return np.asarray(reference, dtype), np.asarray(target, dtype)


def _matrix(values: Array, channel_axis: int) -> Array:
    """View as floats with one column per channel. A vector is one channel."""
    if values.dtype.kind == "c":
        return np.concatenate([_matrix(part, channel_axis) for part in (values.real, values.imag)])
    if values.dtype.kind != "f" or values.dtype.itemsize < 4:
        values = values.astype(np.float64)
    if values.ndim < 2 or values.size == 0:
        return values.reshape(-1, 1)
    if channel_axis != -1:
        values = np.moveaxis(values, channel_axis, -1)
    return values.reshape(-1, values.shape[-1])


def _finite_part(reference: Array, target: Array) -> tuple[Array, Array, int]:
    """Widen to float64, zero what is not finite on both sides, and count where that differs."""
    finite = np.isfinite(reference) & np.isfinite(target)
    mismatches = int(np.count_nonzero(~finite & ~_same(reference, target)))
    expected, actual = (
        np.where(finite, side, 0).astype(np.float64) for side in (reference, target)
    )
    return expected, actual, mismatches


def _same(reference: Array, target: Array) -> Array:
    same: Array = (reference == target) | (np.isnan(reference) & np.isnan(target))
    return same


def _quotient(part: float, whole: float) -> float:
    return part / whole if whole else (0.0 if part == 0 else math.inf)


def _unequal(size: int, error: float, largest: float) -> Measurement:
    infinite = math.inf
    return Measurement(
        size, error=error, rms_ratio=infinite, element_ratio=infinite, max_abs_error=largest
    )
