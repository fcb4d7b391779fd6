"""A log directory that is deleted, made read-only or filled up in mid-run."""

import contextlib
import os
import shutil
import tempfile
import threading
import warnings
from pathlib import Path

import keras
import pytest

import kerasdebug as kd
from tests.events.synthetic import report, write_log
from tests.summaries.reading import Logged
from tests.training.fitting import compiled, outcome

resource = pytest.importorskip("resource")
_NOBODY = 65534


@contextlib.contextmanager
def deleted(folder):
    shutil.rmtree(folder)
    yield


@contextlib.contextmanager
def read_only(folder):
    """Root ignores permissions, so for this while the process is another user."""
    with contextlib.ExitStack() as undo:
        for path in [folder, *folder.rglob("*")]:
            undo.callback(path.chmod, path.stat().st_mode)
            path.chmod(0o555)
        if os.geteuid() == 0:
            os.seteuid(_NOBODY)
            undo.callback(os.seteuid, 0)
        yield


@contextlib.contextmanager
def full(folder):
    """A few more bytes fit, so each write is cut off in the middle."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = min(path.stat().st_size for path in folder.rglob("*tfevents*")) + 10
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def train(callbacks):
    model, x, y = compiled()
    history = model.fit(x, y, batch_size=len(x), epochs=6, verbose=0, callbacks=callbacks)
    return outcome(model, history)


def wait_for_summaries():
    for thread in threading.enumerate():
        if thread.name == "kerasdebug-writer":
            thread.join()


@pytest.fixture(scope="module")
def unwatched():
    return train([])


@pytest.mark.parametrize(
    ("mishap", "steps", "cause"),
    [
        (deleted, [2, 3, 4, 5], None),
        (read_only, [0, 1, 4, 5], "Permission denied"),
        pytest.param(full, [0, 1, 4, 5], "too large", marks=pytest.mark.thorough),
    ],
)
def test_training_is_unchanged_and_logging_goes_on_afterwards(mishap, steps, cause, unwatched):
    # Not `tmp_path`, which no other user may enter.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with contextlib.ExitStack() as bad_days, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")

            def during_epochs_2_and_3(epoch, logs):
                wait_for_summaries()
                if epoch == 2:
                    bad_days.enter_context(mishap(folder))
                if epoch == 4:
                    bad_days.close()

            callbacks = [
                kd.DiffCallback(folder, target="eager+mixed_float16", every_steps=1),
                kd.SummaryCallback(folder, every_steps=1),
                keras.callbacks.LambdaCallback(on_epoch_begin=during_epochs_2_and_3),
            ]
            assert train(callbacks) == unwatched
        said = [str(each.message) for each in caught if each.category is kd.KerasDebugWarning]
        assert [cause in text for text in said] == ([True, True] if cause else [])
        [timeline] = kd.read(folder)
        assert timeline.steps == [*steps, 6]
        assert all(timeline.report(step).values(0) for step in timeline.steps)
        assert list(Logged(folder / "summaries")["loss/total_raw"]) == steps


def test_a_job_whose_folder_was_deleted_never_writes_into_a_new_jobs_files(tmp_path):
    old = write_log(tmp_path, {0: report(), 1: report()})
    shutil.rmtree(tmp_path / "diff")
    new = write_log(tmp_path, {0: report(names="ab")})
    for step in (1, 2):
        old.write(50 + step, report({"relu": "wrong"}))
        new.write(step, report(names="ab"))
    [timeline] = kd.read(tmp_path)
    assert timeline.steps == [0, 1, 2, 51, 52]
    assert [len(timeline.report(step).layers) for step in timeline.steps] == [2, 2, 2, 5, 5]
