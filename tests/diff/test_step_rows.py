"""The loss, metrics, updates and state show wherever layers do. The reports are made by hand."""

import copy
import json
import pickle
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import kerasdebug as kd
from kerasdebug.callbacks.console import ConsoleReporter
from kerasdebug.cli.main import main
from kerasdebug.diff import render
from kerasdebug.diff.records import LayerValues
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.distributed import wire
from kerasdebug.distributed.check_results import KINDS, CheckResult, ValuePacker
from kerasdebug.events import format
from kerasdebug.events.records import read_records
from tests.events.synthetic import (
    CAUSE,
    GRADIENTS,
    NAMES,
    NO_INFERENCE,
    REFERENCE,
    STEP_NAMES,
    TARGET,
    WEIGHT_SHAPE,
    event_file,
    report,
    with_step,
    write_log,
)

HEALTHY = with_step(report())
COVERED = "1 state variable, 1 loss term, 2 updates and 1 metric"
UPDATES = [f"update:{'deep/' * 9}dense_{number}/kernel" for number in range(300)]
BAD_UPDATE = with_step(report(), {"update:dense/kernel": "precision"})
BAD_GRADIENT = with_step(report(backward={"relu": "wrong"}))


def flooded(updates=UPDATES):
    verdicts = {**dict.fromkeys(updates, "precision"), "metric:top_k": "wrong"}
    return with_step(report(), verdicts, names=["loss:mse", *UPDATES, "metric:top_k"])


def test_an_agreement_says_what_it_covers_and_what_was_left_out():
    for text in (" ".join(str(HEALTHY).split()), HEALTHY._repr_html_()):
        assert f"agrees with the reference in 5 layers, {COVERED}, and in the outputs." in text
        assert f"5 layers, forward, with {COVERED}: 10 ok" in text
        assert NO_INFERENCE in text
    assert "&lt;i&gt;" in with_step(report(), not_compared=["<i>"])._repr_html_()


def test_hundreds_of_faulty_updates_fit_one_screen_and_hide_no_other_part():
    lines = str(flooded()).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert any("update:…" in line and "dense_0/kernel" in line for line in lines)
    assert any("metric:top_k" in line for line in lines)


def test_unchecked_step_rows_do_not_count_against_the_layers():
    unchecked = with_step(report(), dict.fromkeys(STEP_NAMES, "unchecked"))
    assert str(unchecked).startswith("The target agrees with the reference in 5 layers and in")
    unchecked.assert_ok()
    with pytest.raises(AssertionError, match="strict"):
        unchecked.assert_ok(strict=True)


def test_checked_step_rows_are_no_pass_without_a_checked_layer():
    no_layer = with_step(report(dict.fromkeys(NAMES, "unchecked")))
    with pytest.raises(AssertionError, match="No layer could be checked"):
        no_layer.assert_ok()


def test_json_keeps_its_layers_and_gains_the_other_rows():
    found = json.loads(json.dumps(render.as_json(BAD_UPDATE), allow_nan=False))
    assert found["layers"] == json.loads(json.dumps(render.as_json(report())))["layers"]
    assert [f"{row['part']}:" for row in found["step_rows"]] == [
        name[: name.index(":") + 1] for name in STEP_NAMES
    ]
    assert (found["culprit"], found["not_compared"]) == ("update:dense/kernel", [NO_INFERENCE])


@pytest.mark.parametrize("ignore", ["update:*", "update:dense/kernel", "dense", "*/kernel"])
def test_an_ignored_update_excuses_itself_but_not_the_outputs(ignore):
    BAD_UPDATE.assert_ok(ignore=ignore)
    with pytest.raises(AssertionError, match="update:dense/kernel overflows"):
        BAD_UPDATE.assert_ok(ignore=["metric:*", "dense_1"])
    with pytest.raises(AssertionError, match="The outputs differ too"):
        replace(BAD_UPDATE, output=report(output="wrong").output).assert_ok(ignore=ignore)


