"""Runs that learn nothing, are sorted, or are wrong only at inference."""

import re
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import SGD, Adam

import kerasdebug as kd
from kerasdebug.capture.backend import load_backend
from kerasdebug.diagnosing import sorted_data, validation
from kerasdebug.diagnosing.baseline import baseline_of
from kerasdebug.diagnosing.batch_sample import BatchSample
from kerasdebug.diagnosing.examination import Examination
from kerasdebug.diagnosing.runner import CannotTell, ModelRunner
from tests.diagnosing.support import (
    CLASSES,
    SPARSE,
    VALUES,
    X,
    kinds,
    mismatch_of,
    network,
    trained,
)
from tests.support import HIDES_BATCHES, chain, to_numpy
from tests.training.fitting import outcome

pytestmark = pytest.mark.every_backend
needs_batches = pytest.mark.skipif(HIDES_BATCHES, reason="sees the batches of logged steps alone")


def slow(rate=1e-5):
    keras.utils.set_random_seed(0)
    return network(3, "softmax", SPARSE, layers.Dropout(0.1), optimizer=Adam(rate))


@pytest.mark.parametrize("from_logits", [True, False])
def test_the_baseline_is_the_entropy_of_the_classes(from_logits):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits)
    runner = ModelRunner(load_backend(), network(3, None if from_logits else "softmax", loss))
    y = np.where(X[:, 5] > 0, 0, CLASSES)
    batches, weights = [(X[n::4], y[n::4], None) for n in range(4)], runner.weights({})
    real = [runner.predict(weights, batch, True) for batch in batches]
    baseline, shares = baseline_of(runner, weights, batches, real), np.bincount(y) / len(y)
    assert baseline.constant.mean() == pytest.approx(-np.sum(shares * np.log(shares)), 1e-4)
    assert baseline.perfect.max() < 1e-3


def test_a_slow_loss_is_given_up(monkeypatch):
    monkeypatch.setattr("kerasdebug.diagnosing.runner._SLOW_SECS", 0.0)
    with pytest.raises(CannotTell, match="takes too long"):
        mismatch_of(network(3, "softmax", SPARSE), X, CLASSES)


def test_a_trial_step_is_the_real_step_at_that_rate():
    model, real = (network(1, None, "mse", optimizer=SGD(rate)) for rate in (0.01, 0.1))
    model.optimizer.build(model.trainable_weights)
    runner, rate = ModelRunner(load_backend(), model), {"._learning_rate": np.float32([0.01])[0]}
    new, _, loss = runner.train(runner.weights({}), rate, (X[:32], VALUES[:32], None), 10.0)
    assert loss == pytest.approx(float(real.train_on_batch(X[:32], VALUES[:32])), 1e-5)
    for variable, expected in zip(model.weights, real.weights, strict=True):
        np.testing.assert_allclose(to_numpy(new[id(variable)]), to_numpy(expected), atol=1e-5)


def test_a_low_rate_is_found_by_a_short_trial_whose_advice_clears_it(tmp_path):
    counts = mock.patch.object(ModelRunner, "train", autospec=True, side_effect=ModelRunner.train)
    passes = mock.patch.object(
        ModelRunner, "predict", autospec=True, side_effect=ModelRunner.predict
    )
    with counts as steps, passes as forward:
        (found,) = trained(slow(), tmp_path / "slow", X, CLASSES, epochs=3)
    assert found.kind == "not_learning"
    assert 0 < steps.call_count + forward.call_count / 3 <= 60
    rate = float(re.search(r"towards ([\d.e-]+),", found.advice)[1])
    with counts as steps:
        assert trained(slow(rate), tmp_path / "cured", X, CLASSES, epochs=3) == []
    assert steps.call_count == 0


def test_trials_leave_training_bit_identical(tmp_path):
    def twice(callbacks):
        model = slow()
        for _ in range(2):
            history = model.fit(X, CLASSES, epochs=2, verbose=0, callbacks=callbacks)
        return outcome(model, history)

    assert twice([kd.SummaryCallback(tmp_path)]) == twice([])
    assert "not_learning" in kinds(kd.findings(tmp_path))


def test_a_smoke_test_and_a_warm_up_are_no_findings(tmp_path):
    assert trained(slow(), tmp_path / "smoke", X, CLASSES) == []
    rising = keras.optimizers.schedules.CosineDecay(1e-5, 9, warmup_target=1.0, warmup_steps=10**6)
    assert trained(slow(rising), tmp_path / "warm", X, CLASSES, epochs=3) == []


