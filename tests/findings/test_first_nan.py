"""The first NaN is traced to where it was planted, at a step that isn't logged."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from benchmarks.findings import BATCH, HALF, VALUES, Apply, Run, X, dense, norm, root, spoilt, stack
from tests import zoo
from tests.support import BACKEND, needs_groups, to_numpy
from tests.training.fitting import outcome

every_backend = pytest.mark.every_backend
# Older Keras fetches TensorFlow's batches inside its graph, and a tiny model can't pay to see them.
_IS_OLD = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)
DEFAULT = {"replay_bytes": 10**7} if _IS_OLD and BACKEND == "tensorflow" else {}


@pytest.fixture(autouse=True)
def seed():
    keras.utils.set_random_seed(0)


def only_finding(run, log_dir, steps=12, **options):
    run.train(log_dir, steps, **{**DEFAULT, **options})
    (finding,) = kd.findings(log_dir)
    return finding


@every_backend
def test_a_nan_in_the_data_is_told_once_with_its_example(tmp_path, capsys):
    run = Run(stack(dense("a")), "sgd", x=spoilt(X, np.nan, step=7, example=21, at=9))
    finding = only_finding(run, tmp_path, callbacks=[keras.callbacks.TerminateOnNaN()])
    assert (finding.kind, finding.step, finding.run) == ("nan_input", 7, "summaries")
    assert "example 21 of this batch has NaN in its input, at index [9]" in finding.message
    assert capsys.readouterr().out.count(f"kerasdebug: step 7: {finding.message}") == 1


@pytest.mark.skipif(
    "raise_error" not in inspect.signature(keras.callbacks.TerminateOnNaN).parameters,
    reason="needs a newer Keras",
)
def test_a_bad_label_is_found_before_another_callback_raises(tmp_path):
    run = Run(stack(dense("a")), "sgd", "mse", y=spoilt(VALUES, np.inf, step=4, example=2))
    with pytest.raises(RuntimeError, match="NaN or Inf loss"):
        run.train(tmp_path, 8, [keras.callbacks.TerminateOnNaN(raise_error=True)], **DEFAULT)
    (finding,) = kd.findings(tmp_path)
    assert (finding.kind, finding.step) == ("nan_labels", 4)
    assert "example 2 of this batch has Inf in its labels" in finding.message


def test_a_log_of_zero_is_blamed_and_not_the_filled_values_or_the_mask_before_it(tmp_path):
    fill = Apply(lambda x: ops.where(ops.isnan(x), 1.0, x), "fill")
    mask = Apply(lambda x: ops.where(x > 3, -np.inf, x), "mask")
    model = stack(fill, mask, Apply(ops.abs, "abs"), Apply(lambda x: ops.minimum(x, 3), "clip"))
    model = stack(*model.layers[:-1], Apply(ops.log, "log"), dense("a"))
    x = spoilt(np.where(X < -2, np.nan, X), 0, step=6)
    finding = only_finding(Run(model, "sgd", x=x), tmp_path)
    assert (finding.kind, finding.layer, finding.step) == ("nan_forward", "log", 6)
    assert "-Inf in 1 of 512 values" in finding.message


class FirstSpoilt(keras.callbacks.Callback):
    step = None

    def on_train_batch_end(self, batch, logs=None):
        if self.step is None and any(np.isnan(to_numpy(v.value)).any() for v in self.model.weights):
            self.step = batch


@every_backend
def test_a_gradient_that_depends_on_training_and_dropout_is_replayed_to_the_step(tmp_path):
    def train(*callbacks):
        keras.utils.set_random_seed(1)
        start = keras.initializers.Constant(1.0)
        hidden = dense("a", None, 16, bias_initializer=start), layers.Dropout(0.2)
        model = keras.Sequential([keras.Input((16,)), *hidden, Apply(norm, "norm")])
        model.compile(keras.optimizers.Adam(0.1), "mse")
        x, y = X[: 60 * BATCH], np.full((60 * BATCH, 1), -1.0)
        history = model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=list(callbacks))
        return outcome(model, history)["variables"]

    truth = FirstSpoilt()
    assert train(kd.SummaryCallback(tmp_path, **DEFAULT)) == train(truth)
    assert truth.step > 5
    (finding,) = kd.findings(tmp_path)
    assert (finding.kind, finding.layer, finding.step) == ("nan_gradient", "norm", truth.step)


def test_a_rate_far_too_high_is_blamed_on_the_updates(tmp_path):
    finding = only_finding(Run(stack(), keras.optimizers.SGD(30.0), "mse"), tmp_path, 20)
    assert finding.kind == "nan_update"
    assert "learning rate" in finding.advice


def test_a_rate_that_a_scheduler_spoils_is_the_updates_fault(tmp_path):
    model = stack(dense("a"))
    model.compile("sgd", "mse")
    spoil = keras.callbacks.LearningRateScheduler(lambda epoch: np.inf if epoch == 2 else 0.01)
    callbacks = [spoil, kd.SummaryCallback(tmp_path, **DEFAULT)]
    model.fit(X[:96], VALUES[:96], BATCH, epochs=3, verbose=0, callbacks=callbacks)
    (finding,) = kd.findings(tmp_path)
    assert (finding.kind, finding.layer, finding.step) == ("nan_update", "a", 6)


def test_a_weight_that_is_nan_from_the_start_is_named(tmp_path):
    model = stack(dense("a"))
    model.get_layer("a").bias.assign(np.full(32, np.nan))
    finding = only_finding(Run(model, "sgd"), tmp_path, 2)
    assert (finding.kind, finding.layer, finding.step) == ("nan_weight", "a", 0)


@pytest.mark.parametrize(("function", "kinds"), [(ops.abs, []), (root, ["loss_scale"])])
def test_an_overflow_that_loss_scaling_skips_counts_only_if_it_never_ends(
    function, kinds, tmp_path
):
    model = stack(dense("a", None, dtype=HALF), Apply(function, "middle", dtype=HALF))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**24)
    Run(model, optimizer).train(tmp_path, 36, **DEFAULT)
    assert float(to_numpy(optimizer.dynamic_scale.value)) < 2.0**24
    assert [(x.kind, x.layer) for x in kd.findings(tmp_path)] == [(x, "middle") for x in kinds]


def test_without_a_checkpoint_it_says_what_is_known_and_which_option_gives_the_rest(tmp_path):
    def run():
        model = stack(Apply(ops.log, "log"), dense("a", "tanh"))
        return Run(model, "sgd", x=spoilt(np.exp(X), -1, step=5))

    finding = only_finding(run(), tmp_path / "none", replay_bytes=0)
    assert (finding.kind, finding.step) == ("nan", 5)
    asked = float(finding.advice.partition("replay_bytes=")[2].rstrip(")."))
    assert only_finding(run(), tmp_path / "asked", replay_bytes=asked).layer == "log"


def test_a_small_budget_is_kept_to_by_new_checkpoints(tmp_path):
    held, callback = [], kd.SummaryCallback(tmp_path, replay_bytes=12_000)
    model = stack(Apply(ops.log, "log"), dense("a", "tanh"))
    model.compile("sgd", "mse")

    def note(batch, logs):
        tape = callback._nans.watch.tape
        held.append(sum(x.nbytes for x in tape.checkpoint.values()) + len(tape.calls) * BATCH * 80)

    callbacks = [callback, keras.callbacks.LambdaCallback(on_train_batch_end=note)]
    x = spoilt(np.exp(X), -1, step=17)
    model.fit(x[:640], VALUES[:640], BATCH, shuffle=False, verbose=0, callbacks=callbacks)
    assert [(x.layer, x.step) for x in kd.findings(tmp_path)] == [("log", 17)]
    assert 6000 < max(held) <= 12_000


@pytest.mark.thorough
@every_backend
@needs_groups
def test_the_step_is_found_inside_a_group(tmp_path):
    model = stack(dense("a"))
    model.compile("sgd", "mse", steps_per_execution=4)
    callbacks = [kd.SummaryCallback(tmp_path, replay_bytes=10**7)]
    x = spoilt(X, np.inf, step=6)
    model.fit(x[:384], VALUES[:384], BATCH, shuffle=False, verbose=0, callbacks=callbacks)
    assert [(x.kind, x.step) for x in kd.findings(tmp_path)] == [("nan_input", 6)]


@pytest.mark.thorough
@every_backend
def test_a_gan_is_replayed_through_both_of_its_updates(tmp_path):
    gan = zoo.Gan(lambda: keras.optimizers.Adam(0.01))
    finding = only_finding(Run(gan, loss=None, x=spoilt(X[:, :6], np.nan, step=5)), tmp_path)
    assert (finding.kind, finding.step) == ("nan_input", 5)
