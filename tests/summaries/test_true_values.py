"""What `SummaryCallback` logs is what happened.

Plain SGD moves a weight by the rate times its gradient, so the real step itself tells what the
gradients were, whatever the backend and the dropout mask.
"""

import time

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from tests import zoo
from tests.summaries.reading import Logged, assert_histogram
from tests.support import (
    BACKEND,
    chain,
    needs_groups,
    normal,
    only_on,
    policy,
    run_python,
    to_numpy,
)

pytestmark = pytest.mark.every_backend

RATE = 0.5
X, Y = normal(20, 6), normal(20, 2, seed=2)


class Weights(keras.callbacks.Callback):
    """The trainable weights before each step, and at the end."""

    def on_train_begin(self, logs=None):
        self.seen = []

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append([to_numpy(v.value) for v in self.model.trainable_variables])

    def on_train_end(self, logs=None):
        self.on_train_batch_begin(None)

    def gradients(self, step):
        before, after = self.seen[step : step + 2]
        return [(old - new) / RATE for old, new in zip(before, after, strict=True)]


def fit(model, log_dir, x=X, y=Y, options=None, **fit_options):
    weights = Weights()
    callback = kd.SummaryCallback(log_dir, **{"every_steps": 1, **(options or {})})
    defaults = {"batch_size": 10, "shuffle": False, "verbose": 0}
    model.fit(x, y, callbacks=[callback, weights], **{**defaults, **fit_options})
    return Logged(log_dir / "summaries"), weights


def assert_gradients(logged, tags, step, expected, rtol=1e-4):
    for tag, gradient in zip(tags, expected, strict=True):
        assert_histogram(logged, f"{tag}/gradients", step, gradient, rtol)


def two_layers(**options):
    return chain(X, layers.Dense(16, "relu", name="a", **options), layers.Dense(2, name="b"))


TAGS = ["a/kernel", "a/bias", "b/kernel", "b/bias"]


def by_numpy(weights, x, y, sample_weight=1.0):
    """The hidden layer, the outputs, the mean squared error and its gradients."""
    a, a_bias, b, b_bias = (np.float64(weight) for weight in weights)
    hidden = np.maximum(x @ a + a_bias, 0)
    outputs = hidden @ b + b_bias
    weighted = np.reshape(sample_weight, (-1, 1)) * (outputs - y) / y.size
    back = 2 * weighted @ b.T * (hidden > 0)
    gradients = [x.T @ back, back.sum(0), hidden.T @ (2 * weighted), 2 * weighted.sum(0)]
    return hidden, outputs, np.sum(weighted * (outputs - y)), gradients


def debiased(values, decay=0.9):
    weights = decay ** np.arange(len(values))[::-1]
    return np.dot(weights, values) / weights.sum()


def test_every_number_agrees_with_numpy(tmp_path):
    model, sample_weight = two_layers(), np.linspace(0.2, 2, 20)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)
    model.compile(keras.optimizers.Adam(schedule, clipnorm=0.01), "mse")
    options = {"every_steps": 2, "loss_decay": 0.8}
    logged, weights = fit(
        model, tmp_path, X, Y, options, batch_size=8, epochs=2, sample_weight=sample_weight,
        validation_data=(X * 5, Y),
    )  # fmt: skip
    batches = [slice(0, 8), slice(8, 16), slice(16, 20)] * 2
    truth = [
        by_numpy(seen, X[rows], Y[rows], sample_weight[rows])
        for seen, rows in zip(weights.seen, batches, strict=False)
    ]
    assert list(logged["loss/total_raw"]) == [0, 2, 4]
    for step in (0, 2, 4):
        hidden, outputs, loss, gradients = truth[step]
        assert_histogram(logged, "a/activations", step, hidden)
        assert_histogram(logged, "b/activations", step, outputs)
        assert logged["a/sparsity"][step] == pytest.approx(np.mean(hidden == 0))
        assert_gradients(logged, TAGS, step, gradients)
        for tag, weight in zip(TAGS, weights.seen[step], strict=True):
            assert_histogram(logged, tag, step, weight, rtol=1e-6)
        assert logged["loss/total_raw"][step] == pytest.approx(loss, rel=1e-5)
        losses = [each[2] for each in truth[: step + 1]]
        assert logged["loss/total_average"][step] == pytest.approx(debiased(losses, 0.8), rel=1e-5)
        assert logged["learning_rate"][step] == pytest.approx(0.05 * 0.5**step)