def test_copies_and_pickles_hold_every_row():
    deep = copy.deepcopy(BAD_GRADIENT)
    assert deep.step_rows is not BAD_GRADIENT.step_rows
    for copied in (deep, pickle.loads(pickle.dumps(BAD_GRADIENT))):
        assert [row.name for row in copied.rows] == [*NAMES, *STEP_NAMES]
        assert (copied.not_compared, copied.values(6).target) == ([NO_INFERENCE], 12)
        np.testing.assert_array_equal(copied.values(1).gradients, GRADIENTS)


def test_a_pickle_that_knows_only_layers_loads():
    state = report().__getstate__()
    del state["step_rows"], state["not_compared"]
    loaded = object.__new__(kd.Report)
    loaded.__setstate__(state)
    assert (len(loaded.rows), loaded.not_compared, loaded.ok) == (5, [], True)


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        ("0-9", [0, 1, 2, 3, 4]),
        ("4-9,faults", [4, 7]),
        ("5-6,9", [5, 6, 9]),
        ("-1", [*range(10)]),
    ],
)
def test_a_range_that_starts_among_the_layers_ends_with_them(text, indices):
    assert [row.index for row in IndexSelection.parse(text).pick(BAD_UPDATE.rows)] == indices


def test_the_closing_line_says_what_the_agreement_covers():
    console = ConsoleReporter()
    assert console.add(0, HEALTHY) == []
    console.add_all(1, dict.fromkeys("ab", with_step(report(), not_compared=[NO_INFERENCE, "X."])))
    assert console.summary() == (
        "no fault in 5 layers over 2 checks, nor in 1 state variable, 1 loss term, 2 updates or "
        f"1 metric. {NO_INFERENCE} X (in 1 of 2 checks)."
    )


def test_updates_at_fault_for_one_reason_take_one_line_in_the_whole_run():
    console = ConsoleReporter()
    first, second = console.add(0, flooded(UPDATES[:200]))
    assert first == (
        f"step 0: {UPDATES[0]} overflows in float16: {CAUSE} Likewise at fault: 199 other updates."
    )
    assert second.startswith("step 0: metric:top_k computes something else")
    assert console.add(1, flooded()) == []
    assert console.summary().endswith("Also at fault: 299 other updates and 1 other metric.")


def test_a_faulty_update_does_not_hide_differing_outputs_in_the_terminal():
    console = ConsoleReporter()
    lines = console.add(3, with_step(report(output="wrong"), {"update:dense/bias": "wrong"}))
    assert lines[1].startswith("step 3: no layer is at fault, but the outputs differ")
    assert "The outputs differ from step 3." in console.summary()


@pytest.mark.parametrize("name", STEP_NAMES)
def test_any_fault_but_a_metrics_may_stop_training(name):
    check = CheckResult(0, "cpu", with_step(report(), {name: "wrong"}))
    assert check.is_faulty == (name != "metric:accuracy")


def test_rows_gradients_and_what_was_left_out_reach_the_other_workers():
    sent = with_step(report(), backward={"loss:mse": "wrong"})
    packed = ValuePacker(IndexSelection.parse("faults")).pack(CheckResult(0, "cpu", sent))
    received = wire.decode(wire.encode(packed), KINDS).unpacked().report
    assert (str(received), received.culprit.part) == (str(sent), "loss")
    assert received.values(6).reference == 41
    np.testing.assert_array_equal(received.values(6).gradients, GRADIENTS)


def test_a_log_gives_back_the_rows_and_keeps_a_small_change_whole(tmp_path):
    written = with_step(report(), {"update:dense/bias": "wrong"}, backward={"loss:mse": "wrong"})
    write_log(tmp_path, {0: report(), 1: written, 2: written})
    (timeline,) = kd.read(tmp_path)
    assert (timeline.first_fault_step, timeline.report(0).step_rows) == (1, [])
    for read in map(timeline.report, (1, 2)):
        assert render.as_json(read) == render.as_json(written)
        assert (read.values(8).target.shape, read.values(8).example) == (WEIGHT_SHAPE, None)
        np.testing.assert_array_equal(read.values(6).gradients, GRADIENTS)
        assert read.values(7) is None
    assert [finding.layer for finding in kd.findings(tmp_path)] == ["loss:mse"]


