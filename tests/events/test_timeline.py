import dataclasses
import json
import resource
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto import event_pb2
from tensorboard.util.tensor_util import make_ndarray

import kerasdebug as kd
from kerasdebug.diff.records import Side
from kerasdebug.diff.render import as_json
from kerasdebug.events import format, reader, records
from kerasdebug.events.timeline import LogReader
from tests.events import synthetic
from tests.events.synthetic import event_file, report, write_log, writer

HEALTHY, FAULTY = report(), report({"l2_norm": "precision"})


def stored_records(path):
    with open(path, "rb") as file:
        return list(records.read_records(file, 0, path.stat().st_size))


def spoil(path, record):
    with open(path, "r+b") as file:
        file.seek(record.stop - 10)
        file.write(b"\xff\xfe")


def steps_by_timeline(log_dir):
    return [(timeline.superseded, timeline.steps) for timeline in kd.read(log_dir)]


def test_a_report_reads_back_whole(tmp_path):
    written = report(
        {"relu": "unchecked", "l2_norm": "nonfinite", "logits": "precision"},
        backward={"dense": "wrong", "dense_1": "ok"},
        output="precision",
    )
    write_log(tmp_path, {0: HEALTHY, 7: written})
    [timeline] = kd.read(tmp_path)
    read = timeline.report(7)
    assert as_json(read) == as_json(written)
    assert (timeline.target, timeline.reference) == (synthetic.TARGET, synthetic.REFERENCE)
    assert (timeline.run, timeline.steps) == ("diff/jax+gpu-1+xla+mixed_float16", [0, 7])
    assert timeline.first_fault_step == 7
    for ours, theirs in zip(read.layers, written.layers, strict=True):
        np.testing.assert_array_equal(ours.forward.difference, theirs.forward.difference)
    assert read.layers[0].backward.difference.shape == (16, 16)


def test_rows_and_shapes_may_change_between_checks(tmp_path):
    with_gaps = dataclasses.replace(FAULTY, layers=FAULTY.layers[1::2])
    empty = dataclasses.replace(HEALTHY, layers=[])
    reports = {0: HEALTHY, 1: with_gaps, 2: HEALTHY, 3: report(shape=(3, 9)), 4: empty}
    write_log(tmp_path, reports)
    [timeline] = kd.read(tmp_path)
    for step, written in reports.items():
        assert as_json(timeline.report(step)) == as_json(written)


def test_outputs_that_differ_count_as_a_fault_and_unchecked_layers_do_not(tmp_path):
    write_log(tmp_path, {0: report({"relu": "unchecked"}), 5: report(output="wrong")})
    assert kd.read(tmp_path)[0].first_fault_step == 5


def test_tensorboards_reader_parses_every_summary(tmp_path):
    folder = write_log(tmp_path, {0: HEALTHY, 20: FAULTY}).folder
    events = EventAccumulator(str(folder)).Reload()
    last = {
        tag: make_ndarray(events.Tensors(tag)[-1].tensor_proto) for tag in events.Tags()["tensors"]
    }
    assert [event.step for event in events.Tensors("forward/metrics")] == [0, 20]
    assert last["forward/metrics"][:, 0].tolist() == [0, 0, 0, 2, 0]
    assert last["forward/metrics"][:, 1].tolist() == [row.own_error for row in FAULTY.layers]
    assert last["forward/difference"].size == 4 * 2 * 2 + 16 * 16
    assert [row[1] for row in json.loads(last["header"].item())["layers"]] == [*synthetic.NAMES]


def test_an_unchecked_step_is_an_error_that_lists_near_ones(tmp_path):
    write_log(tmp_path, {0: HEALTHY, 10: HEALTHY})
    with pytest.raises(kd.UsageError, match="Nearest: 0, 10"):
        kd.read(tmp_path)[0].report(4)


def test_a_missing_folder_is_an_error_and_an_empty_one_is_not(tmp_path):
    assert kd.read(tmp_path) == []
    with pytest.raises(kd.UsageError, match="not a folder"):
        kd.read(tmp_path / "typo")


