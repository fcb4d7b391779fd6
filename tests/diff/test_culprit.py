"""The rule for the culprit, and that the report, the terminal and the dashboard all follow it."""

import pytest

import kerasdebug as kd
from kerasdebug.callbacks.console import ConsoleReporter
from kerasdebug.diff.judging.culprit import RunVerdict, faults_in_step_order, find_culprit
from kerasdebug.events.answer import conclude
from kerasdebug.events.overview import Overview
from tests.events.synthetic import NAMES, report, write_log

BACKWARD_THEN_FORWARD = report({"logits": "precision"}, backward={"dense": "wrong"})
ALL_BACKWARD = report(backward=dict.fromkeys(NAMES, "wrong"))
CANNOT_RUN = report({"relu": "unchecked"}, output="unchecked")


def verdict_of(*reports):
    verdict = RunVerdict()
    for step, each in enumerate(reports):
        verdict = verdict.after(step, each.layers, [each.output])
    return verdict


def test_forward_faults_come_from_the_input_on_and_then_backward_ones_from_the_output_on():
    rows = report(
        {"relu": "wrong", "l2_norm": "nonfinite"}, backward={"dense": "wrong", "logits": "wrong"}
    ).layers
    order = [row.name for row in faults_in_step_order(rows)]
    assert order == ["relu", "l2_norm", "logits", "dense"]
    assert find_culprit(rows).name == "relu"
    assert find_culprit(CANNOT_RUN.layers) is None


def test_the_culprit_of_several_devices_does_not_depend_on_their_order():
    late, early = report({"logits": "wrong"}).layers, report({"relu": "wrong"}).layers
    assert find_culprit(late + early).name == find_culprit(early + late).name == "relu"


def test_the_culprit_of_a_run_is_that_of_its_first_check_that_has_one():
    verdict = verdict_of(report(output="wrong"), ALL_BACKWARD, report({"dense": "wrong"}))
    assert (verdict.status, verdict.culprit.name) == ("layer at fault", "logits")
    assert (verdict.outputs_differ_step, verdict.culprit_step) == (0, 1)


@pytest.mark.parametrize(
    ("reports", "status", "terminal", "dashboard"),
    [
        ([BACKWARD_THEN_FORWARD], "layer at fault", "logits overflows", "logits overflows"),
        ([ALL_BACKWARD], "layer at fault", "logits computes", "logits computes"),
        ([report(output="wrong"), ALL_BACKWARD], "layer at fault", "logits", "logits"),
        ([report(), report(output="wrong")], "outputs differ", "the outputs differ", "The outputs"),
        ([CANNOT_RUN] * 2, "outputs unchecked", "the outputs could not", "The outputs could not"),
        ([report(dict.fromkeys(NAMES, "unchecked"))], "no layer checked", "nothing", "No layer"),
        (
            [report(backward=dict.fromkeys(NAMES, "unchecked"))],
            "no layer checked",
            "nothing could be checked",
            "No layer could be checked",
        ),
        (
            [report(backward={"relu": "unchecked"})],
            "agrees",
            "no fault in 4 layers",
            "The target agrees with the reference in 4 layers",
        ),
        ([CANNOT_RUN, report()], "agrees", "no fault in 5 layers", "The target agrees"),
    ],
)
def test_the_report_the_terminal_and_the_dashboard_agree(
    reports, status, terminal, dashboard, tmp_path
):
    assert verdict_of(*reports).status == status
    assert reports[-1].ok == (status == "agrees")

    console = ConsoleReporter()
    for step, each in enumerate(reports):
        console.add(step, each)
    assert console.summary().startswith(terminal)

    write_log(tmp_path, dict(enumerate(reports)), tensors=None)
    [timeline] = kd.read(tmp_path)
    answer = conclude(timeline, Overview(timeline))
    assert answer.sentence.startswith(dashboard)
    assert answer.culprit == getattr(reports[-1].culprit, "name", None)


def test_the_culprit_gets_the_first_line_however_many_layers_are_at_fault():
    assert ConsoleReporter().add(0, ALL_BACKWARD)[0].startswith("step 0: logits ")


def test_the_closing_line_names_the_culprit_of_all_devices():
    console = ConsoleReporter(devices=["cpu:0", "cpu:1"])
    console.add_all(0, {"cpu:0": ALL_BACKWARD, "cpu:1": report({"relu": "precision"})})
    assert console.summary().startswith("relu overflows in float16 from step 0")


def test_a_device_on_which_the_model_cannot_run_is_not_cleared():
    console = ConsoleReporter(devices=["cpu:0", "cpu:1"])
    console.add_all(0, {"cpu:0": report(), "cpu:1": CANNOT_RUN})
    assert console.summary().startswith("no fault in 5 layers over 1 check on cpu:0.")
