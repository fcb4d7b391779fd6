"""Each rule for a quantized row, on a few numbers and with no model."""

import numpy as np
import pytest

from kerasdebug.diff.judging.quantized import LOSSES
from kerasdebug.diff.judging.questions import TensorPair
from kerasdebug.diff.quantization import Quantization
from tests.judging.fakes import ZIGZAG, FakeRow, X, judge


def quantized(reference, target, gain=1.0, step=0.01, scale=None, **answers):
    """The model's outputs are all 1, and take on `gain` times the row's error."""

    def outputs(changes):
        ones = np.ones(changes["y"].size)
        return [TensorPair(ones, ones + gain * changes["y"].ravel())]

    how = Quantization("int8", step, **(scale or {}))
    return FakeRow(reference, target, quantized={"y": how}, model_outputs_with=outputs, **answers)


def on_steps(values, step, **answers):
    return quantized(values, np.round(values / step) * step, step=step, **answers)


MIXED = X * np.float32([100, 100, 100, 0.1])
WIPED = {"wiped_out": (2.0, 1e7)}

# For each rule: a row that it accuses, and a near twin that is healthy.
RULES = {
    "lost_inner_values": (on_steps(X, 0.25, scale=WIPED), on_steps(X, 0.25)),
    "lost_signal": (on_steps(X, 5), on_steps(X, 5, gain=0.01)),
    "lost_channels": (on_steps(MIXED, 1, gain=2), on_steps(MIXED, 1, gain=0.5)),
    "amplified_rounding": (on_steps(X, 0.01, gain=200), on_steps(X, 0.01, gain=50)),
}


def test_every_rule_has_a_case():
    assert list(RULES) == [rule.__name__ for rule in LOSSES.rules]


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_accuses_its_case_and_not_the_twin(rule):
    outcome, twin = map(judge, RULES[rule])
    assert (outcome.rule, outcome.verdict, twin.verdict) == (rule, "precision", "ok")
    assert outcome.final.ratio > 1 >= twin.final.ratio
    assert judge(RULES[rule][0], tolerance=100).verdict == "ok"


def test_harm_is_the_error_that_the_row_alone_causes():
    assert judge(quantized(X, X + 0.004 * ZIGZAG, gain=3)).harm == pytest.approx(0.012, rel=1e-3)


def test_an_offset_that_leaves_nothing_for_what_varies_is_a_fault():
    assert "of its spread" in judge(on_steps(X + 100, 1)).judgement.cause


def test_rounding_is_not_singled_out_where_all_of_it_is_amplified():
    other = on_steps(X, 0.01, gain=200, name="other")
    assert judge(other, on_steps(X, 0.01, gain=200)).verdict == "ok"


@pytest.mark.parametrize(("is_output", "verdict"), [(True, "ok"), (False, "precision")])
def test_probabilities_that_the_model_returns_are_measured_against_one(is_output, verdict):
    answers = {"pair": {"is_probability": True}, "is_model_output": is_output}
    assert judge(on_steps(X / 2000, 2**-8, gain=100, **answers)).verdict == verdict


@pytest.mark.parametrize(("flips", "verdict"), [(6, "ok"), (7, "precision")])
def test_a_few_decisions_may_flip(flips, verdict):
    classes = np.arange(100)
    assert judge(quantized(classes, classes + (classes < flips), step=0)).verdict == verdict


def test_clipping_is_the_rows_fault_unless_earlier_errors_pushed_the_values_out():
    def clipped(**answers):
        return judge(quantized(X, np.minimum(X, 1.5), scale={"ends": (0, 1.5)}, **answers))

    assert clipped().judgement.symptom == "is clipped in int8"
    assert clipped(without_earlier_errors=X * 0.75).verdict == "ok"


@pytest.mark.parametrize(("gain", "verdict"), [(0.01, "ok"), (1, "precision")])
def test_a_channel_of_small_operands_is_excused_while_it_does_no_harm(gain, verdict):
    values = np.ones((16, 64), "float32")
    off = values + 0.2 * (np.arange(64) == 0) * ZIGZAG[:, :1]

    def sensitivity(keys, by_scale=False):
        return {"y": 50 * values} if by_scale else {}

    assert judge(quantized(values, off, gain, sensitivity=sensitivity)).verdict == verdict


@pytest.mark.parametrize(
    ("answers", "verdict", "words"),
    [
        ({}, "precision", "look for an outlier"),
        ({"scale": {"saturates": True}}, "precision", "inputs or inner values are cut off"),
        ({"scale": WIPED}, "precision", "such as a mask's constant"),
        ({"known_difference": "check the file"}, "wrong", "check the file, then"),
        ({"in_float32": [FakeRow(X, 1.2 * X)]}, "wrong", "from the same inputs"),
        ({"without_earlier_errors": 2 * X}, "unchecked", "earlier layers' rounding has already"),
    ],
)
def test_an_error_beyond_rounding_gets_its_cause(answers, verdict, words):
    judgement = judge(quantized(X, 1.2 * X, **answers)).judgement
    assert judgement.verdict == verdict
    assert words in judgement.cause


@pytest.mark.parametrize(("moved", "verdict"), [(0.31, "unchecked"), (0.29, "precision")])
def test_a_row_behind_a_fault_is_not_blamed_for_inputs_that_moved_far(moved, verdict):
    first = quantized(X, 1.2 * X, name="first")
    assert judge(first, quantized(X, 1.2 * X, input_error=moved)).verdict == verdict