def test_a_first_short_epoch_is_no_finding(tmp_path):
    assert trained(slow(), tmp_path, X, CLASSES, batch_size=8) == []


def wrong_head():
    """Random first weights may beat a constant prediction by luck. These never do."""
    return layers.Dense(3, kernel_initializer=keras.initializers.Identity(gain=-1.0))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = wrong_head()

    def call(self, x):
        return self.head(x)


@pytest.mark.parametrize("make", [Subclassed, lambda: keras.Sequential([wrong_head()])])
@pytest.mark.parametrize(
    ("from_logits", "kind"), [(False, "output_mismatch"), (True, "not_learning")]
)
def test_a_model_that_fit_builds_is_examined_too(tmp_path, make, from_logits, kind):
    keras.utils.set_random_seed(0)
    model = make()
    model.compile(Adam(1e-5), keras.losses.SparseCategoricalCrossentropy(from_logits))
    assert kinds(trained(model, tmp_path, X, CLASSES, epochs=3)) == [kind]


@pytest.mark.parametrize(("top", "expected"), [(1, ["unscaled_inputs"]), (255, [])])
def test_images_that_are_scaled_twice_are_found_before_a_frozen_base(tmp_path, top, expected):
    x = np.float32(top * (X > 0)).reshape(-1, 2, 3, 1)
    base = [layers.Rescaling(1 / 255), layers.Conv2D(4, 1, trainable=False), layers.Flatten()]
    model = chain(x, *base, layers.Dense(3, "softmax"))
    model.compile("adam", SPARSE)
    assert kinds(trained(model, tmp_path, x, CLASSES)) == expected


@pytest.mark.parametrize(("factor", "expected"), [(255, 1), (1 / 255, 1), (10, 0)])
def test_validation_arrays_on_another_scale_are_found(tmp_path, factor, expected):
    model, held_out = network(3, "softmax", SPARSE), (factor * X, CLASSES)
    found = trained(model, tmp_path, X, CLASSES, validation_data=held_out)
    assert kinds(found) == ["unscaled_inputs"] * expected


@pytest.mark.parametrize("seed", range(30))
def test_two_parts_of_one_table_have_the_same_scale(seed):
    random = np.random.default_rng(seed)
    columns = random.choice([1, 4, 10, 20])
    scales = 1e6 ** (np.arange(columns) < random.integers(0, 3))
    x = scales * random.lognormal(size=(300, columns)) * (random.random((300, columns)) < 0.8)
    assert validation.find_other_scale(x[:260], x[260:], 0) is None


@needs_batches
def test_an_empty_batch_is_named_as_the_origin_of_a_nan(tmp_path):
    def batches():
        for start in range(0, 672, 32):
            yield X[start : start + 32], VALUES[start : start + 32]

    model = network(1, None, lambda y, out: keras.ops.mean((y - out) ** 2))
    (found,) = trained(model, tmp_path, batches(), None, steps_per_epoch=21, shuffle=False)
    assert (found.kind, found.step) == ("nan_input", 20)
    assert "no examples" in found.evidence


def test_large_labels_are_told_from_a_low_rate(tmp_path):
    model = network(1, None, "mse", layers.Dense(16, "tanh"), optimizer=Adam(0.01))
    assert kinds(trained(model, tmp_path, X, 1e5 * (VALUES + 3), epochs=3)) == ["unscaled_labels"]


@needs_batches
def test_labels_that_belong_to_other_inputs_are_told_from_a_weak_model(tmp_path):
    random = np.random.default_rng(0)
    x, y = np.float32(random.normal(size=(9600, 6))), random.integers(0, 3, 9600)
    model = network(3, "softmax", SPARSE, layers.Dense(128, "relu"), optimizer=Adam(0.01))
    (found,) = trained(model, tmp_path, x, y, epochs=2)
    assert found.kind == "not_learning"
    assert "learn one batch by heart" in found.evidence


@needs_batches
def test_a_vocabulary_that_knows_none_of_the_words_is_told_from_a_weak_model(tmp_path):
    random = np.random.default_rng(0)
    y = random.integers(0, 3, 9600)
    ids = np.ones((len(y), 5), "int32")  # Every word is out of the vocabulary.
    stack = layers.Embedding(20, 8), layers.Flatten(), layers.Dropout(0.1)
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *stack, layers.Dense(3, "softmax")])
    model.compile("adam", SPARSE)
    (found,) = trained(model, tmp_path, ids, y, epochs=2)
    assert found.kind == "not_learning"
    assert "the same output for every example" in found.evidence


