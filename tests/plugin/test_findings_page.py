"""Findings, statistics and times in a real browser, from logs with planted answers."""

import dataclasses
import gzip
import json
import re
import urllib.request

import numpy as np
import pytest
from playwright.sync_api import expect

from kerasdebug.events import times
from kerasdebug.events.times import LayerTimes
from kerasdebug.stats.findings import Finding
from tests.browser import tensorboard
from tests.events.synthetic import report, write_log
from tests.plugin.looking import expect_choice, fault_box, heat, point
from tests.plugin.summary_logs import DEAD, log_step, write_summaries

pytestmark = [pytest.mark.browser, pytest.mark.slow]

STEPS = range(0, 200, 20)
TIMES = LayerTimes(
    10, 20, {"dense": 2e-5, "logits": 0.0123}, {"logits": 1.5}, 3e-3, 0, {"dense_1": "dense"}, "CPU"
)


def cells(tab, layer):
    return tab.frame.locator(
        "#table tbody tr", has=tab.frame.get_by_title(layer, exact=True)
    ).locator("td")


@pytest.mark.parametrize("loader", ["rust", pytest.param("python", marks=pytest.mark.thorough)])
def test_summaries_alone_activate_the_tab_even_if_they_come_later(loader, tmp_path):
    def is_active():
        with urllib.request.urlopen(f"{server.url}data/plugins_listing") as response:
            return json.load(response)["kerasdebug"]["enabled"]

    with tensorboard("--logdir", tmp_path, loader=loader) as server:
        assert not is_active()
        write_summaries(tmp_path, [0])
        assert any(is_active() for _ in range(600))  # Each call searches for up to a second.


def test_a_finding_leads_to_its_layer_its_step_and_its_statistic(visit, logs):
    planted = {step: {"relu/activations": [0, 0, 0, 2]} for step in STEPS[2:]}
    planted[100] |= {"dense_1/kernel/gradients": [1e-9], "l2_norm/kernel/gradients": [np.nan]}
    faint = Finding("vanishing_gradients", "dense_1", 100, "They vanish.", "Use relu.")
    write_summaries(logs, STEPS[:6], planted, [DEAD, faint])
    tab = visit()
    expect(tab.frame.locator("#answer")).to_have_text(re.compile("findings, from step 57"))
    expect(tab.frame.locator("#findings li").first).to_have_text(
        f"dead unitsrelufrom step 57{DEAD.evidence}What to try: {DEAD.advice}"
    )
    expect_choice(tab, "relu", 40)
    expect(tab.frame.locator("#layer")).to_contain_text("Step 57 was not logged")
    expect(cells(tab, "relu")).to_have_text(["relu", "75.0%", "1", "–"])
    before, after = heat(tab)[40, [60, -60]].sum(axis=-1)
    assert after < before
    expect(tab.frame.locator("#download-card")).to_be_hidden()

    tab.frame.get_by_text("They vanish.").click()
    expect_choice(tab, "dense_1", 100)
    expect(tab.frame.locator("#metric-gradient")).to_have_attribute("aria-pressed", "true")
    expect(tab.frame.locator(".tests dd")).to_have_text(["0%", "1", "1e-9"])
    assert fault_box(tab) == pytest.approx((5 / 6, 1, 3 / 5, 4 / 5), abs=0.02)
    tab.page.mouse.move(*point(tab, 0.95, 0.7))
    expect(tab.frame.locator("#tooltip")).to_have_text("l2_normstep100gradient sizeNaN or Inf")
    tab.page.mouse.click(*point(tab, 0.25, 0.1))
    tab.page.keyboard.press("ArrowRight")
    expect_choice(tab, "dense", 40)
    expect(tab.page).to_have_url(re.compile(r"step=40.*metric=gradient"))


def test_checks_and_summaries_of_one_training_are_one_run_with_times(visit, logs):
    write_summaries(logs, [0], findings=[dataclasses.replace(DEAD, evidence="Of another run.")])
    recorder = write_summaries(logs, [0], layer_times=TIMES)
    write_log(logs, {0: report(), 100: report()})
    log_step(recorder, 100)
    recorder.log.jobs.wait()
    tab = visit()
    expect(tab.frame.locator("#runs li")).to_have_text([re.compile("^✓jax"), "✕summaries"])
    expect(tab.frame.locator("#answer")).to_contain_text("agrees")
    expect(tab.frame.locator("#findings")).to_contain_text("No findings in 2 logged steps")
    for layer, expected in (("logits", ["12.3 ms", "1.5 s"]), ("dense", ["20 µs", "–"])):
        expect(cells(tab, layer).locator(".timed")).to_have_text(expected)
    expect(cells(tab, "dense_1").last.get_by_title("Counted with dense")).to_be_visible()
    expect(tab.frame.locator("#times")).to_contain_text("steps 10 to 20")
    tab.frame.locator("#table th").get_by_text("Forward").click()
    expect(tab.frame.locator("#table .name").first).to_have_text("logits")

    recorder.report(DEAD, 100)
    recorder.log.add(100, lambda: [times.encode(LayerTimes(1, 2, note="No names were left."))])
    recorder.log.jobs.wait()
    tab.page.locator("app-header-reload button").click()
    expect(tab.frame.locator("#times")).to_have_text("Trace of steps 1 to 2: No names were left.")
    expect(tab.frame.locator(".timed")).to_have_count(0)
    tab.frame.locator("#finding-0").click()
    expect_choice(tab, "relu", 0)
    tab.frame.locator("#metric-ratio").click()
    expect(tab.frame.locator("#table tbody .badge")).to_have_text(["ok"] * 5)


