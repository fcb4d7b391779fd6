"""The two examples, as two runs in TensorBoard's own dashboards."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

import kerasdebug as kd
from tests.browser import chromium, open_tab, tensorboard
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.browser]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    options = ["--data", "digits", "--epochs", "1", "--every-steps", "4", "--log-dir"]
    for script, *arguments in (
        ["cifar10.py", *options, logs / "convnet"],
        ["custom_loop.py", logs / "loop"],
    ):
        command = [
            sys.executable,
            "-W",
            "error::UserWarning:kerasdebug",
            ROOT / "examples" / script,
        ]
        subprocess.run([*command, *arguments], check=True, capture_output=True)
    return logs


def test_both_examples_are_healthy(logs):
    timelines = kd.read(logs)
    assert [timeline.run.split("/")[0] for timeline in timelines] == ["convnet", "loop"]
    assert all(each.report(step).ok for each in timelines for step in each.steps)


@pytest.mark.parametrize("loader", ["rust", "python"])
def test_the_built_in_dashboards_are_filled(logs, loader):
    with (
        tensorboard("--logdir", logs, loader=loader) as server,
        chromium() as browser,
        open_tab(browser) as tab,
    ):
        page = tab.page

        def visit(dashboard, tags):
            page.goto("about:blank")
            page.goto(f"{server.url}#{dashboard}&tagFilter={tags}")

        runs = f"{server.url}data/plugin/images/tags"
        expect_both = "url => fetch(url).then(r => r.json()).then(x => Object.keys(x).length == 2)"
        page.goto(server.url)
        while not page.evaluate(expect_both, runs):
            page.wait_for_timeout(200)

        visit("scalars", "total_raw")
        expect(page.locator("tf-scalar-card .line-plot path.line:visible").first).to_be_attached()
        visit("histograms", "(conv1|hidden)/activations")
        for at in (0, 1):
            chart = page.locator("vz-histogram-timeseries").nth(at)
            expect(chart.locator("g.histogram path.outline").nth(3)).to_be_attached()
        visit("distributions", "(conv1|hidden)/kernel/gradients")
        for at in (0, 1):
            chart = page.locator("vz-distribution-chart").nth(at)
            expect(chart.locator("path.area").first).to_be_attached()
        visit("images", "images")
        pictures = page.locator("tf-image-loader img")
        expect(pictures.nth(5)).to_have_js_property("naturalWidth", 8)
        expect(pictures.first).to_have_js_property("naturalWidth", 24)
        visit("graphs", "")
        expect(page.locator("tf-graph-scene g.node[data-name='conv1']")).to_be_visible()
        controls = page.locator("tf-graph-controls")
        controls.locator("paper-radio-button", has_text="Device").click()
        expect(controls.get_by_text("CPU:0")).to_be_visible()
        assert tab.errors == []