def test_every_target_gets_a_safe_folder_of_its_own(tmp_path):
    details = ["", "../../x", "..", "a/b", "a b", "模型", "模様", "x" * 500, "x" * 501]
    for detail in details:
        write_log(tmp_path, {5: report(target=Side("cpu", detail))})
    assert len(list(tmp_path.glob("diff/*/*tfevents*"))) == len(details)
    assert sorted(line.target.detail for line in kd.read(tmp_path)) == sorted(details)


def test_a_second_run_from_step_0_gets_its_own_timeline(tmp_path):
    write_log(tmp_path, {0: FAULTY})
    write_log(tmp_path, {0: HEALTHY})
    first, second = kd.read(tmp_path)
    assert second.run == f"{first.run}.2"
    assert (first.first_fault_step, second.first_fault_step) == (0, None)


@pytest.mark.parametrize("same_writer", [False, True])
@pytest.mark.parametrize(
    ("closing", "expected"),
    [(HEALTHY, [(False, [0, 10, 15])]), (FAULTY, [(False, [0, 10, 15]), (True, [10])])],
)
def test_a_second_fit_replaces_a_closing_check_without_a_fault(
    closing, expected, same_writer, tmp_path
):
    first = write_log(tmp_path, {0: HEALTHY})
    first.write(10, closing, closing=True)
    second = first if same_writer else writer(tmp_path, first_step=10)
    second.write(10, report({"relu": "unchecked"}))
    second.write(15, HEALTHY)
    assert steps_by_timeline(tmp_path) == expected
    assert kd.read(tmp_path)[0].report(10).unchecked[0].name == "relu"


def test_a_run_that_goes_back_keeps_what_it_supersedes(tmp_path):
    write_log(tmp_path, {0: HEALTHY, 10: HEALTHY, 20: FAULTY, 30: FAULTY})
    write_log(tmp_path, {15: HEALTHY, 20: HEALTHY})
    write_log(tmp_path, {20: HEALTHY})
    assert steps_by_timeline(tmp_path) == [(False, [0, 10, 15, 20]), (True, [20, 30]), (True, [20])]
    assert [line.first_fault_step for line in kd.read(tmp_path)] == [None, 20, None]
    assert len({line.name for line in kd.read(tmp_path)}) == 3


def test_damage_to_any_one_record_is_reported_and_costs_one_check_at_most(tmp_path):
    path = event_file(write_log(tmp_path, dict.fromkeys(range(4), HEALTHY), tensors=None))
    sound = path.read_bytes()
    for record in stored_records(path):
        event = event_pb2.Event.FromString(record.payload)
        is_check = any(value.tag == "check" for value in event.summary.value)
        path.write_bytes(sound)
        spoil(path, record)
        with pytest.warns(kd.KerasDebugWarning, match="damaged"):
            [timeline] = kd.read(tmp_path)
        assert timeline.steps == [s for s in range(4) if not (is_check and s == event.step)]
        assert len(timeline.problems) == 1


def test_a_check_is_never_read_under_another_header(tmp_path):
    other = report({"e": "wrong"}, names="abcde")
    path = event_file(write_log(tmp_path, {0: HEALTHY, 1: other, 2: HEALTHY}))
    spoil(path, stored_records(path)[3])
    with pytest.warns(kd.KerasDebugWarning):
        [timeline] = kd.read(tmp_path)
    assert timeline.steps == [0, 2]
    assert "header is lost" in timeline.problems[-1]


def test_mutated_records_with_sound_checksums_never_crash_the_reader(tmp_path):
    path = event_file(write_log(tmp_path, {0: HEALTHY, 1: FAULTY, 2: FAULTY}, tensors="3"))
    payloads = [record.payload for record in stored_records(path)]
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(400):
        mutated = bytearray(payloads[-1])
        for place in random.integers(len(mutated), size=2):
            mutated[place] = random.choice([*b'019[]{}",\xff\x00'])
        path.write_bytes(b"".join(map(records.frame, [*payloads[:-1], bytes(mutated)])))
        logs = LogReader(tmp_path)
        logs.refresh()
        assert logs.timelines[0].steps[0] == 0
        try:
            last = logs.timelines[0].report(logs.timelines[0].steps[-1])
            assert last.values(3) is not None or last.why_no_values(3)
        except kd.UsageError:
            refused += 1
        refused += bool(logs.problems)
    assert refused > 40


