"""Both callbacks under each way to distribute training. `jobs.py` has the scenes."""

import re

import numpy as np
import pytest

import kerasdebug as kd
from tests.distributed.cluster import RATE, X, looks_at
from tests.summaries.reading import Logged, assert_histogram

TAGS = ["a/kernel", "a/bias", "b/kernel", "b/bias"]


@looks_at("healthy", "normalized", "own_step", "scaled", "groups")
def test_every_copy_of_every_variable_is_unchanged_and_there_is_no_alarm(scene):
    scene.assert_untroubled()
    for result in scene.results:
        np.testing.assert_equal(result["watched"], result["plain"])
    assert kd.findings(scene.logs) == []


@looks_at("healthy")
def test_activations_cover_the_global_batch(scene):
    logged = Logged(scene.logs / "summaries")
    for step, rows in enumerate(scene.batches):
        kernel, bias = map(np.array, scene.chief["weights"][step][:2])
        expected = np.maximum(X[rows] @ kernel + bias, 0)
        assert_histogram(logged, "a/activations", step, expected)
        assert logged["a/sparsity"][step] == pytest.approx(np.mean(expected == 0))


@looks_at("healthy", "own_step", "scaled")
def test_gradients_are_those_that_moved_the_weights(scene):
    logged, weights = Logged(scene.logs / "summaries"), scene.chief["weights"]
    for step in range(len(weights) - 1):
        ends = zip(TAGS, *([*x[:2], *x[-2:]] for x in weights[step : step + 2]), strict=True)
        for tag, before, after in ends:
            gradient = (np.array(before) - np.array(after)) / RATE
            if np.abs(gradient).max() > 1e-4:  # A bias before a normalization has only noise.
                assert_histogram(logged, f"{tag}/gradients", step, gradient, rtol=1e-3)


@looks_at("healthy")
def test_losses_are_those_of_the_global_batch(scene):
    logged = Logged(scene.logs / "summaries")
    raw, running = logged["loss/total_raw"], scene.chief["losses"]
    assert [raw[0], raw[1]] == pytest.approx([running[0], 2 * running[1] - running[0]], rel=1e-5)
    for step in raw:
        penalty = 0.01 * np.sum(np.square(scene.chief["weights"][step][0]))
        assert logged["loss/regularizers_raw"][step] == pytest.approx(penalty, rel=1e-5)
        assert logged["loss/output_raw"][step] == pytest.approx(raw[step] - penalty, rel=1e-5)
        weights = 0.9 ** np.arange(step, -1, -1)
        average = np.average([raw[at] for at in range(step + 1)], weights=weights)
        assert logged["loss/total_average"][step] == pytest.approx(average, rel=1e-5)


@looks_at("normalized", "own_step", "scaled")
def test_each_device_has_a_timeline_of_its_own_share(scene):
    timelines = kd.read(scene.logs)
    assert len({str(line.target) for line in timelines}) == scene.devices
    reports = [line.report(0) for line in timelines]
    assert all(report.ok and report.layers[0].backward for report in reports)
    copies = 2 if scene.engine == "model_parallel" else 1
    assert sum(report.layers[0].shape[0] for report in reports) == 8 * copies
    assert len(scene.chief["said"]) == 2
    covered = rf"checks on each of {scene.devices} devices, nor in .* or \d updates\. Inference"
    assert re.search(covered, scene.chief["said"][1])


@looks_at("bad_device")
def test_one_bad_device_is_named_and_every_worker_stops(scene):
    scene.assert_untroubled()
    _, fault, closing = scene.chief["said"]
    assert f"step 0: planted computes something else on {scene.last_device}:" in fault
    assert f"Faults were on {scene.last_device}, and none on {scene.devices - 1} other" in closing
    assert all(result["steps"] == 1 for result in scene.results)

    timelines = kd.read(scene.logs)
    (bad,) = (line for line in timelines if line.first_fault_step is not None)
    (finding,) = kd.findings(scene.logs)
    assert (len(timelines), finding.layer, finding.run) == (scene.devices, "planted", bad.run)
    if scene.engine == "workers":
        assert "(worker 1)" in finding.message
    else:
        assert f"suspect {scene.last_device} itself" in finding.message
    values = bad.report(0).values(bad.report(0).culprit.index)
    np.testing.assert_allclose(values.target, 1.5 * values.inputs[0], rtol=1e-6)


@looks_at("bad_share")
def test_a_device_is_not_blamed_for_its_examples(scene):
    found = [finding for finding in kd.findings(scene.logs) if finding.layer == "planted"]
    assert found
    for finding in found:
        assert "suspect" not in finding.message
    if scene.engine != "workers":
        assert "A second device does the same with these examples." in found[0].message


