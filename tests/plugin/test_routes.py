"""The routes of a real TensorBoard, asked without a browser."""

import http.client
import json
from urllib.parse import urlencode, urlsplit

import fsspec
import numpy as np
import pytest

from kerasdebug.diff.records import Side
from kerasdebug.events import times
from kerasdebug.summaries.recorder import Recorder
from tensorboard_plugin_kerasdebug import routes
from tensorboard_plugin_kerasdebug.catalog import Catalog
from tests.events.synthetic import NAMES, STEP_NAMES, report, with_step, write_log
from tests.plugin.summary_logs import DEAD, log_step, write_summaries

XLA = Side("xla")


def get(server, route, **query):
    # http.client sends a path as it is given, dots and all.
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    try:
        connection.request("GET", f"/data/plugin/kerasdebug/{route}?{urlencode(query)}")
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def test_no_request_reads_outside_the_log_directory(server, logs, tmp_path):
    outside = write_log(tmp_path, {0: report(target=XLA)}).folder
    write_log(logs, {0: report(target=XLA)})
    (logs / "diff/linked").symlink_to(outside)
    assert get(server, "export", run="diff/xla", step=0)[0] == 200
    for run in (outside, f"../{outside.relative_to(logs.parent)}", "diff/linked"):
        for route in ("export", "check", "values", "history", "grid"):
            status, body = get(server, route, run=run, step=0)
            assert (status, body[:20]) == (400, b"There is no timeline")
    assert get(server, "static/index.js")[0] == 200
    for path in ("static/../plugin.py", "static/%2e%2e/plugin.py", "static//etc/passwd"):
        assert get(server, path)[0] == 404


@pytest.mark.parametrize(
    ("route", "query", "cause"),
    [
        ("check", {"step": "x"}, "step='x'"),
        ("check", {"step": "nan"}, "step='nan'"),
        ("grid", {"low": 0, "high": 9, "columns": 10**9}, "4096 columns"),
        ("grid", {"low": 5, "high": 5, "columns": 9}, "a step or more"),
        ("history", {"phase": "sideways"}, "forward, backward"),
        ("values", {"step": 0, "layer": "relu", "channel": "red"}, "channel='red'"),
        ("export", {"step": 0, "format": "pickle"}, "json, zip, npz"),
        ("export", {"step": 0, "index": "5-2"}, "'5-2'"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause(route, query, cause, server, logs):
    write_log(logs, {0: report(target=XLA)})
    get(server, "timelines")
    status, body = get(server, route, run="diff/xla", **query)
    assert status == 400
    assert cause in body.decode()


def test_a_thousand_layers_are_one_download(server, logs):
    names = [f"n{index}" for index in range(1000)]
    write_log(logs, {0: report(names=names, target=XLA, shape=(3, 2))}, tensors="-1")
    get(server, "timelines")
    nodes = json.loads(get(server, "export", run="diff/xla", step=0, index=-1)[1])
    assert [node["node"] for node in nodes if node["xla"]] == [f"{i}_n{i}" for i in range(1000)]


def test_the_routes_give_only_layers_where_they_say_layers(tmp_path):
    write_log(tmp_path, {0: with_step(report(target=XLA))})
    catalog = Catalog(str(tmp_path))
    query = {"run": "diff/xla", "step": "0", "low": "0", "high": "1", "columns": "1"}
    assert routes.timelines(catalog, {})["timelines"][0]["layers"] == len(NAMES)
    assert tuple(row["name"] for row in routes.check(catalog, query)["layers"]) == NAMES
    for asked, names in (({}, NAMES), ({"rows": "all"}, NAMES + STEP_NAMES)):
        grid = routes.grid(catalog, query | asked)
        assert tuple(row["name"] for row in grid["rows"]) == names
        assert grid["verdict"].shape == grid["value"].shape == (1, len(names))


def test_every_folder_of_a_logdir_spec_keeps_a_name_of_its_own(tmp_path):
    for folder in ("a/logs", "b/logs", "c:d"):
        write_log(tmp_path / folder, {0: report(target=XLA)})
    spec = f"{tmp_path}/a/logs,{tmp_path}/b/logs,named:{tmp_path}/c:d,far:nowhere://bucket/logs"
    entries, [problem] = Catalog("", spec).refresh()
    assert list(entries) == ["logs/diff/xla", "logs (2)/diff/xla", "named/diff/xla"]
    assert "fsspec doesn't know" in problem


def test_a_remote_directorys_summaries_are_followed(tmp_path):
    write_summaries(tmp_path, [0], findings=[DEAD])
    fsspec.filesystem("memory").put(
        f"{tmp_path}/summaries", f"/{tmp_path.name}/summaries", recursive=True
    )
    catalog = Catalog(f"memory://{tmp_path.name}")
    catalog.refresh()
    assert catalog.summaries.find("summaries").findings[0].kind == "dead_units"


def test_neither_images_nor_a_trace_count_as_a_logged_step(tmp_path):
    recorder = Recorder(tmp_path, 0.9)
    recorder.images("images", np.zeros((1, 4, 4, 3)), 0)
    log_step(recorder, 0)
    recorder.log.add(8, lambda: [times.encode(times.LayerTimes(5, 8, {"dense": 1.0}))])
    recorder.log.jobs.wait()
    assert Catalog(str(tmp_path)).summaries.find("summaries").logged == 1


def test_times_of_a_later_format_are_reported_and_the_rest_is_read(tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(times, "VERSION", 99)
        write_summaries(tmp_path, [0, 5], layer_times=times.LayerTimes(1, 2, {"dense": 1.0}))
    found, [problem] = Catalog(str(tmp_path)).summaries.refresh()
    assert (found["summaries"].logged, found["summaries"].times) == (2, None)
    assert "format 99. Upgrade" in problem
