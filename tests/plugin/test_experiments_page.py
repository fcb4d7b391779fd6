"""A folder of several experiments, in a real browser."""

import dataclasses
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from kerasdebug.diff.records import Side
from kerasdebug.stats.findings import Finding
from tests.events.synthetic import NAMES, overflow_from_step_340, report, write_log, writer
from tests.plugin.looking import expect_choice, fault_box, point
from tests.plugin.summary_logs import write_summaries
from tests.plugin.test_dashboard import ANSWER, drag

pytestmark = [pytest.mark.browser, pytest.mark.slow]

XLA = Side("xla")
CONVNET = ["conv", "pool", "head"]
LOSSES = tuple((step, 4 - step / 20) for step in range(7, 57))
NAN = Finding("nan_forward", "l2_norm", 57, "Example 5 overflows.", "Clip it.", losses=LOSSES)


def healthy(**options):
    return dict.fromkeys([0, 200, 480], report(**options))


@pytest.fixture
def three(logs):
    """Oldest first: an overflow, a fault in a convnet's gradient, and a healthy run."""
    write_log(logs / "demo", overflow_from_step_340())
    bad_gradient = report(names=CONVNET, backward={"pool": "wrong"}, target=XLA)
    write_log(logs / "sweep/convnet", {0: report(names=CONVNET, target=XLA), 9: bad_gradient})
    write_log(logs / "fine", healthy(target=XLA))
    return logs


def choose(tab, experiment):
    tab.frame.locator("#experiments button", has_text=experiment).click()
    expect(tab.frame.locator("#run-name b")).to_have_text(experiment)
    tab.settle()


def drawn(tab):
    tab.settle()
    return tab.frame.locator(".map").evaluate_all("(maps) => maps.map((map) => map.dataset.run)")


def test_the_tab_opens_on_the_newest_experiment_and_names_it(visit, three):
    tab = visit()
    titles = tab.frame.locator("#experiments .title")
    expect(titles).to_have_text(["✓finenewest", "✕sweep/convnet", "✕demo"])
    expect(tab.frame.locator("#run-name")).to_have_text(re.compile(r"^fine · xla · began \w"))
    assert drawn(tab) == ["fine/diff/xla"]


def test_a_click_shows_that_runs_own_map_whole_and_right_under_its_answer(visit, three):
    tab = visit(viewport={"width": 1280, "height": 800})
    drag(tab, (0.02, 0.1), (0.3, 0.1))
    tab.frame.locator("#filter").fill("relu")
    choose(tab, "sweep/convnet")
    choose(tab, "demo")
    expect(tab.frame.locator("#answer")).to_have_text(ANSWER)
    assert [name.split("/")[0] for name in drawn(tab)] == ["demo"]
    expect(tab.frame.locator("#runs :checked")).to_have_count(0)
    expect(tab.frame.locator("#filter")).to_have_value("")
    assert fault_box(tab) == pytest.approx((340 / 500, 1, 3 / 5, 4 / 5), abs=0.02)
    answer, card = (tab.frame.locator(x).bounding_box() for x in ("#top", "#timeline-card"))
    assert card["y"] - answer["y"] - answer["height"] < 20
    assert card["y"] + card["height"] < 800


def test_other_experiments_are_drawn_on_request_and_the_address_restores_the_view(visit, three):
    write_log(three / "a,b%2C", healthy(target=XLA))
    tab = visit("#kerasdebug&run=demo")
    for name in ("fine", "a,b%2C"):
        tab.frame.get_by_label(f"Also draw {name} · xla").check()
    maps = drawn(tab)
    assert [name.split("/")[0] for name in maps] == ["demo", "fine", "a,b%2C"]
    drag(tab, (0.5, 0.1), (0.9, 0.1))
    tab.frame.locator("#filter").fill("l")
    expect(tab.page).to_have_url(re.compile("filter=l"))
    restored = visit("", url=tab.page.url)
    assert drawn(restored) == maps
    assert fault_box(restored) == pytest.approx(fault_box(tab), abs=0.005)
    expect(restored.frame.locator("#runs :checked")).to_have_count(2)

    tab.page.mouse.click(*point(tab, 0.1, 0.1, place=1))
    expect(tab.frame.locator("#run-name b")).to_have_text("fine")
    assert drawn(tab) == maps


@pytest.mark.parametrize("fixed", [report().target, Side("mixed_bfloat16")], ids=str)
def test_training_again_with_the_fix_opens_on_the_new_run(fixed, visit, logs):
    write_log(logs, overflow_from_step_340())
    write_log(logs, healthy(target=fixed))
    tab = visit()
    expect(tab.frame.locator("#answer")).to_contain_text("agrees")
    expect(tab.frame.locator("#run-name b")).to_have_text(logs.name)
    expect(tab.frame.locator(".training").first).to_contain_text("newest")
    tab.frame.locator(".training").last.locator("button").click()
    expect(tab.frame.locator("#answer")).to_have_text(ANSWER)
    expect(tab.frame.locator("#run-name")).to_contain_text("training 1 of 2")
    tab.frame.locator("#to-newest").click()
    expect(tab.frame.locator("#answer")).to_contain_text("agrees")


@pytest.mark.parametrize("steps", [[0], [0, 10]])
def test_the_targets_of_one_training_stand_together_with_a_fault_first(steps, visit, logs):
    sides = {Side("cpu:0"): {}, Side("cpu:1"): {"relu": "wrong"}, Side("cpu:2"): {}}
    writers = {side: writer(logs, target=side) for side in sides}
    for step in steps:
        for side, verdicts in sides.items():
            writers[side].write(step, report(verdicts, target=side))
    tab = visit()
    expect(tab.frame.locator(".training")).to_have_text(["✕cpu:1✓cpu:0✓cpu:2"])
    expect(tab.frame.locator("#answer")).to_contain_text("relu")


