"""The hooks leave a session as it would have been."""

import errno
import os
import runpy
import sys
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import kerasdebug as kd
from kerasdebug.events.records import EventFile
from kerasdebug.hooks import DiffHook, SummaryHook
from tests.hooks.training import STEPS, assert_identical, classifier, dropout, new_graph, train
from tests.summaries.reading import Logged


def both(folder, every_steps=2):
    return [SummaryHook(folder, every_steps=every_steps), DiffHook(folder, every_steps=every_steps)]


@pytest.mark.parametrize("resource", [True, False], ids=["resource", "reference"])
@pytest.mark.parametrize("kind", ["feed", "dataset", "queue"])
def test_no_batch_is_eaten_and_the_final_variables_are_identical(tmp_path, kind, resource):
    def run(hooks):
        with new_graph():
            model = classifier(kind, resource, dropout)

            def runs_that_do_not_train(session, step):
                assert session.run(model.step) == step
                session.run(model.rate)

            return train(model, hooks, before_step=runs_that_do_not_train)

    assert_identical(run(both(tmp_path)), run([]))
    (timeline,) = kd.read(tmp_path)
    assert list(timeline.steps) == [0, 2, 4, STEPS]
    assert all(timeline.report(step).ok for step in timeline.steps)
    assert list(Logged(tmp_path / "summaries")["hidden/kernel/gradients"]) == [0, 2, 4]


def test_checkpoints_restore_both_ways_and_the_timeline_continues(tmp_path):
    def run(hooks, steps):
        with new_graph():
            model = classifier()
            tf.summary.scalar("their_own", model.rate)
            options = {"checkpoint_dir": str(tmp_path), "save_summaries_steps": 1}
            return train(model, hooks, steps, **options)

    hooks = both(tmp_path, every_steps=1)
    run(hooks, [0, 1])
    run([], [2, 3])
    final = run(hooks, [4, 5])
    with new_graph():
        assert_identical(final, train(classifier(), []))
    (timeline,) = kd.read(tmp_path)
    assert list(timeline.steps) == [0, 1, 2, 4, 5, 6]
    assert list(Logged(tmp_path / "summaries")["loss/total_raw"]) == [0, 1, 4, 5]
    events = (x for file in tmp_path.glob("events*") for x in tf.train.summary_iterator(str(file)))
    assert "their_own" in {value.tag for event in events for value in event.summary.value}


def test_a_worker_writes_nothing(tmp_path):
    with new_graph():
        model = classifier()
        # With no chief to wait for, this worker initializes the variables itself.
        scaffold = tf.train.Scaffold(
            local_init_op=tf.global_variables_initializer(),
            ready_for_local_init_op=tf.constant([], tf.string),
        )
        final = train(model, both(tmp_path / "logs"), is_chief=False, scaffold=scaffold)
    assert final["global_step"] == STEPS
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("hook", [SummaryHook, DiffHook])
def test_a_graph_with_no_global_step_is_told_what_to_add(tmp_path, hook):
    with new_graph(), pytest.raises(kd.UsageError, match="get_or_create_global_step"):
        tf.train.MonitoredTrainingSession(hooks=[hook(tmp_path)])


def test_a_global_step_that_never_advances_is_mentioned(tmp_path):
    with new_graph():
        model = classifier(update=lambda loss, _: tf.train.AdamOptimizer().minimize(loss))
        with pytest.warns(kd.KerasDebugWarning, match="global step stays at 0"):
            train(model, [SummaryHook(tmp_path)], [0] * 101)


def test_evaluating_and_setting_weights_are_not_training(tmp_path):
    with new_graph():
        model = classifier()
        weight = tf.trainable_variables()[0]
        model.train_op = [model.loss, weight.assign(weight * 0.5)]
        with pytest.warns(kd.KerasDebugWarning, match="no run updated a trainable variable"):
            train(model, both(tmp_path), [0])
    assert not list(tmp_path.iterdir())


def test_a_full_disk_gives_one_warning_per_hook_and_training_goes_on(tmp_path, monkeypatch):
    def append(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(EventFile, "append", append)
    with new_graph(), pytest.warns(kd.KerasDebugWarning, match="No space left") as caught:
        assert train(classifier(), both(tmp_path))["global_step"] == STEPS
    assert sum(x.category is kd.KerasDebugWarning for x in caught) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda log, m: DiffHook(log, target="gpu:7"), "no device 'gpu:7'"),
        (lambda log, m: DiffHook(log, target="jax"), "can't run on 'jax'"),
        (lambda log, m: DiffHook(log, target="cpu+eager"), "nothing to compare"),
        (lambda log, m: DiffHook(log, keep_float32="hiden"), "Nearest names: hidden/"),
        (lambda log, m: SummaryHook(log, every_steps=1, save_summaries_secs=1), "only one of"),
        (lambda log, m: SummaryHook(log, loss=0.5), "loss= takes numeric tensors"),
        (lambda log, m: SummaryHook(log, grads_and_vars=[m.loss]), "pairs"),
        (lambda log, m: SummaryHook(log, activations=tf.random.normal([2])), "doesn't compute"),
    ],
)
def test_a_bad_argument_raises_before_the_first_step(tmp_path, make, message):
    class NoStep(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            pytest.fail("A step ran.")

    with new_graph():
        model = classifier()
        with pytest.raises(kd.UsageError, match=message):
            train(model, [NoStep(), make(tmp_path, model)])


def test_the_example_runs_without_a_download(tmp_path, monkeypatch, capsys):
    arguments = ["--data=digits", "--steps=2", "--batch-size=4", f"--log-dir={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["example", *arguments])
    example = Path(__file__).parents[2] / "examples/cifar10_session.py"
    runpy.run_path(str(example), run_name="__main__")
    closing = capsys.readouterr().out.partition("no fault in 26 layers")[2]
    assert "Gradients and updates were not compared" in closing
    layers = ("conv1", "conv2", "local3", "local4", "softmax_linear")
    tags = Logged(tmp_path / "summaries").tags
    assert {x for x in tags if x.endswith("/sparsity")} == {f"{x}/sparsity" for x in layers}
    assert {"images", "input/batches/fill", "loss/local3/weight_loss_average"} <= tags
