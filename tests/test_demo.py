"""The main job as a new user meets it: the wheel, the demo, TensorBoard and a browser."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

import kerasdebug as kd
from tests.browser import chromium, open_tab, tensorboard

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.slow


def run_demo(folder, *arguments, packages=ROOT):
    environment = {**os.environ, "PYTHONPATH": str(packages)}
    del environment["TF_CPP_MIN_LOG_LEVEL"]
    command = [sys.executable, ROOT / "examples/demo.py", *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=True
    )


def unpacked_wheel(folder):
    """Built from a copy, because a build leaves files in its source."""
    source = folder / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "logs")
    )
    command = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        folder,
        source,
    ]
    subprocess.run(command, capture_output=True, check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.mark.browser
def test_from_the_wheel_a_browser_finds_the_demos_culprit(tmp_path, monkeypatch):
    site = unpacked_wheel(tmp_path)
    static = ROOT / "tb_plugin/tensorboard_plugin_kerasdebug/static"
    shipped = site / "tensorboard_plugin_kerasdebug/static"
    assert {x.relative_to(shipped) for x in shipped.rglob("*")} == {
        x.relative_to(static) for x in static.rglob("*")
    }

    result = run_demo(tmp_path, packages=site)
    (timeline,) = kd.read(tmp_path / "logs")
    step = timeline.first_fault_step
    assert 50 < step < timeline.steps[-1]
    faults = {fault.name for at in timeline.steps for fault in timeline.report(at).faults}
    assert faults == {"l2_norm"}
    answer = f"l2_norm overflows in float16 from step {step}"
    assert answer in result.stdout
    assert "Inf" not in result.stdout + result.stderr

    monkeypatch.setenv("PYTHONPATH", str(site))
    logs = tensorboard("--logdir", tmp_path / "logs", with_tensorflow=True)
    with (
        logs as server,
        chromium() as browser,
        open_tab(browser, f"{server.url}#kerasdebug") as tab,
    ):
        expect(tab.frame.locator("#answer")).to_contain_text(answer)
        tab.settle()
        assert tab.errors == []


def test_following_the_advice_clears_the_demos_fault(tmp_path):
    assert "no fault in 4 layers over 88 checks" in run_demo(tmp_path, "--fixed").stdout
