import math
import tracemalloc

import numpy as np
import pytest

from kerasdebug.stats.averages import MovingAverage
from kerasdebug.stats.statistics import MAX_BINS
from kerasdebug.stats.summarize import summarize, summarize_all
from tests.stats.samples import KINDS, sample


def assert_summarizes(found, values):
    exact = np.asarray(values).astype(np.float64).reshape(-1)
    finite = exact[np.isfinite(exact)]
    counts = (exact.size, np.sum(exact == 0), np.isnan(exact).sum(), np.isinf(exact).sum())
    assert (found.size, found.zeros, found.nans, found.infs) == counts
    buckets = found.buckets()
    if not finite.size:
        assert buckets.shape == (0, 3)
        return
    assert (
        (buckets[0, 0], buckets[-1, 1]) == (found.low, found.high) == (finite.min(), finite.max())
    )
    assert np.array_equal(buckets[1:, 0], buckets[:-1, 1])
    assert len(buckets) <= MAX_BINS
    edges = [*buckets[:, 0], buckets[-1, 1]]
    assert np.array_equal(buckets[:, 2], np.histogram(finite, edges)[0])
    assert found.spread == pytest.approx(finite.std(), rel=1e-4, abs=1e-13 * abs(finite.mean()))
    assert found.mean == pytest.approx(finite.mean(), rel=1e-12, abs=1e-5 * finite.std())


@pytest.mark.parametrize("kind", KINDS)
def test_statistics_are_exact_at_any_size(kind):
    rng = np.random.default_rng(0)
    for size in (1, 2, 3, 100, 101, 2**16 + 1, 150_000):
        values = sample(kind, size, rng)
        assert_summarizes(summarize(values), values)


@pytest.mark.parametrize("seed", range(60))
def test_statistics_of_parts_add_up_to_those_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    parts = [sample(kind, rng.integers(1, 300), rng) for kind in rng.choice(list(KINDS), 3)]
    first, second, third = map(summarize, parts)
    whole = np.concatenate([part.astype(np.float64) for part in parts])
    assert_summarizes(first + second + third, whole)
    assert np.array_equal((first + (third + second)).buckets(), (first + second + third).buckets())


def test_a_spread_out_tensor_gets_at_least_thirty_bins():
    rng = np.random.default_rng(0)
    assert all(len(summarize(sample("normal", 1000, rng)).buckets()) >= 30 for _ in range(100))


def test_any_layout_is_read_on_several_threads_without_a_copy_of_the_whole(monkeypatch):
    monkeypatch.setattr("kerasdebug.stats.summarize._cores", lambda: 4)
    whole = np.random.default_rng(0).standard_normal((8, 64, 64, 384), "float32")
    views = [
        whole,
        whole.transpose(0, 3, 1, 2),
        whole[:, ::2, :, ::-1],
        whole[:0],
        whole[0, 0, 0, 0],
    ]
    tracemalloc.start()
    found = summarize_all([np.asarray(view) for view in views])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole.nbytes / 2
    assert np.array_equal(found[0].buckets(), found[1].buckets())
    for each, view in zip(found[2:], views[2:], strict=True):
        assert_summarizes(each, view)


def test_the_ends_of_float64_do_not_overflow():
    found = summarize(np.array([-1.7e308, -5e-324, 1.7e308]))
    assert np.isfinite(found.buckets()).all()
    assert found.buckets()[found.buckets()[:, 1] <= 0, 2].sum() == 2
    assert found.spread == pytest.approx(1.7e308 * math.sqrt(2 / 3))


def test_the_moving_average_is_debiased_and_outlives_a_nan():
    average = MovingAverage(0.9)
    assert math.isnan(average.value)
    for value in (5.0, math.nan, math.inf, 3.0):
        average.add(value)
    assert average.value == pytest.approx((0.9 * 5 + 3) / 1.9)
