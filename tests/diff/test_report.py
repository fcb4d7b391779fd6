import json
import math
import subprocess
import sys

import pytest

from kerasdebug.diff import render
from kerasdebug.diff.records import LayerDiff, Metrics, Side
from kerasdebug.diff.report import Report


def report_of(*verdicts, output="ok", name="layer{}"):
    """A verdict is the forward one, or a (forward, backward) pair."""
    layers = []
    for index, verdict in enumerate(verdicts):
        phases = (verdict,) if isinstance(verdict, str) else verdict
        metrics = [Metrics(v, math.inf, 0.1, symptom="fails", cause="why " * 80) for v in phases]
        layers.append(LayerDiff(index, name.format(index), "Dense", None, *metrics))
    return Report(layers, Side("cpu"), Side("gpu"), Metrics(output))


@pytest.mark.parametrize(
    ("verdicts", "culprit"),
    [
        (["ok", "unchecked"], None),
        (["ok", "precision", "nonfinite"], 1),
        ([("ok", "wrong"), "wrong"], 1),
        ([("ok", "wrong"), ("ok", "precision"), ("ok", "ok")], 1),
    ],
)
def test_the_culprit_is_the_first_forward_fault_else_the_last_backward_one(verdicts, culprit):
    assert getattr(report_of(*verdicts).culprit, "index", None) == culprit


@pytest.mark.parametrize(
    ("report", "ok"),
    [
        (report_of("ok", "unchecked"), True),
        (report_of("unchecked"), False),
        (report_of(), False),
        (report_of("ok", "wrong"), False),
        (report_of("ok", output="wrong"), False),
        (report_of("ok", output="unchecked"), False),
    ],
    ids=lambda value: "",
)
def test_silence_is_no_pass(report, ok):
    assert report.ok == ok
    if ok:
        report.assert_ok()
    else:
        with pytest.raises(AssertionError, match="reference  cpu"):
            report.assert_ok()


def test_an_ignored_fault_excuses_itself_and_the_outputs_but_no_other_layer():
    report_of("ok", "wrong", output="wrong").assert_ok(ignore="layer1")
    report_of("ok", "unchecked").assert_ok(ignore=["*1"], strict=True)
    for verdicts, ignore in [(("wrong", "wrong", "ok"), "layer1"), (("ok", "wrong"), "*")]:
        with pytest.raises(AssertionError):
            report_of(*verdicts).assert_ok(ignore=ignore)


def test_a_report_has_no_truth_value():
    with pytest.raises(TypeError, match=r"report\.ok"):
        bool(report_of("ok"))


def test_any_report_fits_one_screen_and_shows_its_culprit():
    report = report_of(*["ok"] * 900, *["wrong", "unchecked"] * 50, name="deep/" * 30 + "x{}")
    lines = str(report).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert any(line.startswith("900 ") and "x900" in line for line in lines)


@pytest.mark.parametrize(("faults", "explained"), [(1, 1), (2, 2), (3, 3), (5, 2), (8, 1)])
def test_further_faults_are_explained_where_healthy_rows_can_make_room(faults, explained):
    lines = str(report_of(*["wrong"] * faults, *["ok"] * 20)).splitlines()
    assert sum(" fails: why" in line for line in lines) == explained
    assert sum(" wrong " in line for line in lines) == faults
    assert len(lines) <= 24


def test_names_stay_text():
    report = report_of("wrong", name="<b>\x1b[2J")
    assert "\x1b" not in str(report)
    assert "<b>\x1b" not in report._repr_html_()
    assert "&lt;b&gt;" in report._repr_html_()


def test_json_is_strict():
    text = json.dumps(render.as_json(report_of("wrong")), allow_nan=False)
    assert json.loads(text)["culprit"] == "layer0"


def test_importing_and_reading_load_no_keras(tmp_path):
    code = (
        f"import sys, kerasdebug as kd; kd.read({str(tmp_path)!r}); kd.Report;"
        "print(sorted({'keras', 'tensorflow', 'jax', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
