"""`read`, the command line and a real TensorBoard on a URL."""

import json
import urllib.request

import fsspec
import numpy as np
import pytest

import kerasdebug as kd
from kerasdebug.cli.main import main
from kerasdebug.events.folders import prepare_log_dir, readable_log_dir
from kerasdebug.events.remote import mirror
from kerasdebug.events.remote.spool import finish_uploads
from tensorboard_plugin_kerasdebug.catalog import Catalog
from tests.browser import tensorboard
from tests.events.synthetic import values, write_log
from tests.remote.jobs import FAULTY, HEALTHY, eventually, run_job


def test_reading_again_fetches_only_what_is_new_and_no_tensors(url, s3, bucket_files, monkeypatch):
    monkeypatch.setattr(mirror, "CHUNK_BYTES", 20_000)
    folder = prepare_log_dir(url)
    timeline = write_log(folder, dict.fromkeys(range(40), HEALTHY), tensors=None)
    write_log(folder, {0: FAULTY})
    finish_uploads(folder)
    s3.sent = 0
    assert kd.read(url)[0].steps == list(range(40))
    assert s3.sent == sum(path.stat().st_size for path in folder.rglob("*tfevents*"))
    timeline.write(40, HEALTHY)
    finish_uploads(folder)
    s3.sent = 0
    assert kd.read(url)[0].steps == list(range(41))
    assert s3.sent < 2_000


def test_the_copy_follows_files_that_are_replaced_or_deleted(url, bucket_files):
    key = f"{url}/train/events.out.tfevents.1"
    for content in (b"a" * 100, b"b" * 200, b"c" * 200, b"c" * 10):
        bucket_files.pipe_file(key, content)
        copy = readable_log_dir(url, "") / "train/events.out.tfevents.1"
        assert copy.read_bytes() == content
    bucket_files.rm_file(key)
    with pytest.raises(kd.UsageError, match=f"{url}' is not a folder"):
        readable_log_dir(url, "")
    assert not copy.exists()


def test_no_key_is_copied_out_of_the_mirror():
    fsspec.filesystem("memory").pipe_file("/odd/logs/../events.out.tfevents.1", b"x")
    root = readable_log_dir("memory://odd/logs", "")
    assert list(root.parent.rglob("*tfevents*")) == []


def test_show_and_export_take_a_url(url, s3, tmp_path, capsys):
    run_job(url, {0: HEALTHY, 7: FAULTY})
    assert main(["show", url]) == 1
    assert "l2_norm" in capsys.readouterr().out
    assert main(["export", url, str(tmp_path / "out.npz"), "--index", "faults"]) == 0
    with np.load(tmp_path / "out.npz") as exported:
        assert any(np.array_equal(exported[key], values(3).target) for key in exported)
    s3.refuses = True
    assert main(["show", url]) == 2
    assert f"{url} can't be read: PermissionError" in capsys.readouterr().err


def test_the_dashboard_keeps_what_it_has_while_the_store_refuses(url, s3):
    run_job(url, {0: HEALTHY})
    first = Catalog("", f"far:{url}")
    eventually(lambda: first.refresh()[0])
    s3.refuses = True
    second = Catalog(url)
    eventually(lambda: "Access Denied" in second.refresh()[1][0])
    assert [entry.timeline.steps for entry in second.refresh()[0].values()] == [[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("with_tensorflow", "loader", "flag"),
    [
        (True, "rust", "--logdir={}"),
        pytest.param(True, "python", "--logdir_spec=.:{}", marks=pytest.mark.thorough),
        pytest.param(False, "python", "--logdir={}", marks=pytest.mark.thorough),
    ],
)
def test_tensorboard_follows_a_url_in_our_tab_and_its_own(url, with_tensorflow, loader, flag):
    def get(route):
        with urllib.request.urlopen(f"{server.url}data/plugin/{route}") as response:
            return response.read()

    def checks():
        body = get("kerasdebug/timelines")
        found = json.loads(body[4 : 4 + int.from_bytes(body[:4], "little")])["timelines"]
        return [each["checks"] for each in found]

    def scalars():
        runs = [run for run, tags in json.loads(get("scalars/tags")).items() if "x" in tags]
        return runs and [
            point[2] for point in json.loads(get(f"scalars/scalars?tag=x&run={runs[0]}"))
        ]

    options = {"loader": loader, "with_tensorflow": with_tensorflow}
    writer = kd.SummaryWriter(url)
    with tensorboard(flag.format(url), "--reload_interval=1", **options) as server:
        for step in range(2):
            with writer:
                writer.diff(FAULTY, step)
                writer.scalar("x", 10 + step, step)
            expected = [step + 1], [10, 11][: step + 1]
            eventually(lambda expected=expected: (checks(), scalars()) == expected)
        run = kd.read(url)[0].run.replace("+", "%2B")
        assert b"3_l2_norm" in get(f"kerasdebug/export?run={run}&step=0&index=faults")
