"""Each rule for a row's outputs, on a few numbers and with no model."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasdebug.diff.judging.doubts import DOUBTS
from kerasdebug.diff.judging.excuses import EXCUSES
from kerasdebug.diff.judging.forward import judge_rows
from kerasdebug.diff.judging.limits import FORMATS, Limits
from kerasdebug.diff.judging.questions import HalfValues, RerunFailed, TensorPair
from tests.judging.fakes import ZIGZAG, FakeRow, X, judge

NAN = np.where(X.max() == X, np.nan, X)
CLASSES = np.arange(100)
ONE_FLIPPED = np.where(CLASSES == 7, 8, CLASSES)
RARE = np.full(64, 1e-6, "float32")


def refuse(*args):
    raise RerunFailed("no kernel")


def never(*args, **kwargs):
    raise AssertionError("This question needed no answer.")


def noise(share, dtype="float32"):
    """The sensitivity at which rounding moves each value by this share of X."""
    return {"y": share * X / FORMATS[dtype].step}


def drawing_anew():
    offsets = itertools.count(1)
    return lambda key: X + 0.001 * next(offsets)


def masking(outputs):
    pairs = {"y": TensorPair(X, X), "mask": TensorPair(X > 0, X > 1.5, role="out_mask")}
    row = FakeRow(X, X, tensors=[*pairs], model_outputs_with_masks=[TensorPair(X, outputs)])
    row.pair = pairs.get
    return row


def drop_path(draws):
    return np.float32(draws > 0.1) * X


DRAWS = np.float32([[0.1001], *[[0.5]] * 15])


def dropping(target):
    def answer(keys, change):
        return {"y": drop_path(change(DRAWS))}

    return FakeRow(drop_path(DRAWS), target, "bfloat16", with_other_draws=answer)


def residue(name="row", **answers):
    large = {"y": np.ones_like(X)}
    tiny = 1e-8 * X, 1e-8 * ZIGZAG
    return FakeRow(*tiny, name=name, **{"kind": "graph operation", "sensitivity": large, **answers})


# For each rule: a row that it decides, the verdict, and a near twin that it must not decide.
RULES = {
    "different_draws": (
        FakeRow(X, X, different_draw_setting=("rate", 0.1, 0.5)),
        "wrong",
        FakeRow(X, X),
    ),
    "masked_steps_are_used": (
        FakeRow(X, X, masked_difference={"y": X}, model_outputs_with=[TensorPair(X, 1.1 * X)]),
        "wrong",
        FakeRow(X, X, masked_difference={"y": X}, model_outputs_with=[TensorPair(X, X)]),
    ),
    "all_nan": (FakeRow(X * np.nan, X * np.nan), "unchecked", FakeRow(NAN, NAN)),
    "all_zeros": (
        FakeRow(0 * X, 0 * X, inputs=[0 * X]),
        "unchecked",
        FakeRow(0 * X, 0 * X, inputs=[-X]),
    ),
    "random_draws": (FakeRow(X, 2 * X, is_random=True), "unchecked", FakeRow(X, X, is_random=True)),
    "layer_not_ok": (
        FakeRow(X, 2 * X, kind="state", layer_verdict="wrong"),
        "unchecked",
        FakeRow(X, 2 * X, kind="state", layer_verdict="ok"),
    ),
    "nan_weight": (
        FakeRow(NAN, X, nan_weight="dense/kernel"),
        "unchecked",
        FakeRow(X, 2 * X, nan_weight="dense/kernel"),
    ),
    "nan_gradient": (
        FakeRow(NAN, X, kind="update", is_fed_nan=True),
        "unchecked",
        FakeRow(X, 2 * X, kind="metric", is_fed_nan=True),
    ),
    "nan_input": (FakeRow(X, NAN, is_fed_new_nan=True), "unchecked", FakeRow(X, NAN)),
    "second_run": (
        FakeRow(X, 1.01 * X, sensitivity=noise(0.1), self_check="again"),
        "wrong",
        FakeRow(X, 1.01 * X, sensitivity=noise(0.1), self_check="reloaded"),
    ),
    "batch_summary": (
        FakeRow(X, 2 * X, is_per_example=False, model_outputs_with=[TensorPair(X, X)]),
        "unchecked",
        FakeRow(X, 2 * X, is_per_example=False, model_outputs_with=[TensorPair(X, 1.1 * X)]),
    ),
    "unused_mask": (masking(outputs=X), "ok", masking(outputs=1.001 * X)),
    "lost_input": (
        FakeRow(X, 2 * X, input_makers=[("scale", "float16", 1e6 * X)]),
        "unchecked",
        FakeRow(X, 2 * X, input_makers=[("scale", "float16", 1e3 * X)]),
    ),
    "rounding_residue": (residue(), "unchecked", residue(kind="layer")),
    "flipped_draws": (
        dropping(drop_path(DRAWS - 0.001)),
        "ok",
        dropping(drop_path(DRAWS[::-1] - 0.001)),
    ),
    "small_loss": (
        FakeRow(1e-9, 1e-7, kind="loss", usual_size=2.3),
        "ok",
        FakeRow(1e-9, 1e-7, kind="regularizer"),
    ),
    "unrepeatable": (
        FakeRow(X, 1.01 * X, sensitivity=noise(0.1), rerun=drawing_anew()),
        "unchecked",
        FakeRow(X, 1.01 * X, sensitivity=noise(0.1), rerun=X),
    ),
    "rounding": (
        FakeRow(X, 1.05 * X, "float16", rounded={"y": (None, 1.05 * X)}),
        "ok",
        FakeRow(X, 1.05 * X, "float16", rounded={"y": (None, 1.04 * X)}),
    ),
    "state_near_zero": (
        FakeRow(X, 1.5 * X, kind="state", sensitivity=noise(0.3)),
        "ok",
        FakeRow(X, 1.5 * X, sensitivity=noise(0.3)),
    ),
    "tiny_probabilities": (
        FakeRow(RARE, RARE + 3e-8 * ZIGZAG.ravel(), "float16", pair={"is_probability": True}),
        "ok",
        FakeRow(RARE, RARE + 3e-8 * ZIGZAG.ravel(), "float16"),
    ),
    "near_ties": (
        FakeRow(CLASSES, ONE_FLIPPED, "float16"),
        "ok",
        FakeRow(CLASSES, ONE_FLIPPED, "float16", in_float32=[FakeRow(CLASSES, ONE_FLIPPED)]),
    ),
    "too_sensitive": (
        FakeRow(X, 1.01 * X, sensitivity=noise(0.3)),
        "unchecked",
        FakeRow(X, 1.01 * X, sensitivity=noise(0.2)),
    ),
}


def test_every_rule_has_a_case():
    assert list(RULES) == [rule.__name__ for rule in (*DOUBTS.rules, *EXCUSES.rules)]


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_decides_its_case_and_not_the_twin(rule):
    case, verdict, twin = RULES[rule]
    outcome, other = judge(case), judge(twin)
    assert (outcome.rule, outcome.verdict) == (rule, verdict)
    assert other.rule != rule
    assert other.verdict != verdict


def test_a_row_that_passes_the_first_look_is_not_run_again():
    reruns = dict.fromkeys(("rerun", "rounded", "sensitivity", "in_float32"), never)
    assert judge(FakeRow(X, X * np.float32(1 + 1e-6), **reruns)).verdict == "ok"


def test_all_rows_hear_of_their_failure_before_any_is_run_again():
    events = []

    def row(name):
        return FakeRow(
            X,
            2 * X,
            name=name,
            expect_questions=lambda keys: events.append(f"{name} failed"),
            rounded=lambda keys: events.append(f"{name} ran") or {},
        )

    judge(row("a"), row("b"))
    assert events == ["a failed", "b failed", "a ran", "b ran"]


def test_rows_without_values_are_unchecked_with_their_reason():
    assert judge(FakeRow(X, X, error="no kernel")).judgement.symptom == "raises on the target"
    assert judge(FakeRow(X, X, obstacle="it is fused.")).judgement.cause == "it is fused."
    failed = judge(FakeRow(X, 2 * X, rounded=refuse))
    assert (failed.verdict, "no kernel" in failed.judgement.cause) == ("unchecked", True)


@pytest.mark.parametrize(("obstacle", "verdict"), [(None, "ok"), ("it is lost.", "unchecked")])
def test_a_sequential_is_checked_as_far_as_its_layers_are(obstacle, verdict):
    inner = FakeRow(X, X, name="inner", obstacle=obstacle)
    assert judge(inner, FakeRow(X, X, tensors=[], wired_layers=["inner"])).verdict == verdict


def test_what_is_computed_from_a_residue_alone_is_a_residue():
    def later(feeders):
        return FakeRow(X, 2 * X, kind="graph operation", feeders=feeders)

    assert judge(residue("mean"), later(["mean"])).rule == "rounding_residue"
    assert judge(residue("mean"), later(["mean", "input"])).verdict == "wrong"


def test_a_fault_of_the_reference_itself_survives_rounding():
    assert judge(FakeRow(2 * X, X, "float16", rounded={"y": (X, 1.001 * X)})).verdict != "ok"


@pytest.mark.parametrize(("kind", "verdict"), [("converted", "ok"), ("layer", "precision")])
def test_one_flip_in_a_small_batch_is_allowed_only_to_a_converter(kind, verdict):
    assert judge(FakeRow(CLASSES[:10], ONE_FLIPPED[:10], "float16", kind=kind)).verdict == verdict


def test_an_excused_row_keeps_the_ratio_that_was_measured():
    assert judge(RULES["near_ties"][0]).final.ratio == pytest.approx(0.01 / 0.02)


def half(target, reference=X, **answers):
    return FakeRow(reference, target, "float16", **{"in_float32": [], **answers})


CAUSES = [
    (FakeRow(X, X[:2]), "wrong", "shape (2, 4) on the target and (16, 4) on the reference"),
    (FakeRow(X, 1.5 * X), "wrong", "differs by 50% from the same inputs."),
    (FakeRow(X, 1.5 * X, known_difference="its rate differs"), "wrong", "50%; its rate differs"),
    (FakeRow(X, 1.5 * X, fused_layers=["a", "b"]), "wrong", "together with a and b, its output"),
    (FakeRow(X, NAN), "nonfinite", "the reference has 0 and the target 1)."),
    (FakeRow(NAN, X), "nonfinite", "find out why the reference has them first"),
    (FakeRow(X, 1.1 * X, sensitivity=noise(0.1)), "precision", "formula is unstable in float32"),
    (FakeRow(X + 1j * X, X - 1j * X, sensitivity=noise(1e-4)), "wrong", "differs by 141%"),
    (half(NAN, half_values=HalfValues(inputs=[1e5 * X])), "nonfinite", "inputs reach 200,000"),
    (half(NAN, half_values=HalfValues(outputs=[1e5 * X])), "nonfinite", "outputs reach 200,000"),
    (half(NAN, half_values=HalfValues(weights=[1e5 * X])), "nonfinite", "weights reach 200,000"),
    (half(NAN, half_values=HalfValues(constants=[1e5 * X])), "nonfinite", "constants reach"),
    (half(NAN, first_nonfinite_op="Exp"), "nonfinite", "an exponential inside it is not finite"),
    (
        half(NAN, first_nonfinite_op="Sum", half_values=HalfValues([np.full(4, 200.0)])),
        "nonfinite",
        "its squares add up to 160,000",
    ),
    (half(NAN), "nonfinite", "in float16, and nowhere in float32"),
    (half(NAN, pair={"role": "loss"}), "nonfinite", "in the loss that it adds, NaN"),
    (half(1.3 * X, rounded={"y": (None, 1.3 * X)}), "precision", "alone moves its output by 30%"),
    (
        half(2 * X, rounded={"y": (None, 2 * X)}, half_values=HalfValues([np.float32([2049, 7])])),
        "precision",
        "pass whole numbers with an integer dtype",
    ),
    (half(0 * X, 1e-8 * X), "precision", "are too small for float16"),
    (half(1.1 * X), "precision", "10% in float16, and agrees in float32"),
    (half(1.1 * X, in_float32=[FakeRow(X, 1.1 * X)]), "wrong", "and still does in float32"),
    (half(1.1 * X, overridden_dtype=("norm", False)), "precision", "check that with keep_float32"),
    (half(1.1 * X, overridden_dtype=("norm", True)), "precision", "so pass keep_float32='norm'"),
]


@pytest.mark.parametrize(("row", "verdict", "words"), CAUSES, ids=[case[2] for case in CAUSES])
def test_a_cause_says_what_was_measured(row, verdict, words):
    judgement = judge(row).judgement
    assert judgement.verdict == verdict
    assert words in judgement.cause


@pytest.mark.parametrize("in_float32", [None, refuse, [FakeRow(X, X, error="no kernel")]])
@pytest.mark.parametrize("target", [1.1 * X, NAN])
def test_no_cause_claims_a_float32_run_that_was_not_made(in_float32, target):
    assert (
        "could not be tried in float32"
        in judge(half(target, in_float32=in_float32)).judgement.cause
    )
    known = half(target, in_float32=in_float32, known_difference="check the file")
    assert "float32" not in judge(known).judgement.cause


def test_tolerance_multiplies_every_limit():
    scaled, plain = (dataclasses.astuple(x) for x in (Limits.with_tolerance(3), Limits()))
    assert scaled == tuple(3 * limit for limit in plain)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.floats(1e-7, 10), st.floats(0.01, 1e4), st.sampled_from(list(FORMATS)))
def test_a_wrong_scale_is_a_fault_just_when_it_is_over_a_limit(error, tolerance, dtype):
    x = np.float64(X)
    limit = tolerance * min(2 * FORMATS[dtype].step, 0.02)
    outcome = judge_rows([FakeRow(x, x * (1 + error), dtype)], Limits.with_tolerance(tolerance))
    if abs(error / limit - 1) > 1e-3:
        assert (outcome["row"].verdict == "ok") == (error < limit)


def test_a_row_that_is_set_up_differently_is_at_fault_whatever_its_values():
    outcome = judge(FakeRow(X, X, setup_difference="only the target has it."))
    assert (outcome.verdict, outcome.judgement.cause) == ("wrong", "only the target has it.")
