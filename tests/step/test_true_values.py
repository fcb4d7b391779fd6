"""The reference's values are those of a real training step, in every way of training."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

import kerasdebug as kd
from tests.step.models import CLASSES, X, Y, compiled, head
from tests.support import BACKEND, TRACED, chain, names, normal, only_on, row, seeded

pytestmark = pytest.mark.every_backend
TARGET = "mixed_float16" if BACKEND == "torch" else TRACED


class Warmup(optimizers.schedules.LearningRateSchedule):
    """It has no config."""

    def __init__(self, peak):
        self.peak = peak

    def __call__(self, step):
        return self.peak * ops.cast(step + 1, "float32")


def sparing_one_weight(model):
    model.optimizer.exclude_from_weight_decay([model.weights[0]], ["bias"])


def two_optimizers():
    chosen = optimizers.OptimizerMap(optimizers.SGD(0.1), {".*head.*": optimizers.Adam(0.01)})
    return optimizers.MultiOptimizer(chosen)


OPTIMIZERS = {
    "momentum": lambda: optimizers.SGD(0.1, 0.9, nesterov=True),
    "first values": lambda: optimizers.Adagrad(0.1),
    "shared slot": lambda: optimizers.Nadam(0.01),
    "factored slots": lambda: optimizers.Adafactor(0.1),
    "clipnorm": lambda: optimizers.SGD(0.1, clipnorm=0.05),
    "clipvalue": lambda: optimizers.SGD(0.1, clipvalue=0.02),
    "global_clipnorm": lambda: optimizers.SGD(0.1, global_clipnorm=0.05),
    "weight decay": lambda: optimizers.AdamW(0.01, weight_decay=2.0),
    "schedule": lambda: optimizers.RMSprop(Warmup(0.01)),
    "ema": lambda: optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3),
    "accumulation": lambda: optimizers.Adam(0.01, gradient_accumulation_steps=3),
    "fixed scale": lambda: optimizers.SGD(0.1, loss_scale_factor=64.0),
    "dynamic scale": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01)),
    **({"several": two_optimizers} if hasattr(optimizers, "MultiOptimizer") else {}),
}


def values(model):
    return {x.path.removeprefix("model/"): np.array(ops.convert_to_numpy(x)) for x in model.weights}


def assert_matches_a_real_step(model, x, y, sample_weight=None, target=TARGET, **options):
    """Return the report, and the logs of the real step that follows it."""
    before = values(model)
    report = kd.compare(model, x, target, y=y, sample_weight=sample_weight, **options)
    report.assert_ok(strict=True)
    assert not [text for text in report.not_compared if "could not" in text]
    np.testing.assert_equal(values(model), before)
    model.reset_metrics()
    logs = model.train_on_batch(x, y, sample_weight, return_dict=True)
    after, changed = values(model), [x for x in report.step_rows if x.part in ("update", "state")]
    for each in changed:
        (path,) = (p for p in after if p.split("/")[-2:] == each.name.split(":")[1].split("/")[-2:])
        change = report.values(each.index).reference
        np.testing.assert_allclose(change, after[path] - before[path], 2e-3, 1e-6, err_msg=path)
    assert changed
    return report, logs


def value_of(report, name):
    return report.values(row(report, name).index).reference


@pytest.mark.parametrize("setting", OPTIMIZERS)
def test_an_update_is_that_of_training_before_and_after_the_optimizer_is_built(setting):
    model = compiled(optimizer=OPTIMIZERS[setting]())
    if setting == "weight decay":
        sparing_one_weight(model)
    report, _ = assert_matches_a_real_step(model, X, Y)
    assert len([each for each in report.step_rows if each.part == "update"]) == 4
    model.train_on_batch(X, Y)
    assert_matches_a_real_step(model, X, Y)


def test_compare_builds_neither_the_optimizer_nor_the_metrics():
    model = compiled(optimizer="adam", metrics=[metric := keras.metrics.R2Score()])
    assert row(kd.compare(model, X, TARGET, y=Y), "metric:r2_score").verdict == "ok"
    assert (model.optimizer.built, len(metric.variables)) == (False, 1)


def test_constraints_regularizers_shared_layers_and_moving_statistics():
    shared = layers.Dense(6, kernel_regularizer="l2", kernel_constraint="unit_norm", name="shared")
    norm = layers.BatchNormalization(name="norm")
    model = compiled(shared, norm, shared, head(activity_regularizer="l1"))
    report, logs = assert_matches_a_real_step(model, X, Y)
    terms = [each.name for each in report.step_rows if each.part == "loss"]
    assert terms == ["loss:mse", "loss:regularizer:shared/kernel", "loss:add_loss:head"]
    assert sum(value_of(report, name) for name in terms) == pytest.approx(logs["loss"], 1e-5)
    assert names(report.step_rows[:2]) == ["state:norm/moving_mean", "state:norm/moving_variance"]
    assert [each.index for each in report.rows] == list(range(len(report.rows)))


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_outputs_with_loss_weights_sample_weights_and_metrics(as_dict):
    inputs = keras.Input((6,))
    outputs = {
        "kind": layers.Dense(3, "softmax", name="kind")(inputs),
        "size": layers.Dense(3, name="size")(inputs),
    }

    def both(kind, size):
        return {"kind": kind, "size": size} if as_dict else [kind, size]

    model = seeded(keras.Model(inputs, both(*outputs.values())))
    model.compile(
        "sgd",
        both("sparse_categorical_crossentropy", "huber"),
        both(0.5, 2.0),
        metrics=both(["accuracy"], [keras.metrics.RootMeanSquaredError(name="rmse")]),
        weighted_metrics=both([], ["mae"]),
    )
    weights = both(np.linspace(0, 2, 16), np.linspace(3, 1, 16))
    report, logs = assert_matches_a_real_step(model, X, both(CLASSES, Y), weights)
    assert value_of(report, "loss:kind") == pytest.approx(0.5 * logs["kind_loss"], 1e-5)
    assert value_of(report, "loss:size") == pytest.approx(2 * logs["size_loss"], 1e-5)
    for name in ("kind_accuracy", "size_rmse", "size_mae"):
        assert value_of(report, f"metric:{name}") == pytest.approx(logs[name], 1e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_mask_reaches_the_loss_and_a_table_gets_the_gradient_that_training_gives_it(optimizer):
    ids = np.int32([[1, 2, 2, 0], [3, 1, 0, 0]])
    stack = layers.Embedding(5, 4, mask_zero=True, name="table"), head(activation="softmax")
    model = compiled(
        *stack,
        x=ids,
        optimizer=optimizer,
        loss="sparse_categorical_crossentropy",
        weighted_metrics=["accuracy"],
    )
    report, logs = assert_matches_a_real_step(model, ids, ids % 3)
    assert value_of(report, "loss:sparse_categorical_crossentropy") == pytest.approx(
        logs["loss"], 1e-5
    )
    assert value_of(report, "metric:accuracy") == pytest.approx(logs["accuracy"])


def test_a_compute_loss_of_ones_own_may_use_the_inputs_the_compiled_loss_and_a_tracker():
    class Reconstructs(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.back = head(kernel_regularizer="l2"), layers.Dense(6, trainable=False)
            self.back.build((None, 3))
            self.tracker = keras.metrics.Mean(name="tracked")

        def call(self, x):
            return self.head(x)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            error = ops.mean(ops.square(ops.subtract(ops.cast(self.back(y_pred), "float32"), x)))
            self.tracker.update_state(error)
            return error + super().compute_loss(x, y, y_pred, sample_weight)

    model = Reconstructs()
    model(X)
    model.compile("sgd", "mae")
    report, logs = assert_matches_a_real_step(model, X, Y)
    total = value_of(report, "loss:compute_loss") + value_of(report, "loss:regularizer:head/kernel")
    assert total == pytest.approx(logs["loss"], 1e-5)


def test_a_metric_is_that_of_this_batch_alone():
    model = compiled(metrics=["mae"])
    model.train_on_batch(X, 100 * Y)
    expected = np.abs(model.predict(X, verbose=0) - Y).mean()
    assert value_of(kd.compare(model, X, TARGET, y=Y), "metric:mae") == pytest.approx(
        expected, 1e-5
    )


def test_a_small_budget_updates_a_few_weights_at_a_time_with_the_same_global_norm():
    stack = (layers.Dense(128, "tanh", name=f"dense{number}") for number in range(3))
    model = compiled(*stack, head(), optimizer=optimizers.SGD(0.1, 0.9, global_clipnorm=0.05))
    assert_matches_a_real_step(model, X, Y, max_memory=10**6)


def test_layers_selects_weights_too_and_their_rows_keep_the_global_norm():
    model = compiled(optimizer=optimizers.SGD(0.1, global_clipnorm=0.05))
    report, _ = assert_matches_a_real_step(model, X, Y, layers="head")
    assert names(report.rows) == ["head", "loss:mse", "update:head/kernel", "update:head/bias"]


@only_on("tensorflow")
def test_adam_on_repeated_ids_really_differs_between_backends():
    ids = np.int32([[1, 1, 1, 2]] * 4)

    def build(**options):
        table = layers.Embedding(3, 4, name="table", **options)
        return compiled(table, layers.Flatten(), head(), x=ids, optimizer="adam")

    report = kd.compare(build(), ids, "torch", y=Y[:4])
    assert names(report.faults) == ["update:table/embeddings"]
    assert report.culprit.cause.startswith("TensorFlow gives the optimizer a sparse gradient")
    cured = build(embeddings_regularizer=keras.regularizers.L2(0.0))
    assert_matches_a_real_step(cured, ids, Y[:4], target="torch")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[:3]}, "the same examples, but have 3 and 16"),
        ({"y": normal(16, 5)}, "doesn't take these labels"),
        ({"sample_weight": np.ones(16)}, "needs the labels too"),
        ({"y": Y, "target": "onnx"}, "don't train"),
        ({"y": Y, "model": chain(X, head())}, "is not compiled"),
        ({"y": object()}, "not arrays or tensors"),
    ],
)
def test_a_step_that_cannot_be_made_says_why(arguments, message):
    with pytest.raises(kd.UsageError, match=message):
        kd.compare(**{"model": compiled(), "x": X, "target": TARGET, **arguments})


def test_a_report_says_what_it_left_out():
    model = compiled()
    plain = kd.compare(model, X, "mixed_float16")
    assert plain.rows == plain.layers
    assert plain.not_compared[:2] == [
        "Training mode and gradients were not compared.",
        "The loss, metrics, updates and layer state were not compared: no labels were given.",
    ]
    assert ("predict run compiled" in plain.not_compared[-1]) == (BACKEND != "torch")
    assert kd.compare(model, X, TARGET, y=Y).not_compared == ["Inference mode was not compared."]
    forward = kd.compare(model, X, TARGET, y=Y, gradients=False)
    assert forward.not_compared == ["Inference mode, gradients and updates were not compared."]
    assert names(forward.step_rows) == ["loss:mse"]
    assert "the sides are two models" in kd.compare(model, X, compiled(), y=Y).not_compared[1]
