"""Each rule for a row's gradients, on a few numbers and with no model."""

import numpy as np
import pytest

from kerasdebug.diff.judging.causes import RAISES
from kerasdebug.diff.judging.gradients import GRADIENT_DOUBTS, GRADIENT_EXCUSES
from kerasdebug.diff.judging.limits import FORMATS
from kerasdebug.diff.judging.outcomes import OK, Judgement, Outcome
from kerasdebug.diff.judging.questions import RerunFailed, TensorPair
from tests.judging.fakes import ZIGZAG, FakeGradients, X, gradient_result, judge_gradients, times

SAME = times(1)
FLOAT32 = FORMATS["float32"]
FIRST = X.min() == X


def doubles_unless(condition):
    """A target that is right only in a rerun for which the condition holds."""
    return lambda upstream, how, _: upstream * (1 if how and condition(upstream, how) else 2)


def noisy(level):
    """A reference that any jitter moves by `level` times the jitter's own size."""
    return lambda upstream, _, change: upstream + (level * (change(X / 3) - X / 3) if change else 0)


def blurred(upstream, *_):
    return upstream + 0.01 * ZIGZAG


DOUBLED = FakeGradients(SAME, times(2))
SATURATED = TensorPair(0 * X + 0.99, 0 * X + 0.99)
# For each rule: a row that it decides, the outcome of that row's forward pass, and the verdict.
RULES = {
    "nan_upstream": (FakeGradients(times(0), times(0), upstream=X * np.nan), None, "unchecked"),
    "saturated": (
        FakeGradients(SAME, times(2), "bfloat16", output_pair=SATURATED),
        None,
        "unchecked",
    ),
    "all_nan": (FakeGradients(times(np.nan), times(np.nan)), None, "unchecked"),
    "too_small_or_noisy": (FakeGradients(times(1e-9), times(0), "float16"), None, "unchecked"),
    "forward_not_ok": (DOUBLED, Outcome(Judgement("wrong")), "unchecked"),
    "small_loss": (FakeGradients(times(1e-7), times(0), usual_size=0.1), None, "ok"),
    "rounding": (FakeGradients(noisy(1e3), blurred), None, "ok"),
    "flipped_draws": (DOUBLED, Outcome(OK, is_random=True), "unchecked"),
    "nan_operand": (FakeGradients(SAME, times(2), has_nonfinite_operands=True), None, "unchecked"),
    "lost_gradient": (
        FakeGradients(SAME, times(np.nan), "float16", 1e-9 * X, upstream_dtype="float16"),
        None,
        "unchecked",
    ),
}


def test_every_rule_has_a_case():
    rules = *GRADIENT_DOUBTS.rules, *GRADIENT_EXCUSES.rules
    assert list(RULES) == [rule.__name__ for rule in rules]


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_decides_its_case(rule):
    row, forward, verdict = RULES[rule]
    result = gradient_result(row, forward)
    assert (result.rule, result.metrics.verdict) == (rule, verdict)


def test_equal_gradients_agree_and_a_factor_is_named():
    assert judge_gradients(FakeGradients(SAME, SAME)).verdict == "ok"
    found = judge_gradients(FakeGradients(SAME, times(1.5)))
    assert (found.verdict, found.own_error) == ("wrong", pytest.approx(0.5))
    assert found.cause.startswith("its input's gradient is 1.5 times the reference's")
    assert judge_gradients(FakeGradients(SAME, times(1.5)), tolerance=2e4).verdict == "ok"


def test_a_gradient_that_raises_is_unchecked():
    assert judge_gradients(FakeGradients(SAME, SAME), error="no kernel").symptom == RAISES


@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        (Outcome(Judgement("wrong")), "unchecked"),
        (Outcome(Judgement("unchecked")), "unchecked"),
        (Outcome(OK, is_random=True), "unchecked"),
        (Outcome(Judgement("unchecked"), rule="all_zeros"), "wrong"),
    ],
)
def test_a_gradient_is_not_blamed_for_outputs_that_differ(forward, verdict):
    assert judge_gradients(FakeGradients(SAME, times(2)), forward).verdict == verdict


def test_rounded_operands_explain_a_difference():
    def reference(upstream, how, change):
        return upstream * np.float32(1.05 if how and how.is_rounded else 1)

    assert judge_gradients(FakeGradients(reference, times(1.05), "bfloat16")).verdict == "ok"


@pytest.mark.parametrize(("level", "verdict"), [(1, "wrong"), (1e3, "ok"), (1e5, "unchecked")])
def test_noise_excuses_a_difference_until_zeros_would_pass(level, verdict):
    row = FakeGradients(noisy(level), blurred)
    assert judge_gradients(row).verdict == verdict


@pytest.mark.parametrize(("output", "verdict"), [(-1e-3, "ok"), (1e-3, "wrong")])
def test_a_relu_that_rounding_flips_is_left_out(output, verdict):
    outputs = TensorPair(np.where(FIRST, 1e-3, X), np.where(FIRST, output, X))
    row = FakeGradients(SAME, lambda upstream, *_: upstream * ~FIRST, output_pair=outputs)
    assert judge_gradients(row).verdict == verdict


def test_saturated_outputs_say_nothing_of_the_slope_in_16_bits():
    found = judge_gradients(FakeGradients(SAME, times(2), "bfloat16", output_pair=SATURATED))
    assert (found.verdict, "saturated" in found.cause) == ("unchecked", True)