@pytest.mark.parametrize("step_of_death", [0, 40])
def test_a_dead_layer_is_told_at_the_end_of_a_short_fit(tmp_path, step_of_death):
    model = network(3, "softmax", SPARSE)

    def kill(epoch, logs):
        if 20 * epoch == step_of_death:
            callback.model.get_layer("hidden").bias.assign(np.full(16, -50.0))

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=kill)
    model.fit(X, CLASSES, epochs=5, verbose=0, callbacks=[callback, kd.SummaryCallback(tmp_path)])
    assert [(x.kind, x.layer) for x in kd.findings(tmp_path)] == [("dead_units", "hidden")]


class ForgetsAFactor(layers.Layer):
    def call(self, x, training=False):
        return x if training else x * 0.02


def test_the_layer_that_is_wrong_at_inference_is_named(tmp_path):
    hidden = [layers.BatchNormalization(momentum=0.5), ForgetsAFactor(name="forgets")]
    model = network(3, "softmax", SPARSE, *hidden, layers.Dropout(0.1), optimizer=Adam(0.05))
    (found,) = trained(model, tmp_path, X, CLASSES, epochs=3)
    assert (found.kind, found.layer) == ("inference_gap", "forgets")
    assert "call" not in vars(model.get_layer("forgets"))


@pytest.mark.parametrize(("momentum", "expected"), [(0.99, ["norm"]), (0.9, [])])
def test_lagging_statistics_are_a_gap_which_the_advised_momentum_clears(
    tmp_path, momentum, expected
):
    norm = layers.BatchNormalization(momentum=momentum, name="norm")
    model = network(3, "softmax", SPARSE, norm, optimizer=Adam(0.05))
    found = trained(model, tmp_path, 0.1 * X + np.arange(6, dtype="float32"), CLASSES, epochs=6)
    assert [x.layer for x in found] == expected
    assert all(x.kind == "inference_gap" and "0.99 to 0.9" in x.advice for x in found)


@pytest.mark.parametrize(
    ("weight", "shift", "is_gap"), [(0.16, 100, True), (0.16, 6, False), (-0.16, 100, False)]
)
def test_a_model_that_learned_little_needs_a_large_gap(weight, shift, is_gap):
    """A weight of 0.16 gains 10% over a constant, and the gap is about (weight * shift) ** 2."""
    model = network(1, None, "mse", layers.BatchNormalization(name="norm"))
    model.get_layer("head").kernel.assign(weight * np.eye(6, 1))
    model.get_layer("norm").moving_mean.assign(np.full(6, shift))
    batches = [(x, 3 * x[:, :1]) for x in np.split(X[:256], 4)]
    found = Examination(load_backend(), model).look_at_inference(batches, {}, 0)
    assert (found and found.layer) == ("norm" if is_gap else None)


@needs_batches
@pytest.mark.parametrize(
    ("options", "words"),
    [({"shuffle": False}, "one class at a time"), ({"validation_split": 0.35}, "of the class 2")],
)
def test_sorted_batches_and_a_sorted_split_are_found(tmp_path, options, words):
    order = np.argsort(CLASSES, kind="stable")
    (found,) = trained(network(3, "softmax", SPARSE), tmp_path, X[order], CLASSES[order], **options)
    assert found.kind == "sorted_data"
    assert words in found.evidence


@pytest.mark.parametrize("seed", range(30))
def test_shuffled_classes_never_pass_for_sorted_ones(seed):
    random = np.random.default_rng(seed)
    shares = random.dirichlet(np.full(random.integers(2, 20), random.choice([0.05, 1])))
    y = random.choice(len(shares), 2000, p=shares)
    batches = [*y[: 32 * (size := random.choice([2, 4, 32]))].reshape(32, size)]
    assert sorted_data.find_sorted_batches(batches, 0) is None
    assert sorted_data.find_sorted_split(y[:1600], y[1600:], 0) is None


def test_a_balanced_validation_set_for_a_rare_class_is_no_finding():
    assert sorted_data.find_sorted_split(np.arange(5000) < 5, np.arange(200) % 2, 0) is None


def test_the_sample_is_spread_over_the_run_and_keeps_to_its_bytes():
    small, large = BatchSample(), BatchSample()
    for step in range(2000):
        small.offer(lambda step=step: [(np.full(2, step), np.zeros(2))])
        large.offer(lambda: [(np.zeros(2), np.broadcast_to(0, (2, 1 << 19)))])
    steps = [x[0] for x, _ in small.batches]
    assert (len(set(steps)), len(small.labels)) == (16, 32)
    assert (len(large.batches), len(large.labels)) == (1, 2)
    assert 600 < np.mean(steps) < 1400
