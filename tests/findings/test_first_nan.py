"""The first NaN is traced to where it was planted, at a step that isn't logged."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from benchmarks.findings import (
    BATCH,
    HALF,
    VALUES,
    Apply,
    Run,
    X,
    dense,
    known_error,
    norm,
    root,
    spoilt,
    stack,
)
from kerasdebug.cli.main import main
from tests import zoo
from tests.support import BACKEND, HIDES_BATCHES, needs_groups, to_numpy
from tests.training.fitting import outcome

every_backend = pytest.mark.every_backend
DEFAULT = {"replay_bytes": 10**7} if HIDES_BATCHES else {}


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


@every_backend
def test_the_losses_of_the_batches_before_a_nan_are_stored_with_it(tmp_path):
    model, x = stack(dense("a")), spoilt(X, np.nan, step=7)
    errors = (to_numpy(model(x[: 7 * BATCH])) - VALUES[: 7 * BATCH]) ** 2
    finding = only_finding(Run(model, keras.optimizers.SGD(0.0), "mse", x=x), tmp_path)
    steps, losses = zip(*finding.losses, strict=True)
    assert steps == tuple(range(7))
    np.testing.assert_allclose(losses, errors.reshape(7, -1).mean(axis=1), rtol=1e-4)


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
        kept = callback._nans.detector.recent_steps
        held.append(sum(x.nbytes for x in kept.checkpoint.values()) + len(kept.calls) * BATCH * 80)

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


MISSING = np.where(X[:, :4] > 1, np.nan, VALUES)


def leaky_error(y, out):
    """The gradient of the branch that `where` drops is still NaN."""
    return ops.where(ops.isnan(y), 0.0, ops.square(y - out))


@every_backend
@pytest.mark.parametrize(
    ("loss", "expected"),
    [(known_error, ("nan_gradient", "norm")), (leaky_error, ("nan_labels", None))],
)
def test_missing_labels_are_blamed_only_if_all_is_well_without_them(loss, expected, tmp_path):
    same = dense("a", None, 16, kernel_initializer="identity")
    x = spoilt(np.abs(X), -5, step=4, at=slice(None))
    run = Run(stack(same, Apply(norm, "norm")), "sgd", loss, x, MISSING)
    finding = only_finding(run, tmp_path, 7)
    assert (finding.kind, finding.layer) == expected
    assert finding.step == (4 if loss is known_error else 0)


def test_missing_labels_that_did_no_harm_before_are_not_blamed_without_a_replay(tmp_path):
    model = stack(Apply(ops.log, "log"), dense("a", "tanh"))
    run = Run(model, "sgd", known_error, spoilt(np.exp(X), -1, step=7), MISSING)
    finding = only_finding(run, tmp_path, every_steps=3, replay_bytes=100)
    assert (finding.kind, finding.step) == ("nan", 7)


@every_backend
def test_an_outlier_is_named_at_its_own_step_if_a_replay_without_it_stays_finite(tmp_path):
    run = Run(stack(), "sgd", "mse", x=spoilt(X, 1e9, step=3, example=2, at=7))
    finding = only_finding(run, tmp_path)
    assert (finding.kind, finding.step) == ("nan_input", 3)
    assert "example 2 of this batch has 1e+09 in its input, at index [7]" in finding.message


def test_an_outlier_is_not_blamed_in_a_run_that_blows_up_without_it(tmp_path):
    x = spoilt(X, 5e4, step=0)
    run = Run(stack(dense("a")), keras.optimizers.SGD(10.0), "mse", x=x)
    run.train(tmp_path, 8, **DEFAULT)
    assert [x.kind for x in kd.findings(tmp_path) if "nan" in x.kind] == ["nan_update"]


def test_an_outlier_that_the_model_clips_is_not_blamed(tmp_path):
    model = stack(Apply(lambda x: ops.minimum(x, 3), "clip"), Apply(ops.log, "log"), dense("a"))
    x = spoilt(spoilt(np.exp(X), 1e9, step=3), 0, step=5)
    finding = only_finding(Run(model, "sgd", x=x), tmp_path)
    assert (finding.kind, finding.layer, finding.step) == ("nan_forward", "log", 5)


def test_an_exponential_that_overflows_is_not_told_to_keep_away_from_zero(tmp_path):
    run = Run(stack(Apply(ops.exp, "exp"), dense("a")), "sgd", x=spoilt(X, 100, step=2))
    finding = only_finding(run, tmp_path, 4)
    assert (finding.kind, finding.layer) == ("nan_forward", "exp")
    assert finding.advice.startswith("Clip what goes into the exponential")


@every_backend
@pytest.mark.skipif(BACKEND != "jax", reason="the other backends raise")
def test_an_id_past_the_vocabulary_is_set_against_input_dim(tmp_path):
    model = stack(layers.Embedding(10, 4, name="e"), layers.Flatten(), shape=(16,), dtype="int32")
    ids = spoilt(np.ones(X.shape, "int32"), 12, step=2)
    finding = only_finding(Run(model, "sgd", x=ids), tmp_path, 4)
    assert (finding.kind, finding.layer, finding.step) == ("nan_forward", "e", 2)
    assert "(1 to 12)" in finding.evidence
    assert "from 0 to 9" in finding.advice


@every_backend
@pytest.mark.parametrize("size", [3e5, 1e9])
def test_a_gradient_that_large_labels_push_past_float16_is_no_infinite_slope(size, tmp_path):
    model = stack(dense("a", dtype=HALF), dense("b", None, 4, dtype=HALF))
    model = keras.Sequential([keras.Input((16,)), *model.layers[:-1]])
    model.compile("sgd", "mse", auto_scale_loss=False)
    callbacks = [kd.SummaryCallback(tmp_path, **DEFAULT)]
    model.fit(X[:96], size * (1 + abs(VALUES[:96])), BATCH, verbose=0, callbacks=callbacks)
    (finding,) = kd.findings(tmp_path)
    assert (finding.kind, finding.layer, finding.step) == ("nan_gradient", "b", 0)
    assert "too large for float16" in finding.evidence
    assert finding.advice.startswith("Scale the labels")


def test_a_fit_that_starts_from_an_earlier_nan_says_so_in_the_terminal_and_the_log(
    tmp_path, capsys
):
    model = stack(dense("a", "tanh"))
    model.compile("sgd", "mse")
    for x in (spoilt(X, np.nan, step=1), X):
        callbacks = [kd.SummaryCallback(tmp_path, **DEFAULT)]
        model.fit(x[:96], VALUES[:96], BATCH, shuffle=False, verbose=0, callbacks=callbacks)
    found = kd.findings(tmp_path)
    assert [(x.kind, x.step) for x in found] == [("nan_input", 1), ("nan_weight", 3)]
    assert "began before this fit" in found[1].evidence
    assert capsys.readouterr().out == "".join(f"kerasdebug: {x}\n" for x in found)


@every_backend
def test_a_diff_blames_no_layer_for_the_nan_that_data_left_in_its_weights(tmp_path, capsys):
    run = Run(stack(), "sgd", x=spoilt(X, np.nan, step=2))
    run.train(tmp_path, 9, [kd.DiffCallback(tmp_path, every_steps=4)], **DEFAULT)
    assert [(x.kind, x.step) for x in kd.findings(tmp_path)] == [("nan_input", 2)]
    capsys.readouterr()
    assert main(["show", str(tmp_path)]) == 1
    assert capsys.readouterr().out.startswith("1 finding in summaries")