def test_a_check_shows_its_note_and_ranks_the_harm(visit, logs):
    plain = report(backward={"relu": "wrong"})
    layers = [
        dataclasses.replace(row, forward=dataclasses.replace(row.forward, harm=harm))
        for row, harm in zip(plain.layers, [0.01, np.nan, 0.3, 0.001, 0.02], strict=True)
    ]
    write_log(logs, {7: dataclasses.replace(plain, layers=layers, note="Only <i>4</i> fitted.")})
    tab = visit("#kerasdebug&phase=forward")
    expect(tab.frame.locator("#check-note")).to_have_text("Step 7: Only <i>4</i> fitted.")
    expect(tab.frame.locator("#harm button")).to_have_text(["dense_1", "logits", "dense"])
    tab.frame.locator("#table th").get_by_text("Harm").click()
    ranked = ["dense_1", "logits", "dense", "l2_norm", "relu"]
    expect(tab.frame.locator("#table .name")).to_have_text(ranked)
    tab.frame.get_by_text("Its backward pass is at fault.").click()
    expect(tab.frame.locator("#layer .heading .badge")).to_have_text("wrong")


@pytest.mark.thorough
def test_one_odd_step_in_a_long_run_stays_visible(visit, logs):
    planted = {700: {"a/activations": [1e-4]}, 2100: {"a/activations": [np.inf]}}
    write_summaries(logs, range(2800), planted, names=["a"])
    tab = visit("#kerasdebug&step=700&metric=activation")
    expect(cells(tab, "a").nth(2)).to_have_text("1e-4 to 1")
    assert fault_box(tab)[:2] == pytest.approx((0.75, 0.75), abs=0.01)
    brightness = heat(tab)[15].sum(axis=-1)
    darkest = brightness[: len(brightness) // 2].argmin()
    assert darkest / len(brightness) == pytest.approx(0.25, abs=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("small", [0.5, 1e-4])
def test_zero_is_drawn_at_zero_and_not_as_a_small_number(visit, logs, small):
    planted = {20: {"relu/activations": [small]}, 40: {"relu/activations": [0]}}
    write_summaries(logs, STEPS[:3], planted, [DEAD])
    tab = visit()
    tab.frame.locator("#finding-0").click()
    chart = tab.frame.locator("svg[data-metric=activation]")
    zero = chart.locator(".axis:not(.steps)", has=tab.frame.get_by_text("0", exact=True))
    height = float(re.findall(r"[\d.]+", zero.get_attribute("transform"))[1])
    path = chart.locator(".line").first.get_attribute("d")
    *_, at_small, at_zero = map(float, re.findall(r"V([\d.]+)", path))
    assert at_zero == pytest.approx(height, abs=1)
    assert at_small < height - 10


def test_a_run_without_statistics_still_has_its_findings_and_times(visit, logs):
    write_summaries(logs, [0, 100], findings=[DEAD], layer_times=TIMES, names=[])
    tab = visit()
    expect(tab.frame.locator("#maps")).to_contain_text("no activations and no gradients")
    tab.frame.locator("#finding-0").click()
    tab.frame.locator("#table").get_by_text("logits").click()
    expect(tab.frame.locator("#layer-time")).to_contain_text("12.3 ms forward, 1.5 s backward")


@pytest.mark.thorough
def test_a_session_hooks_log(visit, logs):
    from tests.hooks.test_hook_findings import findings, silenced

    findings(logs, middle=silenced)
    tab = visit()
    expect(tab.frame.locator("#findings")).to_contain_text("100% of the units of dead are dead")
    expect(cells(tab, "dead")).to_have_text(["dead", "100%", "0", "0"])


@pytest.mark.thorough
def test_a_real_fit_with_a_backward_fault_and_a_trace(visit, logs):
    from keras import layers

    import kerasdebug as kd
    from tests.support import BadGradient, chain, normal

    x, planted = normal(32, 6), BadGradient(2.0, "bfloat16", name="planted")
    model = chain(x, layers.Dense(8, name="first"), planted, layers.Dense(6, name="last"))
    model.compile("sgd", "mse")
    diff = kd.DiffCallback(logs, target="mixed_bfloat16", every_steps=100)
    callbacks = [diff, kd.SummaryCallback(logs, profile_steps=(1, 2))]
    model.fit(x, x, batch_size=8, verbose=0, callbacks=callbacks)
    tab = visit()
    expect(tab.frame.locator("#runs")).to_be_empty()
    expect(tab.frame.locator("#answer")).to_contain_text("planted loses its gradient's precision")
    expect(tab.frame.locator("#phase-backward")).to_have_attribute("aria-pressed", "true")
    expect(cells(tab, "planted").nth(3)).to_have_text(re.compile(r"1\.0e0|9\.9e-1"))
    expect(cells(tab, "last").locator(".timed")).to_have_text([re.compile(r"[\d.]+ .?s")] * 2)

    def profile_tab(route):
        with urllib.request.urlopen(f"{running.url}data/plugin/profile/{route}") as response:
            data = response.read()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data

    with tensorboard("--logdir", logs, with_tensorflow=True) as running:
        (run,) = json.loads(profile_tab("runs"))
        tools = json.loads(profile_tab(f"run_tools?run={run}"))
        tool = next(name for name in tools if name.startswith("framework_op_stats"))
        assert b"/last" in profile_tab(f"data?run={run}&tag={tool}&host=ALL_HOSTS")
