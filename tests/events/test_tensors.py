import dataclasses

import numpy as np
import pytest

import kerasdebug as kd
from kerasdebug.diff.records import LayerValues
from kerasdebug.events.tensors import worst_example
from tests.events.synthetic import WORST_EXAMPLE, report, values, write_log, writer

BIG = (4, 2500)
FAULTY = report({"l2_norm": "precision"})


def stored_bytes(log_dir):
    return sum(path.stat().st_size for path in log_dir.rglob("*.npz"))


def test_a_first_fault_keeps_the_whole_batch_and_other_checks_the_worst_example(tmp_path):
    write_log(tmp_path, {0: report(), 1: FAULTY, 2: FAULTY})
    [timeline] = kd.read(tmp_path)
    first = timeline.report(1).values(3)
    assert first.example is None
    np.testing.assert_equal(first.arrays(), values(3).arrays())
    for step, index in [(0, 3), (1, 0), (2, 3)]:
        kept = timeline.report(step).values(index)
        assert (kept.example, kept.inputs) == (WORST_EXAMPLE, ())
        np.testing.assert_array_equal(kept.target, values(index).target[[WORST_EXAMPLE]])
        np.testing.assert_array_equal(kept.reference, values(index).reference[[WORST_EXAMPLE]])


@pytest.mark.parametrize(
    ("reference", "target", "expected"),
    [
        ([0.0, 0, 0], [1e30, np.nan, 0], 1),
        ([np.nan, 0, np.inf], [np.nan, 0.5, np.inf], 1),
        ([np.inf, 0, np.nan], [np.inf, 9, np.inf], 2),
        ([0.0, 0, 0], [1e200, 2e200, 0], 1),
        ([0.0, 0, 0], [1e-200, 0, 2e-200], 2),
        ([True, True, False], [True, False, False], 1),
        (np.uint8([0, 200, 0]), np.uint8([9, 199, 0]), 0),
        (np.zeros((2, 3)), np.zeros((2, 4)), 0),
        (np.zeros((2, 3)), np.zeros((5, 3)), None),
        (np.zeros((0, 3)), np.zeros((0, 3)), None),
        (1.0, 2.0, None),
    ],
)
def test_the_worst_example(reference, target, expected):
    assert worst_example(LayerValues(np.array(reference), np.array(target))).example == expected


def test_a_layer_that_was_not_selected_names_the_option_that_would_store_it(tmp_path):
    write_log(tmp_path, {0: FAULTY}, tensors="0-1")
    read = kd.read(tmp_path)[0].report(0)
    assert [read.values(index) is not None for index in range(5)] == [1, 1, 0, 0, 0]
    assert 'tensors="0-1,3"' in read.why_no_values(3)


def test_with_tensors_off_no_values_are_asked_for_or_written(tmp_path):
    write_log(tmp_path, {0: dataclasses.replace(FAULTY, values=pytest.fail)}, tensors=None)
    assert list(tmp_path.rglob("tensors")) == []


def test_old_examples_make_room_and_first_faults_stay_even_across_fits(tmp_path):
    budget = 300_000
    for step in range(12):
        if step % 4 == 0:
            timeline = writer(tmp_path, first_step=step, max_bytes=budget)
        timeline.write(step, report({"l2_norm": "wrong"} if step == 6 else {}, shape=BIG))
        assert 0 < stored_bytes(tmp_path) <= budget
    [timeline] = kd.read(tmp_path)
    assert timeline.report(6).values(3).reference.shape == BIG
    assert timeline.report(11).values(0).example == WORST_EXAMPLE
    assert timeline.report(0).values(0) is None
    assert "max_bytes" in timeline.report(0).why_no_values(0)


def test_a_first_fault_that_does_not_fit_keeps_its_worst_example_before_any_other(tmp_path):
    write_log(tmp_path, {0: report({"l2_norm": "wrong"}, shape=BIG)}, max_bytes=30_000)
    read = kd.read(tmp_path)[0].report(0)
    assert read.values(3).example == WORST_EXAMPLE
    assert "lack of room" in read.why_no_values(0)
    assert stored_bytes(tmp_path) <= 30_000


def test_a_failure_to_store_tensors_raises_but_keeps_the_check(tmp_path):
    timeline = writer(tmp_path)
    (timeline.folder / "tensors").touch()
    with pytest.raises(FileExistsError):
        timeline.write(0, FAULTY)
    (timeline.folder / "tensors").unlink()
    timeline.write(1, FAULTY)
    [read] = kd.read(tmp_path)
    assert read.first_fault_step == 0
    assert "failed" in read.report(0).why_no_values(3)
    assert read.report(1).values(3).example is None


def test_objects_are_never_pickled_and_the_other_layers_are_stored(tmp_path):
    strings = np.array([b"a"] * 4, object)
    odd = {
        1: LayerValues(strings, strings),
        3: dataclasses.replace(values(3), inputs=(strings,)),
    }
    write_log(tmp_path, {0: dataclasses.replace(FAULTY, values=lambda i: odd.get(i, values(i)))})
    read = kd.read(tmp_path)[0].report(0)
    assert [read.values(index) is not None for index in range(5)] == [1, 0, 1, 1, 1]
    assert "not numbers" in read.why_no_values(1)
    assert (read.values(3).example, read.values(3).inputs) == (None, ())


def test_a_layer_whose_values_raise_does_not_cost_the_others_theirs(tmp_path):
    known = {index: values(index) for index in (0, 2, 3, 4)}
    with pytest.raises(KeyError):
        write_log(tmp_path, {0: dataclasses.replace(FAULTY, values=known.__getitem__)})
    read = kd.read(tmp_path)[0].report(0)
    assert [read.values(index) is not None for index in range(5)] == [1, 0, 1, 1, 1]
    assert "failed" in read.why_no_values(1)


def flip_a_value(path):
    data = bytearray(path.read_bytes())
    data[400] ^= 1
    path.write_bytes(data)


def link_elsewhere(path):
    path.symlink_to(path.rename(path.parents[3] / "elsewhere.npz"))


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda path: path.unlink(), "is gone"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "can't be read"),
        (flip_a_value, "CRC"),
        (lambda path: np.savez(path, **{"3/reference": np.array([print])}), "allow_pickle"),
        (lambda path: np.savez_compressed(path, **{"3/reference": np.zeros(9)}), "compressed"),
        (link_elsewhere, "not a plain file"),
    ],
)
def test_a_harmed_tensor_file_gives_a_reason_and_no_values(harm, reason, tmp_path):
    write_log(tmp_path, {0: FAULTY})
    harm(next(tmp_path.rglob("*fault3.npz")))
    read = kd.read(tmp_path)[0].report(0)
    assert read.values(3) is None
    assert reason in read.why_no_values(3)
    assert read.values(0) is not None
