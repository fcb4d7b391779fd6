"""The loss, metrics, updates and state in a real browser."""

import json

import pytest
from playwright.sync_api import expect

from tests.events.synthetic import NAMES, NO_INFERENCE, STEP_NAMES, report, with_step, write_log
from tests.plugin.looking import expect_choice, fault_box
from tests.plugin.test_dashboard import download

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def labels(tab):
    return tab.frame.locator(".labels .name")


def test_an_agreement_says_what_it_covers_and_what_was_left_out(visit, logs):
    write_log(logs, {0: with_step(report(), not_compared=[NO_INFERENCE, "<b>Nor this.</b>"])})
    tab = visit()
    covered = "1 state variable, 1 loss term, 2 updates and 1 metric"
    expect(tab.frame.locator("#answer")).to_contain_text(f"in 5 layers, {covered}, over 1 check")
    expect(tab.frame.locator("#coverage")).to_contain_text(f"5 of 5 layers checked, with {covered}")
    expect(tab.frame.locator("#not-compared")).to_have_text(f"{NO_INFERENCE} <b>Nor this.</b>")
    expect(labels(tab)).to_have_text([*NAMES, *STEP_NAMES])
    expect(tab.frame.locator("#table .name")).to_have_text([*NAMES, *STEP_NAMES])


def test_a_faulty_loss_shows_in_the_map_and_as_two_numbers(visit, logs):
    write_log(logs, {0: with_step(report()), 10: with_step(report(), {"loss:mse": "wrong"})})
    tab = visit()
    expect_choice(tab, "loss:mse", 10)
    assert fault_box(tab) == pytest.approx((0.5, 1, 0.6, 0.7), abs=0.02)
    expect(tab.frame.locator("#layer .facts")).to_contain_text("Loss term 6")
    expect(tab.frame.locator("#worst td")).to_have_text(["[0]", "41", "12", "-29"])
    expect(tab.frame.locator("#values canvas")).to_have_count(0)
    tab.frame.locator("#index").fill("faults")
    expect(tab.frame.locator("#selection")).to_have_text("Values of 1 loss term at step 10.")
    assert [row["node"] for row in json.loads(download(tab, "json")[1])] == ["6_loss:mse"]


def test_many_updates_share_a_row_until_it_is_unfolded(visit, logs):
    updates = [f"update:dense_{number}/kernel" for number in range(17)]
    write_log(logs, {0: with_step(report(), {updates[9]: "precision"}, names=updates)})
    tab = visit()
    expect_choice(tab, updates[9], 0)
    expect(labels(tab)).to_have_text([*NAMES, "update:*"])
    assert fault_box(tab)[2:] == pytest.approx((5 / 6, 1), abs=0.02)
    expect(tab.frame.locator("#values h3").first).to_have_text("Change in this step")
    expect(tab.frame.locator("#values canvas")).to_have_count(3)
    tab.frame.get_by_label("Unfold update:*").click()
    expect(tab.frame.locator(".labels .faulty .name")).to_have_text(updates[9])
    tab.frame.get_by_label("Fold update:*", exact=True).first.click()
    expect(labels(tab)).to_have_text([*NAMES, "update:*"])
    tab.frame.locator("#faults-only").check()
    expect(labels(tab)).to_have_text([updates[9]])


def test_a_backward_fault_shows_its_gradients(visit, logs):
    write_log(logs, {0: with_step(report(backward={"relu": "wrong"}), backward={"loss:mse": "ok"})})
    tab = visit()
    expect_choice(tab, "relu", 0)
    expect(labels(tab)).to_have_text([*NAMES, "loss:mse"])
    expect(tab.frame.locator("#values h3").first).to_have_text("Gradients")
    worst = tab.frame.locator("#worst tbody tr").first.locator("td")
    expect(worst).to_have_text(["[2, 1]", "5", "10", "5"])
