"""A side is called wrong only if float64 or finite differences show it."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from tests.step.models import ELSEWHERE, X, Y, compiled, is_elsewhere, off_gradient_loss
from tests.support import BadGradient, OverflowsInFloat16, chain, normal

pytestmark = pytest.mark.every_backend


class Custom(layers.Layer):
    """Computes `here` on the reference, and `there` on `ELSEWHERE`."""

    def __init__(self, here, there):
        super().__init__(name="culprit")
        self.here, self.there = here, there

    def call(self, x):
        return (self.there if is_elsewhere() else self.here)(x)


def steeper(x):
    return ops.sin(x) + 0.05 * (ops.sin(x) - ops.stop_gradient(ops.sin(x)))


def one_pass_variance(x):
    return ops.mean(x * x, -1) - ops.mean(x, -1) ** 2


def two_pass_variance(x):
    return ops.mean((x - ops.mean(x, -1, keepdims=True)) ** 2, -1)


def straight_through(x):
    return x + ops.stop_gradient(ops.round(x) - x)


def leaky(slope, at_zero):
    return lambda x: ops.where(x > 0, x, ops.where(x == 0, at_zero * x, slope * x))


def stopped_below(at_zero):
    return lambda x: (kept := leaky(0, at_zero)(x)) + ops.stop_gradient(x - kept)


ZEROS = np.float32([[0, 1, 0], [2, 0, 3]])
DISPUTES = {
    "a steeper target": (ops.sin, steeper, X, "target", "give the reference's gradient"),
    "a steeper reference": (steeper, ops.sin, X, "reference", "give the target's gradient"),
    "a kink": (leaky(0.1, 1), leaky(0.1, 0.1), ZEROS, None, "both sides are defensible"),
    "two slopes": (
        leaky(1, 1),
        lambda x: ops.where(x < 0.5, 2 * x, x),
        ZEROS,
        None,
        "formulas differ",
    ),
    "straight through": (straight_through, lambda x: ops.round(x) + 0 * x, X, None, "can't tell"),
    "a kink in the gradient alone": (
        stopped_below(1),
        stopped_below(0.5),
        ZEROS,
        None,
        "can't tell",
    ),
    "two formulas": (ops.tanh, ops.softsign, X, None, "float64 can't tell"),
}


@pytest.mark.parametrize("name", DISPUTES)
def test_a_planted_difference_is_blamed_only_on_a_side_that_is_wrong(name):
    here, there, x, side, sentence = DISPUTES[name]
    report = kd.compare(chain(x, Custom(here, there)), x, ELSEWHERE, gradients=True)
    assert (report.culprit.name, report.culprit.wrong_side) == ("culprit", side)
    assert sentence in report.culprit.cause


@pytest.mark.slow
def test_float64_names_the_side_whose_formula_loses_its_digits():
    if keras.backend.backend() != "tensorflow" and not hasattr(keras.config, "x64_mode"):
        pytest.skip("this Keras has float64 only on TensorFlow")
    x = normal(8, 32) + 1000
    report = kd.compare(chain(x, Custom(two_pass_variance, one_pass_variance)), x, ELSEWHERE)
    assert report.culprit.wrong_side == "target"
    assert "In float64 it gives the reference's values" in report.culprit.cause


@pytest.mark.parametrize("layer", [OverflowsInFloat16, lambda: BadGradient(2.0, "float16")])
@pytest.mark.parametrize("narrow", ["reference", "target"])
def test_the_side_in_16_bits_is_wrong_whichever_it_is(layer, narrow):
    sides = {"reference": "float32", "target": "float32", narrow: "mixed_float16"}
    report = kd.compare(chain(X, layer()), X, **sides, gradients=True)
    assert report.culprit.wrong_side == narrow
    assert f"  wrong side {narrow}" in str(report)


def test_a_loss_is_held_to_its_own_slope():
    report = kd.compare(compiled(loss=off_gradient_loss), X, ELSEWHERE, y=Y)
    assert (report.culprit.part, report.culprit.wrong_side) == ("loss", "target")


def test_no_side_is_named_between_two_models_or_for_rows_that_agree():
    report = kd.compare(
        chain(X, layers.Dense(3), layers.ReLU()), X, chain(X, layers.Dense(3), layers.ReLU(0.5))
    )
    assert [row.wrong_side for row in report.rows] == [None, None]
    assert [row.source is None for row in report.rows] == [True, False]


def test_the_report_quotes_the_line():
    report = kd.compare(chain(X, OverflowsInFloat16()), X, "mixed_float16")
    quoted = f"{report.culprit.source}: return ops.exp(x * 0.0 + 20.0) * x"
    assert report.culprit.source.startswith("support.py:")
    assert f"  source     {quoted}" in str(report)
    assert quoted in report._repr_html_()
