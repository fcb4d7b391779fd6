import json
import os
import subprocess
import sys

import pytest

import kerasdebug as kd
from kerasdebug.cli.main import main
from kerasdebug.diff.records import Side
from tests.events import synthetic
from tests.events.synthetic import event_file, report, write_log


@pytest.fixture
def logs(tmp_path):
    write_log(tmp_path / "logs", synthetic.overflow_from_step_340(), tensors="0,faults")
    return tmp_path / "logs"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


def test_show_names_the_culprit_and_the_step(command, logs):
    code, out, err = command("show", logs)
    assert (code, err) == (1, "")
    assert out.startswith("l2_norm overflows in float16 from step 340.\n")
    assert synthetic.CAUSE in out


def test_show_gives_json(command, logs):
    [timeline] = json.loads(command("show", logs, "--json")[1])["timelines"]
    assert (timeline["status"], timeline["culprit"]) == ("fault", "l2_norm")
    assert (timeline["first_fault_step"], timeline["checks"]) == (340, 25)


def write_losses(log_dir, losses):
    with kd.SummaryWriter(log_dir) as writer:
        for step, loss in enumerate(losses):
            writer.loss("total", loss, 100 * step)


def test_show_leads_with_the_newest_training_in_a_folder(command, tmp_path):
    for losses in ([2, 1, float("nan")], [2, 1, 0.5]):
        write_losses(tmp_path, losses)
    code, out, _ = command("show", tmp_path)
    new, old = out.split("\n\n")
    assert new == "No finding in summaries.2 (3 logged steps, from step 0 to 200)."
    assert old.startswith("1 finding in summaries ")
    assert old.endswith("\n  newer run  summaries.2\n")
    assert (code, command("show", tmp_path, "--run", "summaries.2")[0]) == (1, 0)


def test_show_gives_the_findings_of_a_run_with_summaries_only(command, tmp_path):
    write_losses(tmp_path / "good", [2, 1, 0.5])
    code, out, _ = command("show", tmp_path)
    assert (code, out) == (
        0,
        "No finding in good/summaries (3 logged steps, from step 0 to 200).\n",
    )
    write_losses(tmp_path / "bad", [2, 1, float("nan")])
    code, out, _ = command("show", tmp_path)
    assert code == 1
    assert "1 finding in bad/summaries" in out
    assert "step 200   The loss is NaN or Inf." in out
    assert command("show", tmp_path, "--run", "good/summaries")[0] == 0


def test_findings_put_culprits_and_health_in_one_order(command, logs):
    write_losses(logs, [2, 1, 1, 1, float("inf")])
    found = kd.findings(logs)
    assert [(x.kind, x.layer, x.step) for x in found] == [
        ("diff", "l2_norm", 340),
        ("nan", None, 400),
    ]
    assert synthetic.CAUSE in found[0].message
    printed = json.loads(command("show", logs, "--json")[1])["findings"]
    assert [(x["run"], x["message"]) for x in printed] == [(x.run, x.message) for x in found]


def test_show_prints_one_steps_report(command, logs):
    assert command("show", logs, "--step", 320)[0] == 0
    code, out, _ = command("show", logs, "--step", 340, "--json")
    assert (code, json.loads(out)["culprit"]) == (1, "l2_norm")


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([], 3),
        ([report()], 0),
        ([report(), report({"a": "unchecked"}, names="a")], 3),
        ([report({"a": "unchecked"}, names="a"), report(output="wrong"), report()], 1),
    ],
)
def test_the_exit_code_is_that_of_the_worst_timeline(reports, expected, command, tmp_path):
    for each in reports:
        write_log(tmp_path, {0: each})
    assert command("show", tmp_path)[0] == expected


def test_a_damaged_log_is_never_a_pass(command, tmp_path):
    path = event_file(write_log(tmp_path, {0: report(), 1: report({"relu": "wrong"})}))
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    code, out, err = command("show", tmp_path, "--json")
    assert code == 3
    assert "damaged" in err
    assert "damaged" in json.loads(out)["problems"][0]


def test_names_cannot_steer_the_terminal(command, tmp_path):
    name = "\x1b[2Jlayer"
    write_log(tmp_path / name, {0: report({name: "wrong"}, names=[name], target=Side(name))})
    out = command("show", tmp_path)[1]
    assert "\x1b" not in out
    assert out.startswith(r"\x1b[2Jlayer computes")


def test_export_takes_the_step_at_which_the_fault_began(command, logs, tmp_path):
    code, out, err = command("export", logs, tmp_path / "a.json", "--index", "-1", "--json")
    result = json.loads(out)
    assert (code, result["step"], result["exported"]) == (0, 340, [0, 3])
    assert "No values for 3 of 5 layers" in err
    node = json.loads((tmp_path / "a.json").read_text())[3]
    assert node[str(synthetic.TARGET)] == synthetic.values(3).target.tolist()


def test_an_export_without_any_values_exits_with_3(command, logs, tmp_path):
    assert command("export", logs, tmp_path / "a.zip", "--index", "1")[0] == 3


def test_export_asks_which_of_several_timelines(command, logs, tmp_path):
    write_log(logs, {0: report(target=Side("xla"))})
    code, _, err = command("export", logs, tmp_path / "a.npz")
    assert code == 2
    assert "'diff/xla'" in err
    assert command("export", logs, tmp_path / "a.npz", "--run", "diff/xla")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "nowhere"], "not a folder"),
        (["show", "logs", "--run", "diff/jax"], "Nearest: diff/jax+gpu"),
        (["show", "logs", "--step", "341"], "320, 340, 360"),
        (["export", "logs", "a.json", "--index", "0,5-2"], "'5-2'"),
        (["export", "logs", "a.txt"], ".json, .zip or .npz"),
    ],
)
def test_bad_input_gives_one_line_and_exits_with_2(arguments, cause, command, logs, monkeypatch):
    monkeypatch.chdir(logs.parent)
    code, out, err = command(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_an_unknown_command_exits_with_2(command):
    assert command("frobnicate")[0] == 2


def test_show_runs_without_keras_or_a_backend_on_an_ascii_terminal(tmp_path):
    write_log(tmp_path, {0: report({"层": "unchecked"}, names="a层")})
    write_losses(tmp_path, [2, 1])
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kerasdebug", "show", tmp_path],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert r"\u5c42" in done.stdout
    assert "numpy" in imported
    assert not imported & {"keras", "tensorflow", "jax", "torch"}
