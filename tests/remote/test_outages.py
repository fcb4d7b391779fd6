"""A store that refuses, hangs or is gone never stalls training, and nothing finished is lost."""

import os
import re
import shutil
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest

import kerasdebug as kd
from kerasdebug.events.folders import prepare_log_dir
from kerasdebug.events.remote import backlog, spool
from tests.events.synthetic import write_log
from tests.remote.jobs import FAULTY, HEALTHY, eventually, run_job

WAIT = "KERASDEBUG_UPLOAD_WAIT_SECS"


@pytest.fixture(autouse=True)
def quick_failures(monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr(backlog, "ROUND_SECS", 0.1)


def steps_in(log_dir):
    return [timeline.steps for timeline in kd.read(log_dir)]


def only_warning(caught):
    [text] = (str(each.message) for each in caught if each.category is kd.KerasDebugWarning)
    return text


def test_a_bucket_that_is_missing_or_forbidden_raises_at_the_start(
    url, s3, bucket_files, monkeypatch
):
    monkeypatch.setattr(spool, "PROBE_SECS", 600)
    with pytest.raises(kd.UsageError, match="bucket does not exist"):
        kd.SummaryWriter("s3://mistyped/logs")
    assert not bucket_files.exists("mistyped")
    s3.refuses = True
    with pytest.raises(kd.UsageError, match="Access Denied"):
        kd.SummaryWriter(url)


def test_a_bad_wait_raises_at_the_start(url, monkeypatch):
    with monkeypatch.context() as patch:  # The `url` fixture reads the variable when it ends.
        patch.setenv(WAIT, "long")
        with pytest.raises(kd.UsageError, match=f"{WAIT}='long'"):
            kd.SummaryWriter(url)


@pytest.mark.parametrize("gone_from", [0, pytest.param(2, marks=pytest.mark.thorough)])
def test_an_absent_store_warns_once_and_gets_everything_when_it_is_back(url, s3, gone_from):
    run_job(url, {0: HEALTHY})
    spool._close_all()
    with pytest.warns(kd.KerasDebugWarning) as caught:  # noqa: PT031
        if gone_from == 0:
            s3.stop()
        with kd.SummaryWriter(url) as writer:
            for step in range(4):
                if step == gone_from > 0:
                    s3.stop()
                writer.diff(FAULTY, step)
                writer.scalar("x", step, step)
    kept = re.search(rf"not reaching {url} .* kept in (\S+),", only_warning(caught))[1]
    assert steps_in(kept) == [[0, 1, 2, 3]]
    s3.start()
    eventually(lambda: "kerasdebug-upload" not in [t.name for t in threading.enumerate()])
    assert steps_in(url) == [[0], [0, 1, 2, 3]]
    assert all(kd.read(url)[1].report(step).values(3) for step in range(4))


@pytest.mark.parametrize("stuck_secs", [0, 10**6], ids=["noticed in mid-run", "at the end"])
def test_a_store_that_hangs_holds_up_neither_the_steps_nor_the_end(
    url, s3, stuck_secs, monkeypatch
):
    writer = kd.SummaryWriter(url, tensors=None)
    s3.answers.clear()
    monkeypatch.setenv(WAIT, "0.05")
    monkeypatch.setattr(backlog, "STUCK_SECS", stuck_secs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with writer:
            for step in range(50):
                writer.diff(HEALTHY, step)
            assert bool(caught) == (stuck_secs == 0)
        monkeypatch.setenv(WAIT, "1e6")
        with writer:  # It is not waited for again.
            pass
    assert "doesn't answer" in only_warning(caught)
    s3.answers.set()
    eventually(lambda: steps_in(url) == [list(range(50))])


def test_a_deleted_spool_overwrites_nothing_in_the_store(url):
    folder = prepare_log_dir(url)
    timeline = write_log(folder, {0: HEALTHY, 1: HEALTHY})
    spool.finish_uploads(folder)
    shutil.rmtree(folder)
    timeline.write(2, FAULTY)
    spool.finish_uploads(folder)
    assert steps_in(url) == [[0, 1, 2]]


def crash(url, tmp_path, setup, **environment):
    """Log in a process that ends by an exception, with no flush."""
    program = (
        "import sys, kerasdebug as kd; from tests.events.synthetic import report\n"
        f"from kerasdebug.events.remote import spool; {setup}\n"
        "log = kd.SummaryWriter(sys.argv[1])\n"
        "for step in range(3): log.diff(report(), step); log.scalar('x', step, step)\n"
        "1 / 0"
    )
    return subprocess.run(
        [sys.executable, "-c", program, url],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TMPDIR": str(tmp_path), **environment},
        capture_output=True,
        text=True,
        timeout=900,
    ).stderr


def test_a_process_that_crashes_uploads_the_rest_and_leaves_no_spool(url, s3, tmp_path):
    # A name, unlike an address, is looked up in a thread pool, and pools end early in an exit.
    by_name = f"http://localhost:{s3.port}"
    forget = "import aiohttp; aiohttp.connector._DNSCacheTable.expired = lambda *_: True"
    errors = crash(url, tmp_path, forget, FSSPEC_S3_ENDPOINT_URL=by_name)
    assert errors.endswith("ZeroDivisionError: division by zero\n")
    assert steps_in(url) == [[0, 1, 2]]
    assert list(tmp_path.iterdir()) == []


def test_a_process_whose_store_hangs_exits_and_says_where_its_logs_are(url, s3, tmp_path):
    s3.answers.clear()
    errors = crash(url, tmp_path, "spool.PROBE_SECS = 0.1", **{WAIT: "0.1"})
    [kept] = tmp_path.iterdir()
    assert f"not all logs reached {url} (it is slow, or doesn't answer). See {kept}" in errors
    assert kd.read(kept)[0].report(2).values(0) is not None


def test_an_upload_that_the_exit_itself_breaks_is_not_given_as_the_cause(
    url, s3, monkeypatch, capsys
):
    monkeypatch.setenv(WAIT, "0.05")
    folder = prepare_log_dir(url)
    s3.answers.clear()
    write_log(folder, {0: HEALTHY})
    spool._finish_all()
    s3.refuses = True
    with pytest.warns(kd.KerasDebugWarning, match="Access Denied"):  # noqa: PT031
        s3.answers.set()
        spool.spool_of(folder)._backlog.wait(600)
    waiting = spool.spool_of(folder)._backlog
    spool._close_all()
    waiting.clear()
    assert "(it is slow, or doesn't answer)" in capsys.readouterr().err
