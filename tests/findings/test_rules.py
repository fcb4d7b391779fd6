"""The health rules on a few numbers, and the reader of stored ones."""

import math

import numpy as np
import pytest
from tensorboard.compat.proto import event_pb2, summary_pb2

import kerasdebug as kd
from kerasdebug.events import layer_series, summaries
from kerasdebug.events.records import EventFile
from kerasdebug.events.summary_reader import SummaryReader
from kerasdebug.stats.health.monitor import Monitor
from kerasdebug.stats.snapshot import Numbers, Snapshot
from kerasdebug.stats.summarize import summarize
from kerasdebug.summaries.recorder import Recorder

LAYERS = ("a", "b", "c")


def around_zero(rms):
    return Numbers(100, 0 if rms else 100, 0, 0, -3 * rms, 3 * rms, 0, rms)


def snapshot(step, loss=2.0, gradients=(0.1, 0.1, 0.1), drift=0.01, rate=0.01, **measures):
    now = Snapshot(step, 0.0)
    now.scalars = {"loss/total_raw": loss, "loss/total_average": loss, "learning_rate": rate}
    for layer, gradient in zip(LAYERS, gradients, strict=True):
        now.add_tensor(f"{layer}/activations", around_zero(1))
        now.add_tensor(
            f"{layer}/kernel", around_zero(0.1 + (step * drift * 1e-3 if gradient else 0))
        )
        now.add_tensor(f"{layer}/kernel/gradients", around_zero(gradient))
        tag, steps = f"{layer}/kernel", min(step, 100)
        now.add_measures({"drift": {tag: drift * bool(steps)}, "drift_steps": {tag: steps}})
    now.add_measures({"dead": {}, **measures})
    return now


def judge(snapshots):
    monitor = Monitor()
    for each in snapshots:
        monitor = monitor.after(each)
    return [(x.kind, x.layer, x.step) for x in monitor.findings]


def steady(**options):
    return [snapshot(step, **options) for step in range(0, 500, 100)]


BIG_STEP = {f"{layer}/kernel": 1.0 + (layer == "b") for layer in LAYERS}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"dead": {"b": 0.95, "c": 1.0}}, [("dead_units", "b", 0)]),
        ({"dead": {"b": 0.8}}, []),
        ({"saturated": {"a": 0.95}}, [("saturated_units", "a", 0)]),
        ({"gradients": (1e-8, 1e-6, 0.1)}, [("vanishing_gradients", "a", 0)]),
        ({"gradients": (0.1, 1e-8, 0.1)}, []),
        ({"gradients": (1e6, 1e3, 0.1)}, [("exploding_gradients", "a", 0)]),
        ({"gradients": (1e6, 1e6, 1e6), "loss": 1e12}, []),
        ({"gradients": (0, 0, 0.1)}, [("no_gradient", "b", 0)]),
        ({"gradients": (0, 0, 0), "loss": 0.0, "drift": 0}, []),
        ({"drift": 1e-8}, [("small_updates", None, 0)]),
        ({"drift": 1e-8, "gradients": (1e-8, 1e-8, 1e-8)}, []),
        ({"update": BIG_STEP}, [("large_updates", "b", 0)]),
        ({"timing": {"waited": 9, "seconds": 10, "steps": 99}}, [("waiting_for_data", None, -99)]),
        ({"timing": {"waited": 0.09, "seconds": 0.1, "steps": 99}}, []),
    ],
)
def test_each_rule_fires_on_its_evidence_alone(options, expected):
    assert judge(steady(**options)) == expected


def test_a_cause_hides_its_effects_but_not_another_cause():
    effects = {"dead": {"b": 1.0}, "gradients": (0, 0, 0.1)}
    assert judge(steady(**effects)) == [("dead_units", "b", 0)]
    slow = {"waited": 9, "seconds": 10, "steps": 99}
    kinds = [kind for kind, *_ in judge(steady(**effects, update=BIG_STEP, timing=slow))]
    assert kinds == ["large_updates", "waiting_for_data"]


def test_an_early_finding_hides_no_cause_that_comes_much_later():
    losses = [2, 1, 0.1, 0.1, 14, 14]
    found = judge(snapshot(100 * n, x, gradients=(0, 0.1, 0.1)) for n, x in enumerate(losses))
    assert found == [("no_gradient", "a", 0), ("diverging_loss", None, 400)]


@pytest.mark.parametrize(("low", "high", "mean", "found"), [(-124, 20, -76, 0), (0, 144, 48, 1)])
def test_dark_pixels_less_their_mean_count_as_scaled(low, high, mean, found):
    now = snapshot(0)
    now.add_tensor("a/layer_inputs", Numbers(100, 0, 0, 0, low, high, mean, 30))
    assert len(judge([now])) == found


def test_a_sign_that_passes_is_no_finding_and_one_that_stays_has_its_first_step():
    steps = range(0, 400, 10)
    assert judge(snapshot(x, dead={"b": float(x < 90)}) for x in steps) == []
    assert judge(snapshot(x, dead={"b": float(x > 90)}) for x in steps) == [
        ("dead_units", "b", 100)
    ]


def test_a_run_that_learns_may_take_a_bold_step_and_saturate():
    options = {"update": BIG_STEP, "saturated": {"a": 0.95}, "gradients": (1e-8, 0.1, 0.1)}
    assert judge(snapshot(100 * n, 2 / (1 + 3 * n), **options) for n in range(5)) == []


def test_a_warm_up_may_start_with_tiny_updates():
    assert judge(snapshot(x, drift=1e-8, rate=1e-12 * x) for x in range(0, 500, 100)) == []