@pytest.mark.parametrize(
    "options", [{}, {"run_eagerly": True}, {"jit_compile": BACKEND != "torch"}]
)
def test_gradients_are_those_of_the_real_dropout_mask(options, tmp_path):
    stack = [layers.Dense(16, name="a"), layers.BatchNormalization(name="n"), layers.Dropout(0.5)]
    model = chain(X, *stack, layers.Dense(2, name="b"))
    model.compile(keras.optimizers.SGD(RATE), "mse", **options)
    logged, weights = fit(model, tmp_path)
    for step in (0, 1):
        assert_gradients(
            logged, [*TAGS[:2], "n/gamma", "n/beta", *TAGS[2:]], step, weights.gradients(step)
        )


def test_gradients_are_unscaled_under_loss_scaling(tmp_path):
    with policy("mixed_float16"):
        model = two_layers()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 256, 1), "mse")
    logged, weights = fit(model, tmp_path)
    for step in (0, 1):
        assert_gradients(logged, TAGS, step, weights.gradients(step), rtol=2e-3)


@only_on("tensorflow")
def test_the_dry_step_follows_a_loss_scale_that_falls(tmp_path):
    model = chain(X, layers.Dense(2, name="head", dtype="mixed_float16"))
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 2.0**20), "mse")
    logged, _ = fit(model, tmp_path, options={"every_steps": 8}, epochs=5)
    assert list(logged["head/kernel/gradients/statistics"]) == [0, 8]
    assert logged["head/kernel/gradients/statistics"][0][2:4].any()
    assert not logged["head/kernel/gradients/statistics"][8][2:4].any()


def test_under_accumulation_gradients_are_each_batchs_own(tmp_path):
    model = two_layers()
    model.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2), "mse")
    logged, weights = fit(model, tmp_path, epochs=2)
    for step, rows in enumerate([slice(0, 10), slice(10, 20)] * 2):
        assert_gradients(logged, TAGS, step, by_numpy(weights.seen[step], X[rows], Y[rows])[3])


def test_an_embeddings_repeated_rows_are_added_up(tmp_path):
    ids = zoo.padded_ids()
    model = chain(ids, layers.Embedding(60, 2, name="table"), layers.GlobalAveragePooling1D())
    model.compile(keras.optimizers.SGD(RATE), "mse")
    logged, weights = fit(model, tmp_path, ids)
    assert_gradients(logged, ["table/embeddings"], 1, weights.gradients(1))


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.abs(x)))
        return x


@pytest.mark.parametrize("outputs", [1, 2])
def test_each_loss_term_is_logged(outputs, tmp_path):
    inputs = keras.Input((6,))
    hidden = Penalty()(inputs)
    heads = [layers.Dense(2, name=n, kernel_regularizer=keras.regularizers.L2(0.01)) for n in "pq"]
    model = keras.Model(inputs, [head(hidden) for head in heads[:outputs]])
    model.compile("sgd", ["mse", "mae"][:outputs])
    logged, weights = fit(model, tmp_path, X, [Y] * outputs)
    history = []
    for step, rows in enumerate([slice(0, 10), slice(10, 20)]):
        kernels, biases = weights.seen[step][::2], weights.seen[step][1::2]
        errors = [X[rows] @ k + b - Y[rows] for k, b in zip(kernels, biases, strict=True)]
        terms = {
            "add_loss": 0.1 * np.abs(X[rows]).mean(),
            "regularizers": 0.01 * sum(np.square(kernel).sum() for kernel in kernels),
        }
        if outputs == 1:
            terms["output"] = np.square(errors[0]).mean()
        else:
            terms |= {"p": np.square(errors[0]).mean(), "q": np.abs(errors[1]).mean()}
        history.append({**terms, "total": sum(terms.values())})
    assert {tag for tag in logged.tags if tag.endswith("_raw")} == {
        f"loss/{term}_raw" for term in history[1]
    }
    for term, value in history[1].items():
        assert logged[f"loss/{term}_raw"][1] == pytest.approx(value, rel=1e-4)
        average = debiased([terms[term] for terms in history])
        assert logged[f"loss/{term}_average"][1] == pytest.approx(average, rel=1e-4)


@needs_groups
def test_a_group_of_steps_counts_as_its_mean(tmp_path):
    model = two_layers()
    model.compile(keras.optimizers.SGD(0.0), "mse", steps_per_execution=2)
    logged, weights = fit(model, tmp_path, batch_size=5)
    losses = [
        by_numpy(weights.seen[0], X[at : at + 5], Y[at : at + 5])[2] for at in range(0, 20, 5)
    ]
    assert logged["loss/total_raw"] == pytest.approx({0: losses[0], 2: losses[2]}, rel=1e-5)
    average = debiased([np.mean(losses[:2]), np.mean(losses[2:])])
    assert logged["loss/total_average"][2] == pytest.approx(average, rel=1e-5)


