"""Faults that no layer shows alone are found by bisection."""

import math

import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from kerasdebug.checker import bisection
from kerasdebug.checker.replay import LayerReplay
from kerasdebug.targets.local import LocalTarget
from tests.support import chain, names, normal, only_on


def tanhs(number):
    return [layers.Activation("tanh") for _ in range(number)]


@only_on("tensorflow")
def test_a_fault_that_only_fusion_makes_is_found():
    """XLA folds the two constants into one, so the rounding of eager mode is gone."""
    import tensorflow as tf

    x = normal(8, 6)
    there, back = layers.Lambda(lambda x: x + 1e8, name="there"), layers.Lambda(lambda x: x - 1e8)
    model = chain(x, *tanhs(3), there, back)
    assert not np.any(model(x))
    assert np.all(tf.function(model, jit_compile=True)(x))
    report = kd.compare(model, x, "xla")
    assert names(report.faults) == ["there"]
    assert "unless its output is" in report.culprit.cause


class Nudged(layers.Layer):
    """Within rounding of the identity, but a threshold behind it tells the difference."""

    def __init__(self, nudge, **kwargs):
        super().__init__(**kwargs)
        self.nudge = nudge

    def call(self, x):
        return x + self.nudge


@pytest.mark.every_backend
@pytest.mark.parametrize(("before", "after"), [(0, 1), (5, 2), (41, 20)])
def test_a_small_error_that_a_later_layer_amplifies_is_found_in_few_runs(
    before, after, monkeypatch
):
    x = np.float32(np.random.default_rng(0).integers(1, 4, (8, 6)))

    def build(nudge):
        same = [layers.Identity() for _ in range(before + after)]
        planted, floor = Nudged(nudge, name="planted"), layers.Lambda(ops.floor)
        return chain(x, *same[:before], planted, *same[before:], floor)

    runs, find, run = [], bisection.Bisection.find, LocalTarget.run

    def counted(*args):
        monkeypatch.setattr(LocalTarget, "run", lambda *a: runs.append(1) or run(*a))
        found = find(*args)
        monkeypatch.setattr(LocalTarget, "run", run)
        return found

    monkeypatch.setattr(bisection.Bisection, "find", counted)
    report = kd.compare(build(0.0), x, build(-1e-6))
    assert names(report.faults) == ["planted"]
    assert report.culprit.own_error < 1e-6 < 0.3 < report.output_error
    assert len(runs) <= math.ceil(math.log2(len(report.layers))) + 1


def test_a_layer_that_could_not_be_judged_is_not_said_to_agree(monkeypatch):
    def refuse(*args):
        raise RuntimeError("not alone")

    monkeypatch.setattr(LayerReplay, "run", refuse)
    x = normal(8, 6)
    first, second = (chain(x, Nudged(each, name="planted"), *tanhs(1)) for each in (0.0, 0.5))
    report = kd.compare(first, x, second)
    assert names(report.faults) == ["planted"]
    assert report.culprit.cause.startswith("it can't be judged by itself")


def test_errors_that_only_add_up_accuse_no_layer():
    x = np.float32(np.random.default_rng(0).integers(1, 3, (8, 6)))
    first, second = (chain(x, *(Nudged(each) for _ in range(40))) for each in (0.0, 2e-5))
    report = kd.compare(first, x, second)
    assert (report.faults, report.output.verdict) == ([], "wrong")