def test_checks_that_a_resumed_run_went_back_on_are_not_the_newest(visit, logs):
    write_log(logs, overflow_from_step_340())
    write_log(logs, dict.fromkeys([300, 400], report()))
    tab = visit()
    expect(tab.frame.locator("#answer")).to_contain_text("agrees")
    expect(tab.frame.locator(".training").last).to_contain_text(", superseded✕")


@pytest.mark.parametrize(
    ("link", "experiment", "layer", "problem"),
    [
        ("run=demo", "demo", "l2_norm", ""),
        ("run=convnet", "sweep/convnet", "pool", ""),
        ("layer=head", "sweep/convnet", "head", ""),
        ("run=demo&layer=head", "demo", "l2_norm", "There is no such layer as “head” in demo."),
    ],
)
def test_a_link_may_name_an_experiment_or_only_a_layer(
    link, experiment, layer, problem, visit, three
):
    tab = visit(f"#kerasdebug&{link}")
    expect(tab.frame.locator("#run-name b")).to_have_text(experiment)
    expect(tab.frame.locator("#layer-name")).to_have_text(layer)
    expect(tab.frame.locator("#problems")).to_have_text(problem)


def test_backward_is_offered_only_for_a_run_with_gradients(visit, three):
    tab = visit("#kerasdebug&run=fine&also=convnet")
    assert len(drawn(tab)) == 2
    expect(tab.frame.locator("#phase-backward")).to_be_disabled()


def test_a_nan_between_logged_steps_is_marked_with_its_evidence(visit, logs):
    write_summaries(logs, [0], findings=[NAN])
    tab = visit("#kerasdebug&step=0&layer=dense")
    expect(tab.frame.locator("#nan-card")).to_be_hidden()
    tab.frame.locator("#finding-0").click()
    expect(tab.frame.locator("#nan")).to_contain_text("at step 57In l2_norm.Example 5 overflows.")
    expect(tab.frame.locator("#nan .tests div").last).to_have_text("step 561.2")
    expect(tab.frame.locator(".nan-label")).to_have_text("NaN from step 57")
    mark = tab.frame.locator(".nan-step").bounding_box()
    assert mark["x"] == pytest.approx(point(tab, 57 / 58, 0)[0], abs=3)
    expect(tab.frame.locator("#table .note")).to_contain_text("Step 57 was not logged")


def test_a_nan_loss_stands_at_its_step_and_its_layers_count_as_faults(visit, logs):
    in_the_data = dataclasses.replace(NAN, kind="nan_input", layer=None)
    recorder = write_summaries(logs, [0], findings=[in_the_data])
    recorder.histograms([("logits/activations", np.float32([np.nan]))], 100)
    recorder.scalars({"loss/total_raw": np.nan}, 100)
    recorder.log.jobs.wait()
    tab = visit()
    mark = tab.frame.locator(".output .fault-marks").bounding_box()
    assert mark["x"] + mark["width"] / 2 == pytest.approx(point(tab, 100 / 200, 0)[0], abs=2)
    tick = tab.frame.locator(".output .axis").get_by_text("NaN").bounding_box()
    assert tick["y"] < mark["y"] + mark["height"] / 2 < tick["y"] + tick["height"]
    assert "L" not in tab.frame.locator(".output .line").get_attribute("d")
    tab.frame.locator("#faults-only").check()
    expect(tab.frame.locator(".labels .name")).to_have_text(["logits"])


def test_checks_that_compared_nothing_do_not_count(visit, logs):
    lost = report(dict.fromkeys(NAMES, "unchecked"), output="unchecked")
    write_log(logs, {step: report() if step < 3 else lost for step in range(11)})
    tab = visit()
    expect(tab.frame.locator("#answer")).to_contain_text("over 3 of 11 checks")
    expect(tab.frame.locator("#cause")).to_contain_text("not be compared in 8 other checks")
    expect(tab.frame.locator("#top .status")).to_have_text("?")


def test_names_and_badges_stay_whole_in_a_narrow_window(visit, three):
    write_log(three / "narrow", {0: report({"dense_1": "unchecked"})})
    tab = visit()
    is_cut = "(parts) => parts.map((part) => part.scrollWidth > part.clientWidth)"
    for width in (1100, 700, 390):
        tab.page.set_viewport_size({"width": width, "height": 800})
        tab.settle()
        parts = tab.frame.locator("#table :is(.name, td.badges), #experiments .name, html")
        assert not any(parts.evaluate_all(is_cut)), width
        assert tab.frame.locator("#table td.names").first.bounding_box()["width"] >= 120


def test_a_download_without_the_server_says_so_beside_the_button(visit, logs):
    write_log(logs, {0: report()})
    tab = visit()
    tab.frame.locator("#download-npz").click()
    expect(tab.frame.locator("#selection")).to_contain_text("Values of 5 layers")
    tab.page.context.set_offline(True)
    tab.frame.locator("#download-json").click()
    expect(tab.frame.locator("#selection")).to_have_text(re.compile("^The download failed.*answer"))
    tab.page.close()
    tab.errors[:] = [error for error in tab.errors if "ERR_INTERNET_DISCONNECTED" not in error]


def test_a_channel_past_the_last_becomes_the_last(visit, logs):
    write_log(logs, {0: report()})
    tab = visit("#kerasdebug&layer=relu&channel=2")
    expect_choice(tab, "relu", 0)
    tab.frame.locator("#channel").fill("99")
    tab.frame.locator("#channel").press("Enter")
    expect(tab.frame.locator("#channel")).to_have_value("2")
