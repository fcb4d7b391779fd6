"""The blocked measurements, against the method's formulas written out in float64."""

import math

import ml_dtypes
import numpy as np
import pytest

from kerasdebug.diff.judging.limits import FORMATS, coarsest
from kerasdebug.diff.measure import measure, pooled_difference, relative_error
from kerasdebug.diff.rounding import jittered, rounded

SHAPES = [(), (7,), (1, 5), (3, 1), (4, 6, 5), (2, 3, 4, 9), (70_000, 3), (3, 70_000)]


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis=axis))


def by_the_book(reference, target, fmt, noise):
    channels = reference.shape[-1] if reference.ndim > 1 else 1
    r, t, n = (x.astype(float).reshape(-1, channels) for x in (reference, target, noise))
    d = t - r
    allowance = fmt.step * rms(r) + rms(n) + fmt.floor
    size = np.maximum(rms(r, 0), rms(r))
    per_channel = fmt.step * size + rms(n, 0) + fmt.floor
    per_element = fmt.step * np.maximum(abs(r), size) + np.maximum(n, rms(n, 0)) + fmt.floor
    return {
        "error": rms(d) / rms(r),
        "rms_ratio": rms(d) / allowance / 4,
        "scale_ratio": abs(np.mean(d * r)) / rms(r) / allowance / 2,
        "channel_ratio": np.max(rms(d, 0) / per_channel) / 8,
        "element_ratio": np.max(abs(d) / per_element) / 32,
        "max_abs_error": abs(d).max(),
    }


@pytest.mark.parametrize("seed", range(48))
def test_measurements_follow_the_formulas_at_any_size_and_scale(seed):
    rng = np.random.default_rng(seed)
    shape, scale = SHAPES[seed % len(SHAPES)], 10.0 ** rng.choice([-30, -9, 0, 4, 30])
    fmt = FORMATS[rng.choice(["float32", "float16", "bfloat16"])]
    reference = np.asarray(scale * rng.standard_t(3, shape), "float32")
    target = np.asarray(reference * 1.001 + scale * 1e-3 * rng.standard_normal(shape), "float32")
    noise = np.asarray(scale * 1e-3 * rng.random(shape)) if seed % 3 else None
    found = measure(reference, target, fmt, noise=noise)
    expected = by_the_book(reference, target, fmt, np.zeros(shape) if noise is None else noise)
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, rel=2e-3)
    assert relative_error(reference, target) == pytest.approx(expected["error"], rel=2e-3)


def test_channels_first_is_channels_last_moved():
    reference = np.random.default_rng(0).standard_normal((4, 50, 6, 6)).astype("float32")
    target = reference.copy()
    target[:, 3] *= 1.01
    first = measure(reference, target, FORMATS["float16"], channel_axis=1)
    last = measure(*(np.moveaxis(x, 1, -1) for x in (reference, target)), FORMATS["float16"])
    assert first == last
    assert first.channel_ratio > 1 > first.rms_ratio


@pytest.mark.parametrize(
    ("ours", "theirs", "mismatches"),
    [
        (np.nan, np.nan, 0),
        (np.inf, np.inf, 0),
        (np.nan, np.inf, 1),
        (np.inf, -np.inf, 1),
        (1.0, np.nan, 1),
        (np.inf, 1.0, 1),
    ],
)
@pytest.mark.parametrize("rest", [0.0, 1.0])
def test_only_nan_and_inf_in_the_same_places_agree(ours, theirs, mismatches, rest):
    reference, target = (np.array([rest, value, rest], "float32") for value in (ours, theirs))
    found = measure(reference, target, FORMATS["float32"])
    assert (found.nonfinite, found.within_limits) == (mismatches, not mismatches)
    assert found.error == relative_error(reference, target) == (math.inf if mismatches else 0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([10**17, 2], [10**17 + 1, 2]), ([True], [False]), (["a"], ["b"]), ([1.0], [1.0, 1.0])],
)
def test_all_but_floats_of_one_shape_must_be_equal(ours, theirs):
    reference, target = np.array(ours), np.array(theirs)
    assert not measure(reference, target, FORMATS["bfloat16"]).within_limits
    assert measure(reference, reference.copy(), FORMATS["bfloat16"]).within_limits


def test_a_zero_reference_agrees_only_with_zero():
    zeros = np.zeros((4, 4), "float32")
    assert measure(zeros, zeros, FORMATS["float32"]).within_limits
    assert not measure(zeros, zeros + 1e-20, FORMATS["float32"]).within_limits


def test_pooling_keeps_the_one_wrong_element():
    reference = np.zeros((1000, 300), "float32")
    target = reference.copy()
    target[999, 0] = -3
    picture = pooled_difference(reference, target, -1)
    assert picture.shape == (64, 64)
    assert (picture[63, 0], picture.sum()) == (3, 3)


def test_the_coarsest_format_keeps_the_narrowest_range():
    mixed = coarsest(["int32", None, "bfloat16", "float16", "float32"])
    assert (mixed.step, mixed.floor, mixed.largest) == (2**-8, 2**-25, 65504)


def test_rounding_passes_through_each_narrower_dtype():
    values = np.array([1001.0, 7e4, 1e-9], "float32")
    assert rounded(values, ["float32", "float64", "int32", None]) is values
    assert rounded(values, ["float16"]).tolist() == [1001, math.inf, 0]
    assert np.array_equal(rounded(values, ["bfloat16"]), values.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_jitter_is_tiny_balanced_and_keeps_ties_and_whole_numbers(dtype):
    size = float(np.finfo(dtype).eps)
    values = np.tile(np.random.default_rng(0).standard_normal(5000).astype(dtype), 2)
    first, second = (jittered(values, seed, size) for seed in (0, 1))
    assert np.array_equal(first[:5000], first[5000:])
    assert np.all((first != values) & (abs(first - values) <= 2 * size * abs(values)))
    assert 0.45 < np.mean(first > values) < 0.55
    assert 0.45 < np.mean(first == second) < 0.55
    whole = np.array([0, -3, 2000, np.inf], dtype)
    assert np.array_equal(jittered(whole, 0, size), whole)
    assert np.array_equal(jittered(np.tile(values, (15, 1)), 0, size), np.tile(first, (15, 1)))
