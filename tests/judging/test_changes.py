"""Each rule for a variable's change and for a loss, on a few numbers and with no model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasdebug.diff.judging.changes import LOST_CHANGES
from kerasdebug.diff.judging.questions import Shortcut, StoredVariable
from kerasdebug.diff.rounding import rounded
from tests.judging.fakes import ZIGZAG, FakeRow, X, judge


def stored(old, change, dtype):
    """Return a change as a variable of this dtype would take it."""
    old = rounded(np.float32(old), [dtype])
    return rounded(np.float32(old + change), [dtype]) - old


def update(old, change, dtype="float32", factor=1.0, **answers):
    pair = {"variable": StoredVariable(np.float32(old), dtype)}
    target = stored(old, factor * change, dtype)
    return FakeRow(np.float32(change), target, dtype, pair=pair, **{"kind": "update", **answers})


def with_slot(second_moment):
    """An update that is 3 times too large, beside a slot that starts from zero."""
    row = update(X, X / 8, "float16", 3, describe="Adam's second moment")
    slot = update(0 * X, second_moment * X, "float16").pair("y")
    weight, row.tensors = row.pair("y"), lambda: ["y", "slot"]
    row.pair = lambda key: slot if key == "slot" else weight
    return row


RULES = {
    "slot_underflows": (with_slot(1e-9), with_slot(1e-4)),
    "setting_rounds_to_one": (
        update(X, 0.01 * X, "bfloat16", 0, settings={"beta_2": 0.999}),
        update(X, 0.01 * X, "bfloat16", 0, settings={"beta_2": 0.99, "scale": 1.0}),
    ),
    "rounds_away": (update(X, 1e-3 * X, "bfloat16"), update(X, 0.05 * X, "bfloat16")),
    "stands_still": (
        update(X, 0.006 * X, "bfloat16", 0, in_float32=[update(X, 0.006 * X)]),
        update(X, 0.006 * X, "bfloat16", 0, in_float32=[update(X, 0.006 * X, factor=0)]),
    ),
}


def test_every_rule_has_a_case():
    assert list(RULES) == [rule.__name__ for rule in LOST_CHANGES.rules]


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_decides_its_case_and_not_the_twin(rule):
    case, twin = map(judge, RULES[rule])
    assert (case.rule, case.verdict) == (rule, "precision")
    assert twin.rule != rule


def test_the_share_that_rounds_away_is_weighed_by_size():
    change = np.where(np.arange(16)[:, None] == 0, 0.015, 0.003) * np.ones_like(X)
    outcome = judge(update(np.ones_like(X), change, "bfloat16"))
    assert (
        outcome.judgement.cause == "75% of this update rounds away in bfloat16; use mixed_bfloat16."
    )
    assert outcome.final.rms_ratio == pytest.approx(0.75 / 0.5)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(-6, 3), st.integers(-10, 0), st.integers(0, 99))
def test_the_rounding_of_a_float32_sum_is_never_a_fault_and_hides_no_large_one(size, share, seed):
    old, direction = np.random.default_rng(seed).standard_normal((2, 16, 4)) * 10.0**size
    change = direction * 10.0**share
    assert judge(update(old, change)).verdict == "ok"
    if share >= -5:
        assert judge(update(old, change, factor=1.05)).verdict == "wrong"


def test_a_state_that_the_target_never_writes_is_no_rounding():
    outcome = judge(update(X, X / 2, "bfloat16", 0, kind="state", describe="mean"))
    assert outcome.rule != "rounds_away"
    assert outcome.judgement.cause.startswith("the change of mean differs by 100%")


@pytest.mark.parametrize(
    ("without", "words"),
    [
        ((12.0, 12.0), "first takes this softmax's logits and second clips"),
        ((41.0, 41.0), "second takes this softmax's logits and first clips"),
        ((40.0, 12.0), "differs by 71%"),
        ((20.0, 20.0), "differs by 71%"),
    ],
)
def test_logits_are_blamed_only_if_one_side_uses_them_and_that_makes_the_difference(without, words):
    shortcut = Shortcut("softmax", FakeRow(*without), ("first", "second"))
    assert words in judge(FakeRow(41.0, 12.0, kind="loss", shortcuts=[shortcut])).judgement.cause


def test_a_loss_is_not_held_to_a_share_of_its_own_size():
    noisy = {"y": np.full_like(X, 2000)}
    verdicts = [
        judge(FakeRow(X, X + 0.05 * ZIGZAG, kind=x, sensitivity=noisy)).verdict
        for x in ("layer", "added loss")
    ]
    assert verdicts == ["precision", "ok"]
