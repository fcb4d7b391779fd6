"""What reaches the store, under which names, and at what cost."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest

import kerasdebug as kd
from kerasdebug.diff.render import as_json
from kerasdebug.events.folders import prepare_log_dir
from kerasdebug.events.remote import spool
from kerasdebug.events.remote.spool import finish_uploads
from tests.events.synthetic import values, write_log, writer
from tests.remote.jobs import FAULTY, HEALTHY, new_spool, run_job
from tests.summaries.reading import Logged


def test_a_remote_log_reads_back_like_a_local_one(url, tmp_path):
    reports = {0: HEALTHY, 5: FAULTY}
    run_job(url, reports)
    write_log(tmp_path, reports)
    [remote], [local] = kd.read(Path(url)), kd.read(tmp_path)
    assert (remote.run, remote.steps) == (local.run, local.steps)
    assert as_json(remote.report(5)) == as_json(local.report(5))
    np.testing.assert_array_equal(remote.report(5).values(3).target, values(3).target)


@pytest.mark.parametrize("other", ["memory://logs/run", "local://{}/new/logs"])
def test_other_protocols_work_too_with_or_without_real_folders(other, tmp_path):
    other = other.format(tmp_path)
    run_job(other, {0: HEALTHY})
    run_job(other, {1: FAULTY})
    [timeline] = kd.read(other)
    assert timeline.steps == [0, 1]
    assert timeline.report(1).values(3).example is None


def test_a_resumed_job_continues_the_newest_run_and_keeps_what_it_supersedes(url):
    run_job(url, {0: FAULTY})
    run_job(url, {0: HEALTHY, 10: HEALTHY, 20: FAULTY})
    run_job(url, {15: HEALTHY, 20: HEALTHY})
    lines = kd.read(url)
    assert [(line.run[-2:], line.steps) for line in lines] == [
        ("16", [0]),
        (".2", [0, 10, 15, 20]),
        (".2", [20]),
    ]
    assert lines[2].report(20).values(3).example is None


@pytest.mark.parametrize("first_step", [0, pytest.param(100, marks=pytest.mark.thorough)])
def test_jobs_that_start_at_once_overwrite_nothing(url, first_step):
    run_job(url, {0: HEALTHY}, tensors=None)
    folders, barrier = [new_spool(url) for _ in range(3)], threading.Barrier(3)

    def job(number):
        barrier.wait()
        write_log(folders[number], {first_step: HEALTHY, 200 + number: FAULTY}, tensors="3")
        finish_uploads(folders[number])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))
    lines = kd.read(url)
    steps = sorted(step for line in lines for step in line.steps)
    assert steps == [0, *[first_step] * 3, 200, 201, 202]
    assert len({line.run for line in lines}) == (1 if first_step else 4)
    assert all(line.report(line.steps[-1]).values(3) for line in lines if line.steps != [0])


def test_traffic_grows_with_the_run_and_each_object_stands_alone(
    url, s3, bucket_files, tmp_path, monkeypatch
):
    monkeypatch.setattr(spool, "FILE_BYTES", 8_000)
    folder = prepare_log_dir(url)
    timeline, traffic = writer(folder, tensors=None), []
    for step in range(30):
        timeline.write(step, HEALTHY)
        finish_uploads(folder)
        traffic.append(s3.received)
    # Uploading one growing file again and again would make the second half cost three times more.
    assert traffic[29] - traffic[14] < 1.5 * traffic[14]
    assert kd.read(url)[0].steps == list(range(30))
    keys = [key for key in bucket_files.find(url) if "tfevents" in key]
    bucket_files.get_file(keys[-2], str(tmp_path / Path(keys[-2]).name))
    assert 15 < kd.read(tmp_path)[0].steps[0] < 29


def test_an_old_file_is_ended_too_and_findings_span_the_files(
    url, bucket_files, tmp_path, monkeypatch
):
    monkeypatch.setattr(spool, "FILE_SECS", 0)
    for log_dir in (url, tmp_path):
        with kd.SummaryWriter(log_dir) as summaries:
            for step, loss in enumerate([1.0, 0.9, np.nan]):
                summaries.loss("total", loss, step)
    assert sum("tfevents" in key for key in bucket_files.find(url)) >= 3
    assert kd.findings(url) == kd.findings(tmp_path)
    assert [finding.step for finding in kd.findings(url)] == [2]


def test_max_bytes_holds_in_the_store_across_jobs_and_the_spool_keeps_no_tensors(url, bucket_files):
    run_job(url, {0: FAULTY, 1: HEALTHY, 2: HEALTHY}, max_bytes=30_000)
    run_job(url, dict.fromkeys(range(3, 6), HEALTHY), max_bytes=30_000)
    sizes = bucket_files.du(url, total=False)
    assert 20_000 < sum(size for key, size in sizes.items() if key.endswith(".npz")) <= 30_000
    [timeline] = kd.read(url)
    assert timeline.report(0).values(3).example is None
    assert "made room" in timeline.report(1).why_no_values(0)
    assert timeline.report(5).values(0) is not None
    assert not list(prepare_log_dir(url).rglob("*.npz"))


def test_a_file_that_another_library_puts_in_the_spool_is_uploaded(url, bucket_files):
    folder = prepare_log_dir(url)
    (folder / "plugins").mkdir()
    (folder / "plugins" / "trace.pb").write_bytes(b"trace")
    finish_uploads(folder)
    assert bucket_files.cat_file(f"{url}/plugins/trace.pb") == b"trace"


def test_fit_and_a_session_write_to_the_store(url, bucket_files, tmp_path, capsys):
    from kerasdebug.hooks import DiffHook, SummaryHook
    from tests.hooks.training import STEPS, classifier, new_graph, train
    from tests.training.fitting import fit

    ours = [
        kd.DiffCallback(url, target="eager+mixed_float16", every_steps=2),
        kd.SummaryCallback(url),
    ]
    assert fit(ours) == fit([])
    assert f"tensorboard --logdir '{url}'" in capsys.readouterr().out
    with new_graph():
        train(classifier(), [SummaryHook(url, every_steps=2), DiffHook(url, every_steps=2)])
    assert sorted(line.steps for line in kd.read(url)) == [[0, 2, 4, STEPS], [0, 2, 4, 6]]
    bucket_files.get(url, str(tmp_path / "copy"), recursive=True)
    assert list(Logged(tmp_path / "copy/summaries")["loss/total_raw"]) == [0]
    assert list(Logged(tmp_path / "copy/summaries.2")["hidden/kernel/gradients"]) == [0, 2, 4]


def test_a_missing_driver_names_its_install_command(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules[fsspec.get_filesystem_class.__module__]._registry, "s3")
    for opens in (kd.SummaryWriter, kd.read):
        with pytest.raises(kd.UsageError, match="pip install s3fs"):
            opens(url)


def test_local_logs_import_no_fsspec(tmp_path):
    program = (
        "import sys, kerasdebug as kd; from tests.events.synthetic import report, write_log\n"
        "from kerasdebug.events.folders import prepare_log_dir\n"
        "write_log(prepare_log_dir(sys.argv[1]), {0: report()})\n"
        "assert kd.read(sys.argv[1])[0].report(0).values(0) and 'fsspec' not in sys.modules"
    )
    command = [sys.executable, "-c", program, tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