def test_a_newer_format_is_reported_and_never_guessed_at(tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(format, "VERSION", 2)
        write_log(tmp_path, {0: FAULTY})
    with pytest.raises(kd.UsageError, match=r"format version 2.*Upgrade"):
        kd.read(tmp_path)
    write_log(tmp_path, {0: HEALTHY})
    with pytest.warns(kd.KerasDebugWarning, match="format version 2"):
        assert [line.first_fault_step for line in kd.read(tmp_path)] == [None]


def test_following_a_file_decodes_each_record_once_and_waits_out_a_cut_tail(tmp_path, monkeypatch):
    path = event_file(write_log(tmp_path, dict.fromkeys(range(5), HEALTHY), tensors=None))
    whole, payloads = path.read_bytes(), [record.payload for record in stored_records(path)]
    decoded, decode = [], format.decode
    monkeypatch.setattr(reader.format, "decode", lambda data: decoded.append(data) or decode(data))
    logs = LogReader(tmp_path)
    seen = set()
    for size in [*range(0, len(whole), 97), len(whole)]:
        path.write_bytes(whole[:size])
        logs.refresh()
        seen.update(problem.split(": ")[1][:21] for problem in logs.problems)
    assert decoded == payloads
    assert seen == {"a record is cut short"}
    assert (logs.timelines[0].steps, logs.problems) == ([0, 1, 2, 3, 4], [])


def test_a_follower_notices_that_the_logs_were_replaced(tmp_path):
    logs = LogReader(tmp_path)
    write_log(tmp_path, {0: HEALTHY, 1: HEALTHY})
    logs.refresh()
    shutil.rmtree(tmp_path / "diff")
    write_log(tmp_path, {0: FAULTY, 5: HEALTHY, 6: HEALTHY})
    logs.refresh()
    assert [(line.steps, line.first_fault_step) for line in logs.timelines] == [([0, 5, 6], 0)]
    assert logs.problems == []


def test_a_writer_outlives_the_deletion_of_its_folder(tmp_path):
    timeline = write_log(tmp_path, dict.fromkeys(range(3), HEALTHY))
    shutil.rmtree(tmp_path / "diff")
    timeline.write(3, FAULTY)
    assert steps_by_timeline(tmp_path) == [(False, [3])]


def test_a_write_that_runs_out_of_room_leaves_no_trace(tmp_path):
    timeline = write_log(tmp_path, {0: HEALTHY}, tensors=None)
    before = event_file(timeline).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            timeline.write(1, report(names="ab"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert event_file(timeline).read_bytes() == before
    timeline.write(2, report(names="ab"))
    assert steps_by_timeline(tmp_path) == [(False, [0, 2])]


def test_links_out_of_the_log_directory_are_reported_and_not_followed(tmp_path):
    outside = write_log(tmp_path / "outside", {0: FAULTY})
    inside = write_log(tmp_path / "logs", {0: HEALTHY})
    (tmp_path / "logs" / "linked").symlink_to(tmp_path / "outside")
    (tmp_path / "logs" / "loop").symlink_to(tmp_path / "logs")
    (inside.folder / f"z{format.FILE_SUFFIX}").symlink_to(event_file(outside))
    with pytest.warns(kd.KerasDebugWarning, match="link out of") as caught:
        assert [line.first_fault_step for line in kd.read(tmp_path / "logs")] == [None]
    assert len(caught) == 2


def test_folders_past_the_depth_limit_are_reported(tmp_path):
    write_log(tmp_path.joinpath(*"d" * 31), {0: HEALTHY})
    with pytest.raises(kd.UsageError, match="over 32 folders deep"):
        kd.read(tmp_path)
    assert len(kd.read(tmp_path / "d")) == 1
