"""Jobs that are killed, that start at once, and that are read while they write."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import kerasdebug as kd
from kerasdebug.diff.render import as_json
from kerasdebug.events.appending import append_all
from kerasdebug.events.timeline import LogReader
from tests.events.synthetic import event_file, values, write_log
from tests.faults import jobs
from tests.summaries.reading import Logged

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and flock")


def start(kind, log_dir):
    command = [sys.executable, "-m", "tests.faults.jobs", kind, log_dir]
    return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])


def scalars(folder):
    return {step: float(value) for step, value in Logged(folder)["x"].items()}


def test_kill_9_at_50_moments_loses_nothing_that_was_finished(tmp_path):
    with start("killed", tmp_path) as job:
        finished = [int(line) for line in job.stdout]
    assert job.returncode == 0
    assert 10 < len({step // 100 for step in finished}) <= jobs.KILLS  # Some died in their first.
    [timeline] = kd.read(tmp_path)
    assert set(finished) <= set(timeline.steps)
    for step in timeline.steps:
        assert as_json(timeline.report(step)) == as_json(jobs.REPORTS[step % 7 == 3])
        found, why = timeline.report(step).values(0), timeline.report(step).why_no_values(0)
        assert found is not None or "room" in why
    np.testing.assert_array_equal(timeline.report(3).values(3).target, values(3).target)
    assert timeline.report(finished[-1]).values(0) is not None
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.npz")) <= jobs.MAX_BYTES
    assert {step: step for step in finished}.items() <= scalars(tmp_path / "summaries").items()


def test_jobs_that_start_at_once_keep_apart_and_a_reader_sees_only_whole_checks(tmp_path):
    logs = LogReader(tmp_path)
    with start("together", tmp_path) as job:
        for _ in job.stdout:
            logs.refresh()
            assert logs.problems == []
            for line in logs.timelines:
                assert line.steps == list(range(len(line.steps)))
                assert line.report(line.steps[-1]).ok == (line.steps[-1] % 7 != 3)
    assert job.returncode == 0
    assert [line.steps for line in kd.read(tmp_path)] == [list(range(jobs.STEPS))] * jobs.JOBS
    found = sorted([*scalars(folder).values()] for folder in tmp_path.glob("summaries*"))
    assert found == [[1000 * n + step for step in range(jobs.STEPS)] for n in range(jobs.JOBS)]


def test_a_write_that_is_under_way_is_no_damage_until_its_writer_is_gone(tmp_path):
    path = event_file(write_log(tmp_path, dict.fromkeys(range(3), jobs.REPORTS[0])))
    whole = path.read_bytes()
    path.write_bytes(whole[:-200])
    is_halfway, may_end = threading.Event(), threading.Event()

    def half_of_the_rest():
        yield whole[-200:-100]
        is_halfway.set()
        may_end.wait()

    writer = threading.Thread(target=append_all, args=(path, half_of_the_rest()), daemon=True)
    writer.start()
    is_halfway.wait()
    logs = LogReader(tmp_path)
    logs.refresh()
    assert (logs.timelines[0].steps, logs.problems) == ([0, 1], [])
    may_end.set()
    writer.join()
    logs.refresh()
    assert "cut short" in logs.problems[0]
