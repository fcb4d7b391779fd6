"""Each rule for the model's outputs, and for whom to blame, on a few numbers and with no model."""

import numpy as np
import pytest

from kerasdebug.diff.judging import harm
from kerasdebug.diff.judging.limits import FORMATS, QUANTIZED, Limits
from kerasdebug.diff.judging.model_outputs import ModelOutputs, OutputJudge
from kerasdebug.diff.judging.outcomes import OK, Judgement, Outcome
from kerasdebug.diff.judging.questions import TensorPair
from kerasdebug.diff.records import Metrics
from tests.judging.fakes import FakeRow, X

UNCHECKED = Judgement("unchecked")


def outputs(target, reference=X, dtype="float32", watched=None, rerun=None, **more):
    def unchanged(change):
        return {"y": reference}

    seen = target if watched is None else watched
    pair = {"y": reference}, {"y": target}
    return ModelOutputs(*pair, FORMATS[dtype], lambda key: seen, rerun or unchanged, **more)


def judge(found, **rows):
    return OutputJudge(Limits()).judge(found, rows)


def amplifying(gain, runs=None):
    def rerun(change):
        (runs if runs is not None else []).append(change)
        return {"y": X + gain * (change(X / 3) - X / 3) if change else X}

    return rerun


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (outputs(X * np.float32(1.00005)), "ok"),
        (outputs(X * np.float32(1.0001)), "wrong"),
        (outputs(1.01 * X, dtype="float16"), "precision"),
        (outputs(1.01 * X, rerun=amplifying(1e3)), "ok"),
        (outputs(X * np.nan), "nonfinite"),
        (outputs(X * np.nan, nan_weight=lambda: "kernel"), "unchecked"),
        (outputs(X * np.nan, X * np.nan), "unchecked"),
        (outputs(np.array([1, 2]), np.array([1, 3])), "ok"),
        (outputs(np.array([1, 2]), np.array([1, 3]), watched=np.array([1, 3])), "wrong"),
        (ModelOutputs({"y": X}, {}, FORMATS["float32"], None, None), "wrong"),
    ],
)
def test_the_outputs_verdict(found, verdict):
    assert judge(found).verdict == verdict


def test_a_threshold_that_only_16_bits_flip_is_noise():
    near = np.full(X.shape, 0.5001, "float32")

    def rerun(change):
        return {"y": X + 0.1 * ((change(near) if change else near) > 0.5)}

    found = outputs(X, X + np.float32(0.1), "float16", rerun=rerun)
    assert "rounding in float16 adds up to 6%" in judge(found).cause
    assert judge(found, row=Outcome(Judgement("wrong"))).verdict == "precision"


def test_noise_is_measured_again_only_when_the_error_has_doubled():
    runs, same = [], OutputJudge(Limits())
    counts = []
    for error in (0.001, 0.0019, 0.0021):
        same.judge(outputs(X * (1 + error), rerun=amplifying(1e3, runs)), {})
        counts.append(len(runs))
    assert counts == [2, 2, 4]


@pytest.mark.parametrize("seed", range(10))
def test_stopping_early_changes_no_verdict(seed):
    """Later checks meet a limit that was measured only in part, with and without a faulty layer."""
    rng, same = np.random.default_rng(seed), OutputJudge(Limits())
    rerun = amplifying(10 ** rng.uniform(2, 4))
    limit = judge(outputs(100 * X, rerun=rerun)).limit  # No noise explains this, so all runs count.
    for share in (0.3, *rng.uniform(0.1, 1.5, 6)):
        rows = {"row": Outcome(Judgement("wrong"))} if rng.random() < 0.5 else {}
        found = same.judge(outputs(X * np.float32(1 + share * limit), rerun=rerun), rows)
        assert (found.verdict == "ok") == (share < 1)


@pytest.mark.parametrize(
    ("harms", "watched", "verdict"),
    [
        ((0.03, 0.04), 1, "ok"),
        ((0.03, 0.03), 1, "precision"),
        ((), 1.1, "ok"),
        ((), 1.09, "precision"),
    ],
)
def test_quantized_outputs_may_hold_the_rows_harms(harms, watched, verdict):
    found = outputs(1.19 * X, watched=watched * X, quantized_format=QUANTIZED["int8"])
    assert (
        judge(found, **{str(n): Outcome(OK, harm=x) for n, x in enumerate(harms)}).verdict
        == verdict
    )


def test_outputs_that_zeros_made_agree_are_unchecked():
    blind = Outcome(UNCHECKED, rule="all_zeros")
    assert judge(outputs(X, batch=lambda: [0 * X]), row=blind).verdict == "unchecked"
    assert judge(outputs(0 * X, 0 * X, batch=lambda: [X]), row=blind).verdict == "unchecked"
    assert judge(outputs(X, batch=lambda: [X]), row=blind).verdict == "ok"
    assert judge(outputs(X, batch=lambda: [0 * X]), row=Outcome(OK)).verdict == "ok"


def test_outputs_say_that_a_random_row_was_replaced():
    random = Outcome(UNCHECKED, is_random=True)
    assert judge(outputs(X, makers={"noise"}), noise=random).verdict == "unchecked"
    behind = judge(outputs(X, makers={"dense"}), noise=random)
    assert (behind.verdict, behind.cause.startswith("noise is random")) == ("ok", True)


@pytest.mark.parametrize(
    ("shift", "harmed", "is_blamed"),
    [(0.15, 0.15, True), (0.09, 0.15, False), (0.15, 0.09, False), (0.15, 0.31, False)],
)
def test_rounded_operands_are_blamed_for_most_of_the_error_unless_it_grew(shift, harmed, is_blamed):
    row = FakeRow(X, X, "bfloat16", model_outputs_with=[TensorPair(X, X * (1 + harmed))])
    outcomes = {"row": Outcome(OK, "y", shift=shift)}
    assert bool(harm.blame_rounded_operands(outcomes, lambda _: row, 0.2, Limits())) == is_blamed


OFF = Metrics("wrong", carried_error=0.4, limit=0.01)


@pytest.mark.parametrize("culprit", range(9))
def test_bisection_finds_the_row_whose_remedy_cures_and_tries_it_first_next_time(culprit):
    asked = []

    def error_with(rows):
        asked.append(rows)
        return 0.0 if rows > culprit else 0.4

    assert harm.bisect(OFF, error_with, 9) == (culprit, 0.4)
    asked.clear()
    assert harm.bisect(OFF, error_with, 9, guess=culprit) == (culprit, 0.4)
    assert len(asked) <= 2


def test_bisection_blames_no_row_for_errors_that_add_up_or_never_go():
    assert harm.bisect(OFF, lambda rows: 0.004 * (100 - rows), 100) is None
    assert harm.bisect(OFF, lambda rows: 0.4, 100) is None


@pytest.mark.parametrize(
    ("alone", "is_watching_enough", "symptom"),
    [
        (OK, True, "goes wrong only when it is fused"),
        (OK, False, "has a small error that grows"),
        (UNCHECKED, False, "makes the outputs differ"),
    ],
)
def test_the_bisected_row_gets_the_cause_that_cured_it(alone, is_watching_enough, symptom):
    found = harm.blame_bisected(FakeRow(X, X), Outcome(alone), OFF, 0.4, is_watching_enough)
    assert (found.verdict, found.judgement.symptom) == ("wrong", symptom)