def test_a_large_change_or_gradient_is_cut_to_its_worst_slice_after_the_first_fault(tmp_path):
    reference, target = np.zeros((2, 300, 300), "float32")
    target[17, 5] = 1
    large = LayerValues(reference, target, gradients=(reference, target.T))
    write_log(tmp_path, dict.fromkeys([0, 1], replace(BAD_UPDATE, values=lambda index: large)))
    first, later = (kd.read(tmp_path)[0].report(step).values(7) for step in (0, 1))
    assert (first.example, first.gradient_slice, first.gradients[1].size) == (None, None, 90_000)
    assert (later.example, later.gradient_slice) == (17, 5)
    assert (later.target[0, 5], later.gradients[1][0, 17]) == (1, 1)


def test_a_reader_that_knows_only_layers_finds_them_where_they_were(tmp_path):
    path = event_file(write_log(tmp_path, {0: BAD_UPDATE}))
    with open(path, "rb") as file:
        records = list(read_records(file, 0, path.stat().st_size))
    header, check = filter(None, (format.decode(record.payload) for record in records))
    rows, *_ = check.contents(replace(header, step_rows=()))
    assert [(row.name, row.verdict) for row in rows] == [(name, "ok") for name in NAMES]


def test_show_says_what_was_covered_and_left_out(tmp_path, capsys):
    write_log(tmp_path / "healthy", {0: HEALTHY, 1: HEALTHY})
    assert main(["show", str(tmp_path / "healthy")]) == 0
    out = capsys.readouterr().out
    assert f"in 5 layers, {COVERED}, over 2 checks." in out
    assert f"left out   {NO_INFERENCE}" in out

    verdicts = {"update:dense/kernel": "precision", "metric:accuracy": "unchecked"}
    write_log(tmp_path / "faulty", {0: HEALTHY, 1: with_step(report(), verdicts)})
    assert main(["show", str(tmp_path / "faulty"), "--json"]) == 1
    (found,) = json.loads(capsys.readouterr().out)["timelines"]
    assert found["summary"] == "update:dense/kernel overflows in float16 from step 1"
    assert (found["checked"], found["checked_step_rows"]["update"]) == (5, 2)
    assert [row["part"] for row in found["faults"] + found["unchecked"]] == ["update", "metric"]


@pytest.fixture(params=["live", "stored", "stored later"])
def faulty(request, tmp_path):
    """A report whose faults are the gradient of layer 1 and the loss, which is row 6."""
    live = with_step(report(backward={"relu": "wrong"}), {"loss:mse": "wrong"})
    if request.param == "live":
        return live
    write_log(tmp_path / "logs", {0: live, 1: live})
    return kd.read(tmp_path / "logs")[0].report(int(request.param == "stored later"))


def test_every_export_of_a_gradient_fault_holds_the_gradients(faulty, tmp_path):
    relu, loss = json.loads(faulty.export(tmp_path / "a.json", "faults").read_text())
    assert relu["gradients"] == {
        "shape": [3, 2],
        "slice": None,
        str(REFERENCE): GRADIENTS[0].tolist(),
        str(TARGET): GRADIENTS[1].tolist(),
    }
    assert (loss["part"], loss[str(REFERENCE)], loss[str(TARGET)]) == ("loss", 41, 12)

    with np.load(faulty.export(tmp_path / "a.npz", "faults")) as arrays:
        sides = [arrays[f"1_relu/{side}_gradient"] for side in ("reference", "target")]
        np.testing.assert_array_equal(sides, GRADIENTS)
        assert arrays["6_loss-mse/target"] == 12

    with zipfile.ZipFile(faulty.export(tmp_path / "a.zip", "faults")) as archive:
        index = json.loads(archive.read("index.json"))
        (relu,), (loss,) = index["layers"], index["step_rows"]
        assert archive.read(f"target/{relu['gradients']['file']}") == b"0 2\n4 6\n8 10\n"
        assert archive.read(f"reference/{loss['file']}") == b"41\n"


def test_an_export_says_when_the_gradients_at_fault_were_not_kept(tmp_path):
    with pytest.warns(kd.KerasDebugWarning, match="gradients at fault were not kept for 1 layer"):
        report(backward={"relu": "wrong"}).export(tmp_path / "a.json", "faults")
