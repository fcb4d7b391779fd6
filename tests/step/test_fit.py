"""`DiffCallback` checks the whole step by default, and training stays bit-identical."""

import collections

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import kerasdebug as kd
from kerasdebug.capture.backend import load_backend
from tests import zoo
from tests.step.models import CLASSES, X, Y, compiled, head, off_loss
from tests.step.test_true_values import OPTIMIZERS, TARGET
from tests.support import BACKEND, TRACED, names, only_on, policy, row
from tests.training.fitting import fit, outcome

pytestmark = pytest.mark.every_backend


def reports(log_dir):
    (timeline,) = kd.read(log_dir)
    return [timeline.report(step) for step in timeline.steps]


def watch(log_dir, **options):
    return kd.DiffCallback(log_dir, **{"target": TARGET, "every_steps": 1, **options})


class Counts(keras.metrics.Metric):
    """It keeps state in plain Python too."""

    def __init__(self):
        super().__init__(name="counts")
        self.shapes, self.total = collections.deque(), self.add_variable((), "zeros")

    def update_state(self, y, predictions, sample_weight=None):
        self.shapes.append(len(predictions.shape))
        self.total.assign_add(ops.sum(ops.cast(predictions, "float32") ** 2))

    def result(self):
        return self.total.value


class NoisySGD(optimizers.SGD):
    def __init__(self):
        super().__init__(0.01)
        self.seeds = keras.random.SeedGenerator(5)

    def update_step(self, gradient, variable, learning_rate):
        noise = keras.random.normal(variable.shape, seed=self.seeds)
        super().update_step(gradient + noise, variable, learning_rate)


@pytest.mark.parametrize("setting", ["accumulation", "ema", "dynamic scale", "shared slot"])
def test_weights_slots_and_metrics_train_to_the_same_bits(setting, tmp_path):
    def train(callbacks):
        keras.utils.set_random_seed(0)
        metrics = [Counts(), keras.metrics.F1Score("macro"), "accuracy"]
        stack = (
            layers.Dense(4, use_bias=False),
            layers.BatchNormalization(),
            head(activation="softmax"),
        )
        model = compiled(
            *stack,
            optimizer=OPTIMIZERS[setting](),
            loss="categorical_crossentropy",
            metrics=metrics,
        )
        weights = {0: 1.0, 1: 2.0, 2: 0.5}
        history = model.fit(X, np.eye(3)[CLASSES], 8, 2, 0, callbacks, class_weight=weights)
        return outcome(model, history), metrics[0].shapes

    assert train([watch(tmp_path)]) == train([])
    for report in reports(tmp_path):
        report.assert_ok(strict=True)
        parts = collections.Counter(each.part for each in report.step_rows)
        assert parts == {"state": 2, "loss": 1, "update": 5, "metric": 3}


def test_an_optimizer_that_draws_gets_the_same_draws_and_keeps_its_own(tmp_path):
    def train(callbacks):
        model = compiled(optimizer=NoisySGD(), run_eagerly=True)
        return outcome(model, model.fit(X, Y, 16, 3, 0, callbacks, shuffle=False))["variables"]

    if BACKEND == "jax":
        pytest.skip("JAX's fit doesn't carry an optimizer's seeds from step to step")
    assert train([watch(tmp_path)]) == train([])
    assert {row(x, "update:head/kernel").verdict for x in reports(tmp_path)} == {"ok"}


@only_on("tensorflow", "jax")
def test_later_checks_compile_nothing_until_a_setting_changes(tmp_path, monkeypatch):
    backend, steps = load_backend(), []
    model = compiled(optimizer=optimizers.LossScaleOptimizer(optimizers.Adam()), metrics=["mae"])
    compile_pass, now = backend.compile, [0]

    def next_step(epoch, logs):
        now[0] += 1
        model.optimizer.inner_optimizer.beta_1 = 0.9 if epoch < 1 else 0.5

    monkeypatch.setattr(backend, "compile", lambda *x: steps.append(now[0]) or compile_pass(*x))
    change = keras.callbacks.LambdaCallback(on_epoch_end=next_step)
    model.fit(X, Y, 16, 4, 0, [watch(tmp_path), change])
    assert [step for step in steps if step] == [2]
    assert all(report.ok for report in reports(tmp_path))


def test_bfloat16_weights_that_learn_nothing_are_reported(tmp_path, capsys):
    with policy("bfloat16"):
        model = compiled(optimizer=optimizers.SGD(1e-4))
    model.fit(X, Y, 16, 1, 0, [kd.DiffCallback(tmp_path)])
    assert "step 0: update:hidden/kernel is mostly lost" in capsys.readouterr().out


@pytest.mark.parametrize("build", [zoo.gan, zoo.custom_step])
def test_the_updates_of_a_custom_step_are_checked_and_the_rest_is_named(build, tmp_path):
    assert fit([watch(tmp_path, every_steps=3)], build) == fit([], build)
    model = build()[0]
    for report in reports(tmp_path):
        assert [x.verdict for x in report.rows if x.part == "update"] == ["ok"] * len(
            model.trainable_weights
        )
        assert "Of the custom train_step, the loss" in " ".join(report.not_compared)


@only_on("tensorflow", "jax")
@pytest.mark.parametrize(
    ("options", "steps"), [({"loss": off_loss}, 1), ({"metrics": [off_loss]}, 3)]
)
def test_a_loss_stops_training_and_a_metric_never_does(options, steps, tmp_path):
    history = compiled(**options).fit(
        X, Y, 16, 3, 0, [watch(tmp_path, target=TRACED, stop_on_fault=True)]
    )
    assert names(reports(tmp_path)[0].faults)[0].endswith(":off_loss")
    assert len(history.epoch) == steps


@pytest.mark.parametrize(
    ("options", "reason"), [({"training": False}, "inference mode"), ({"data": X}, "no labels")]
)
def test_a_check_without_a_step_says_why(options, reason, tmp_path):
    compiled().fit(X, Y, 16, 1, 0, [watch(tmp_path, **options)])
    report = reports(tmp_path)[0]
    assert not report.step_rows
    assert reason in report.not_compared[1]