@looks_at("one_device")
def test_a_device_word_means_that_device_alone_on_the_whole_batch(scene):
    (timeline,) = kd.read(scene.logs)
    assert "+cpu:1+" in str(timeline.target)
    assert (timeline.report(0).layers[0].shape[0], timeline.first_fault_step) == (8, None)


@looks_at("drift", "drift_in_diff")
def test_a_replica_that_has_drifted_is_told_once(scene):
    scene.assert_untroubled()
    (finding,) = kd.findings(scene.logs)
    step = len(scene.batches) if scene.name == "drift" else 0
    assert (finding.kind, finding.layer, finding.step) == ("replica_drift", "a", step)
    assert scene.last_device in finding.evidence
    assert [x for x in scene.chief["said"] if "drifted" in x] == [f"kerasdebug: {finding}"]


@looks_at("nan_in_last_share")
def test_a_nan_is_traced_to_the_share_that_brought_it(scene):
    (finding,) = kd.findings(scene.logs)
    assert (finding.kind, finding.step) == ("nan_input", 1)
    words = ["example 3 ", "worker 1's share"] if scene.engine == "workers" else ["example 7 "]
    assert all(word in finding.evidence for word in words)


@looks_at("nan_gradient")
def test_a_nan_gradient_in_one_share_is_traced_to_its_layer(scene):
    scene.assert_untroubled()
    (finding,) = kd.findings(scene.logs)
    assert (finding.kind, finding.layer, finding.step) == ("nan_gradient", "planted", 1)


@looks_at("empty_share")
def test_a_nan_from_a_replica_without_examples_comes_with_its_remedy(scene):
    (finding,) = kd.findings(scene.logs)
    assert "drop_remainder=True" in finding.advice


@looks_at("synchronized")
def test_synchronized_normalization_is_said_to_be_inexact(scene):
    (warning,) = scene.chief["warnings"]
    assert warning.startswith("norm is synchronized")


@looks_at("by_time")
def test_workers_follow_the_chiefs_cadence_and_only_the_chief_writes_or_prints(scene):
    assert [(x["error"], x["epochs"]) for x in scene.results] == [(None, 4)] * 2
    sizes = Logged(scene.logs / "timed/summaries")["a/activations/statistics"]
    assert 2 <= len(sizes) < 12
    assert all(row[0] == 2 * [8, 8, 3][step % 3] for step, row in sizes.items())
    assert [path.name for path in scene.folder.glob("*-1") if path.is_dir()] == []
    assert scene.results[1]["said"] == []


@looks_at("by_time")
def test_a_failure_on_one_worker_is_one_warning_and_logs_no_half_batch(scene):
    (warning,) = scene.chief["warnings"]
    assert "on worker 1: RuntimeError: planted" in warning
    logged = Logged(scene.logs / "failing/summaries")
    assert "a/activations" not in logged.tags
    assert len(logged["loss/total_average"]) == 12


@looks_at("bad_arguments")
def test_a_bad_argument_on_one_worker_raises_on_both(scene):
    ours, theirs = (result["errors"] for result in scene.results)
    for at, words in enumerate(["Cannot write to log_dir", "matches no layer", "losses is False"]):
        assert words in ours[at]
        assert words in theirs[at]
    assert "No Lonely began on worker 1" in ours[3]
    assert [result["epochs"] for result in scene.results] == [1, 1]


@looks_at("own_names")
def test_layers_are_matched_by_order_where_the_workers_names_differ(scene):
    scene.assert_untroubled()
    assert Logged(scene.logs / "summaries")["dense_0/activations/statistics"][0][0] == 16


@looks_at("profiled")
def test_no_worker_logs_while_the_chief_records_a_trace(scene):
    scene.assert_untroubled()
    assert list(Logged(scene.logs / "summaries")["a/activations"]) == [0, 1, 4, 5]
    assert "steps 2 to 3 are in the Profile tab" in scene.chief["said"][0]


@looks_at("death", "plain_death")
def test_when_a_worker_dies_the_chief_gets_tensorflows_own_error_and_exits(scene):
    (chief,) = scene.results
    assert chief["error"].startswith(("UnavailableError", "CancelledError", "AbortedError"))
    assert chief["steps begun"] == 5  # The worker died as the fifth began.


@looks_at("death")
def test_when_a_worker_dies_all_that_the_chief_had_finished_is_readable(scene):
    timelines = kd.read(scene.logs)
    assert [line.steps for line in timelines] == [[0, 2], [0, 2]]
    assert all(line.report(2).ok and not line.problems for line in timelines)
    logged = Logged(scene.logs / "summaries")
    for tag in ("a/activations", "a/kernel/gradients", "loss/total_average"):
        assert list(logged[tag]) == [0, 1, 2, 3]
