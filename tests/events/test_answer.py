import numpy as np
import pytest

import kerasdebug as kd
from kerasdebug.events.answer import Fault, Unchecked, conclude
from kerasdebug.events.format import VERDICTS
from kerasdebug.events.overview import Overview
from tests.events.synthetic import NAMES, report, write_log


def answer_for(tmp_path, reports):
    write_log(tmp_path, reports, tensors=None)
    [timeline] = kd.read(tmp_path)
    return conclude(timeline, Overview(timeline))


def test_the_earliest_fault_is_the_answer_even_if_it_heals(tmp_path):
    reports = dict.fromkeys(range(600), report())
    reports[300] = report({"logits": "nonfinite"})
    reports[400] = reports[599] = report({"dense": "wrong"})
    answer = answer_for(tmp_path, reports)
    assert answer.sentence == "logits gives NaN from step 300"
    assert answer.faults == [Fault("logits", "forward", 300, 1), Fault("dense", "forward", 400, 2)]


def test_a_backward_fault_nearest_the_output_is_the_culprit(tmp_path):
    answer = answer_for(tmp_path, {0: report(backward={"dense": "wrong", "l2_norm": "wrong"})})
    assert answer.culprit == "l2_norm"
    assert {fault.phase for fault in answer.faults} == {"backward"}


def test_agreement_lists_what_was_ever_unchecked(tmp_path):
    reports = {
        0: report({"relu": "unchecked", "dense": "unchecked"}),
        1: report({"relu": "unchecked"}),
    }
    answer = answer_for(tmp_path, reports)
    assert answer.sentence == "The target agrees with the reference in 4 layers, over 2 checks"
    assert answer.unchecked == [
        Unchecked("dense", "forward", 1, "It draws random numbers."),
        Unchecked("relu", "forward", 2, "It draws random numbers."),
    ]


@pytest.mark.parametrize(
    ("only", "status", "words"),
    [
        (report(dict.fromkeys(NAMES, "unchecked")), "unchecked", "No layer could be checked"),
        (report(names=[]), "unchecked", "No layer could be checked"),
        (report(output="unchecked"), "unchecked", "outputs could not be checked"),
        (report(output="wrong"), "fault", "The outputs differ from step 0"),
    ],
)
def test_no_layer_at_fault_is_not_yet_agreement(only, status, words, tmp_path):
    answer = answer_for(tmp_path, {0: only})
    assert answer.status == status
    assert words in answer.sentence


def test_merged_columns_hold_the_worst_of_their_checks(tmp_path):
    random = np.random.default_rng(0)
    steps = np.cumsum(random.integers(1, 9, 700)).tolist()
    cells = {
        step: {
            name: str(random.choice(VERDICTS, p=[0.96, 0.01, 0.01, 0.01, 0.01]))
            for name in NAMES[: random.integers(3, 6)]
        }
        for step in steps
    }
    write_log(tmp_path, {s: report(row, names=row) for s, row in cells.items()}, tensors=None)
    overview = Overview(kd.read(tmp_path)[0])
    for low, high, count in [(0, 4000, 37), (1000, 1100, 500), (0, 4000, 1), (-9, -1, 5)]:
        pixels = {}
        before = [step for step in steps if step <= low][-1:]
        for step in before + [step for step in steps if low < step <= high]:
            pixels.setdefault((step - low) * count // (high - low), []).append(cells[step])
        expected = [
            [max((VERDICTS.index(r[n]) for r in rows if n in r), default=np.nan) for n in NAMES]
            for rows in pixels.values()
        ]
        worst = overview.worst("forward", "verdict", overview.columns(low, high, count))
        np.testing.assert_array_equal(worst, np.reshape(expected, (-1, len(NAMES))))