@pytest.mark.parametrize(
    ("losses", "steps"),
    [
        ([2, 30, 400, 5000], [100]),
        ([2, 0.05, 0.04, 2.2, 2.3], [300]),
        ([2, 0.05, 2.2, 0.05], []),
        ([0.01, 3, 2.9, 3.1], []),
        ([1e-7, 1e-9, 1e-5, 1e-4], []),
        ([-1, -5, -20, -100], []),
        ([2.3, 2.1, 14.5, 14.5], [200]),
        ([-7, -3e3, -4e4], [100]),
        ([3, -400, -500, -550], []),
    ],
)
def test_a_loss_diverges_only_if_it_goes_on_or_gives_back_what_was_learned(losses, steps):
    found = judge(snapshot(100 * n, loss) for n, loss in enumerate(losses))
    assert found == [("diverging_loss", None, step) for step in steps]


@pytest.mark.parametrize(("added", "found"), [(0.0, 1), (0.8, 0)])
def test_a_term_that_is_phased_in_may_take_back_what_was_learned(added, found):
    steps = [snapshot(100 * n, loss) for n, loss in enumerate([2, 0.05, 1.5, 1.6])]
    for now in steps[2:]:
        now.scalars["loss/add_loss_raw"] = added
    assert len(judge(steps)) == found


def findings_of_losses(losses, log_dir):
    """As a callback logs them: each in the average, and every hundredth in the file."""
    recorder, found = Recorder(log_dir, 0.9), []
    for step, loss in enumerate(map(float, losses)):
        recorder.averages["total"].add(loss)
        if step % 100 == 0:
            recorder.losses({"total": loss}, step)
            found += recorder.conclude(step)
    return [x.kind for x in found]


@pytest.mark.parametrize("seed", range(4))
def test_a_loss_that_only_jumps_with_its_labels_never_diverges(seed):
    random = np.random.default_rng(seed)
    for _ in range(10):
        size = (3000, 32)
        labels = random.lognormal(5, random.uniform(1, 3), size)
        labels *= random.random(size) < random.choice([0.01, 0.05, 1])
        learned = labels.mean() * np.minimum(np.arange(3000) / 150, 1)
        losses = np.mean((labels - learned[:, None]) ** 2, axis=1) + 0.2
        assert findings_of_losses(losses, None) == []


@pytest.mark.parametrize(
    "level",
    [lambda t: 1.02**t, lambda t: 1 + 1e6 * (t > 5), lambda t: np.where(t < 330, 0.99**t, 3)],
)
def test_a_noisy_loss_that_rises_as_a_whole_diverges(level):
    noise = np.random.default_rng(0).chisquare(32, 600) / 32
    assert findings_of_losses(level(np.arange(600)) * noise, None) == ["diverging_loss"]


def read(log_dir):
    reader = SummaryReader(log_dir)
    reader.refresh()
    return reader, reader.runs[0]


def test_a_log_without_the_extra_measures_gives_what_it_can(tmp_path):
    file = EventFile(tmp_path, ".summaries")
    tensors = {
        "b/activations": np.zeros(8),
        "b/kernel": np.ones(8),
        "b/kernel/gradients": np.zeros(8),
    }
    for step in (0, 100):
        values = [v for tag, x in tensors.items() for v in summaries.histogram(tag, summarize(x))]
        file.append(event_pb2.Event(step=step, summary=summary_pb2.Summary(value=values)))
    assert [(x.kind, x.layer) for x in kd.findings(tmp_path)] == [("dead_units", "b")]


def test_the_reader_takes_only_what_is_new_and_keeps_extremes_in_bounded_memory(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(layer_series, "MAX_COLUMNS", 8)
    recorder = Recorder(tmp_path, 0.9)

    def log(steps):
        for step in steps:
            size = {13: 1e6, 30: math.nan}.get(step, 2.0)
            recorder.activations([("z", np.array([0, size])), ("a", np.ones(2))], step, {})
            recorder.histograms(
                [("a/w/gradients", np.full(3, 3.0)), ("a/b/gradients", [0.0])], step
            )
        recorder.log.jobs.wait()

    log(range(4))
    reader, run = read(tmp_path)
    table, version = run.table, run.version
    assert (table.layers, table.first_steps) == (["z", "a"], [0, 1, 2, 3])
    expected = [[0.5, 0], [2**0.5, 1], [np.nan, (27 / 4) ** 0.5]]
    np.testing.assert_allclose(table.highs[:, 2], expected, rtol=1e-6)
    reader.refresh()
    assert (run.table, run.version) == (table, version)

    log(range(4, 50))
    reader.refresh()
    table = run.table
    assert (run.logged, table.first_steps) == (50, [0, 8, 16, 24, 32, 40, 48, 49])
    np.testing.assert_allclose(table.highs[1, :4, 0] * 2**0.5, [2, 1e6, 2, np.inf], rtol=1e-6)
    np.testing.assert_allclose(table.lows[1, :, 0], 2**0.5, rtol=1e-6)


def test_damage_is_reported_and_a_replaced_file_is_read_anew(tmp_path):
    with kd.SummaryWriter(tmp_path) as writer:
        for step, loss in enumerate([2, 1, math.nan]):
            writer.loss("total", loss, step)
    reader, run = read(tmp_path)
    assert [x.step for x in run.findings] == [2]
    (path,) = (tmp_path / "summaries").iterdir()
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    reader.refresh()
    assert (run.findings, run.logged) == ([], 2)
    with pytest.warns(kd.KerasDebugWarning, match="damaged"):
        assert kd.findings(tmp_path) == []


def test_a_folder_without_logs_is_not_taken_for_a_healthy_run(tmp_path):
    with pytest.raises(kd.UsageError, match="holds no logs"):
        kd.findings(tmp_path)