def test_a_gans_generator_gets_its_gradients_from_the_updated_critic(tmp_path):
    keras.utils.set_random_seed(0)
    model = zoo.Gan(lambda: keras.optimizers.SGD(RATE))
    model.compile()
    logged, weights = fit(model, tmp_path)
    tags = [f"{part}/{name}" for part in ("maker", "critic") for name in ("kernel", "bias")]
    for step in (0, 1):
        assert_gradients(logged, tags, step, weights.gradients(step))
    assert {"loss/critic_raw", "loss/maker_average", "learning_rate/2"} <= logged.tags
    assert {"maker/activations", "critic#3/activations"} <= logged.tags


def test_a_nan_is_counted_and_blanks_nothing(tmp_path):
    x = X.copy()
    x[3, 0], x[4, 0] = np.nan, np.inf
    model = chain(x, layers.Identity(name="same"), layers.Dense(2))
    model.compile("sgd", "mse")
    logged, _ = fit(model, tmp_path, x)
    assert logged["same/activations/nan_count"] == logged["same/activations/inf_count"] == {0: 1}
    assert logged["same/activations"][0][:, 2].sum() == 58
    for tag in logged.tags_of("histograms"):
        assert all(np.isfinite(buckets).all() for buckets in logged[tag].values())
    assert np.isnan(logged["loss/total_raw"][0])


@pytest.mark.filterwarnings("ignore:.*shuffle")
@pytest.mark.parametrize("wait", [0, 3])
def test_waiting_for_data_is_told_from_computing(wait, tmp_path, monkeypatch):
    """On this clock, a batch takes `wait` seconds to make and a step takes one."""
    ticks = []
    monkeypatch.setattr(time, "perf_counter", lambda: float(sum(ticks)))

    def batches():
        while True:
            ticks.append(wait)
            yield X, Y

    data = batches()
    if BACKEND == "tensorflow":  # Without prefetching, which would hide the wait at random.
        import tensorflow as tf

        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        spec = tuple(tf.TensorSpec(part.shape) for part in (X, Y))
        data = tf.data.Dataset.from_generator(batches, output_signature=spec).with_options(options)
    model = two_layers()
    model.compile("sgd", "mse")
    model.make_train_function()
    step = model.train_function
    model.train_function = lambda *arguments: ticks.append(1) or step(*arguments)
    callbacks = [kd.SummaryCallback(tmp_path, every_steps=1)]
    model.fit(data, steps_per_epoch=6, verbose=0, callbacks=callbacks)
    assert Logged(tmp_path / "summaries")["input/wait_fraction"][5] == wait / (wait + 1)


@only_on("tensorflow")
@pytest.mark.slow
def test_mirrored_replicas_add_up_to_the_real_step(tmp_path):
    run_python(
        """
        import pathlib, sys
        import tensorflow as tf
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
        from tests.summaries.test_true_values import *

        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            middle = [layers.BatchNormalization(center=False, scale=False), layers.Dropout(0.5)]
            model = chain(X, layers.Dense(16, name="a"), *middle, layers.Dense(2, name="b"))
            model.compile(keras.optimizers.SGD(RATE), "mse")
        logged, weights = fit(model, pathlib.Path(sys.argv[1]), batch_size=8)
        for step, size in enumerate([8, 8, 4]):
            assert_gradients(logged, TAGS, step, weights.gradients(step))
            assert logged["a/activations"][step][:, 2].sum() == 16 * size
        assert logged["loss/total_raw"][0] == pytest.approx(logged["loss/total_average"][0])
        """,
        tmp_path,
    )


def test_an_output_named_total_does_not_hide_the_total(tmp_path):
    inputs = keras.Input((6,))
    model = keras.Model(inputs, [layers.Dense(2, name=name)(inputs) for name in ("total", "b")])
    model.compile("sgd", ["mse", "mse"])
    logged, _ = fit(model, tmp_path, X, [Y, Y])
    parts = logged["loss/total_loss_raw"][0] + logged["loss/b_raw"][0]
    assert logged["loss/total_raw"][0] == pytest.approx(parts)


@pytest.mark.parametrize("spike", [1e6, 1e30])
def test_the_average_recovers_from_a_spike_that_swamps_kerass_total(spike, tmp_path):
    y = Y.copy()
    y[0] = spike
    model = two_layers()
    model.compile(keras.optimizers.SGD(0.0, clipvalue=1.0), "mse")
    logged, _ = fit(model, tmp_path, X, y, {"loss_decay": 0.0}, batch_size=5)
    assert logged["loss/total_average"][3] == pytest.approx(logged["loss/total_raw"][3])