@pytest.mark.parametrize(("others", "verdict"), [(1e-6, "unchecked"), (1e-3, "precision")])
def test_nor_do_the_probabilities_that_float16_cannot_hold_beside_a_sure_class(others, verdict):
    outputs = np.float32(np.where(np.arange(4), others, 1 - 3 * others) + 0 * X)
    row = FakeGradients(SAME, times(1.1), "float16", output_pair=TensorPair(outputs, outputs))
    assert judge_gradients(row).verdict == verdict


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (FakeGradients(SAME, times(2), has_nonfinite_operands=True), "fed NaN or Inf already"),
        (FakeGradients(SAME, SAME, upstream=X * np.nan), "fed a gradient of NaN or Inf"),
        (FakeGradients(times(np.nan), times(np.nan)), "nothing but NaN or Inf"),
        (
            FakeGradients(SAME, times(0), "float16", 1e-9 * X, upstream_dtype="float16"),
            "float16 has already lost",
        ),
        (
            FakeGradients(SAME, times(np.nan), "float16", 1e-9 * X, upstream_dtype="float16"),
            "float16 has already lost",
        ),
        (FakeGradients(times(1e-9), times(0), "float16"), "beside those of the other layers"),
    ],
)
def test_gradients_that_prove_nothing_are_unchecked(row, words):
    found = judge_gradients(row)
    assert found.verdict == "unchecked"
    assert words in found.cause


@pytest.mark.parametrize(("scale", "advice"), [(1, "LossScaleOptimizer"), (8, "of 8 is not")])
def test_gradients_that_vanish_at_the_real_loss_scale_are_a_fault(scale, advice):
    found = judge_gradients(FakeGradients(times(1e-9), times(0), "float16", loss_scale=scale))
    assert (found.verdict, advice in found.cause) == ("precision", True)


def test_a_weights_gradient_that_is_all_noise_is_no_fault_and_keeps_its_ratio():
    def judged(weight):
        return judge_gradients(
            FakeGradients(noisy(1e3), times(100), "bfloat16", weight_name=weight)
        )

    assert (judged("bias").verdict, judged(None).verdict) == ("unchecked", "precision")
    assert judged("bias").ratio > 10


@pytest.mark.parametrize(("terms", "verdict"), [(4095, "ok"), (4096, "precision")])
def test_noise_does_not_excuse_the_digits_that_a_long_sum_loses(terms, verdict):
    def reference(upstream, how, change):
        return noisy(60)(X * upstream.max(), how, change)

    upstream = np.ones((terms, 4), "float32")
    row = FakeGradients(reference, lambda *_: X + 0.45 * ZIGZAG, "bfloat16", upstream)
    row.weight_name = lambda key: "kernel"
    assert judge_gradients(row).verdict == verdict


def half(target, reference=SAME, upstream=X, **answers):
    return FakeGradients(
        reference, target, "float16", upstream, format_in_float32=FLOAT32, **answers
    )


def nan_in_16_bits(factor):
    return lambda upstream, how, _: upstream * (factor if how and how.is_float32 else np.nan)


def is_short(upstream, how):
    return how.is_float32 or np.count_nonzero(upstream) <= 64


CAUSES = [
    (FakeGradients(SAME, times(0)), "wrong", "is zero on the target"),
    (FakeGradients(times(0), SAME), "wrong", "is zero on the reference alone"),
    (
        FakeGradients(SAME, times(-1), sublayer_name="dense"),
        "wrong",
        "hands to dense differs by 200%",
    ),
    (FakeGradients(SAME, times(np.nan)), "nonfinite", "the reference has 0 and the target 64"),
    (
        FakeGradients(SAME, doubles_unless(lambda _, how: how.is_untied)),
        "wrong",
        "at ties or kinks",
    ),
    (half(times(2)), "wrong", "in float32 too"),
    (half(doubles_unless(lambda _, how: how.is_float32)), "precision", "and agrees in float32"),
    (
        half(doubles_unless(is_short), upstream=np.tile(X, (2, 1)), weight_name="bias"),
        "precision",
        "too coarse for a sum of 32 terms",
    ),
    (half(nan_in_16_bits(1)), "nonfinite", "though its values would fit"),
    (half(nan_in_16_bits(1e5), times(1e5)), "nonfinite", "reaches 200,000"),
]


@pytest.mark.parametrize(("row", "verdict", "words"), CAUSES, ids=[case[2] for case in CAUSES])
def test_a_cause_says_what_the_trials_showed(row, verdict, words):
    found = judge_gradients(row)
    assert found.verdict == verdict
    assert words in found.cause


def test_no_cause_claims_a_float32_run_that_raised():
    def target(upstream, how, change):
        if how and how.is_float32:
            raise RerunFailed("no kernel")
        return 2 * upstream

    found = judge_gradients(half(target))
    assert (found.verdict, "float32" in found.cause) == ("wrong", False)


def test_a_second_look_that_raises_is_unchecked():
    def refuse(*args):
        raise RerunFailed("no kernel")

    found = judge_gradients(FakeGradients(SAME, times(2), rerun=refuse))
    assert (found.verdict, "no kernel" in found.cause) == ("unchecked", True)
