import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kerasdebug import UsageError
from kerasdebug.events.folders import claim_folder, prepare_log_dir


def test_a_log_dir_is_expanded_created_and_left_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert prepare_log_dir("~/my logs/журнал") == tmp_path / "my logs" / "журнал"
    assert list((tmp_path / "my logs" / "журнал").iterdir()) == []


def test_a_relative_log_dir_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert prepare_log_dir(Path("logs")) == tmp_path / "logs"
    assert prepare_log_dir(f"file://{tmp_path}/logs") == tmp_path / "logs"


@pytest.mark.parametrize(
    ("log_dir", "cause"),
    [
        ("nowhere://bucket/logs", "'nowhere', which fsspec doesn't know"),
        ("nowhere://me:secret@host/logs", "'nowhere://me@host/logs'"),
        ("memory://", "names no folder"),
        ("file", "it is a file"),
        ("file/below", "Not a directory"),
        ("x" * 300, "too long"),
        ("", "not a path"),
        ("a\0b", "not a path"),
        (None, "not a path"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_log_dir_is_refused_with_its_cause(log_dir, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=cause):
        prepare_log_dir(log_dir)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_new_run_takes_the_next_name_and_a_resumed_one_the_newest(tmp_path):
    assert claim_folder(tmp_path, "a+b", resume=True).name == "a+b"
    names = [claim_folder(tmp_path, "a+b", resume=False).name for _ in range(10)]
    assert names == [f"a+b.{number}" for number in range(2, 12)]
    assert claim_folder(tmp_path, "a+b", resume=True).name == "a+b.11"


def test_a_deleted_older_run_does_not_change_which_is_the_newest(tmp_path):
    first = claim_folder(tmp_path, "run", resume=False)
    claim_folder(tmp_path, "run", resume=False)
    first.rmdir()
    assert claim_folder(tmp_path, "run", resume=False) == claim_folder(tmp_path, "run", resume=True)


def test_jobs_that_start_at_once_get_different_folders(tmp_path):
    barrier = threading.Barrier(16)

    def claim(_):
        barrier.wait()
        return claim_folder(tmp_path / "diff", "run", resume=False)

    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(claim, range(16)))) == 16
