"""A fault outside the layers' outputs is named alone, and following its advice clears it."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from tests.step import models
from tests.step.models import CLASSES, ELSEWHERE, PLANTED, X, Y, compiled, head
from tests.support import BACKEND, IS_OLDEST_KERAS, names, normal, only_on, policy, row

pytestmark = pytest.mark.every_backend
OTHER_BACKEND = "jax" if BACKEND == "torch" else "torch"


@pytest.fixture(scope="module")
def worker():
    """Keeps one process of the other backend for all the tests."""
    from kerasdebug.capture.backend import load_backend
    from kerasdebug.targets.worker.client import WorkerClient

    class User:
        pass

    client = WorkerClient.join(user := User(), load_backend(), OTHER_BACKEND)
    yield
    client.leave(user)


@pytest.mark.parametrize("target", sorted({ELSEWHERE, OTHER_BACKEND}))
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_of_five_percent_is_named_alone(fault, target, worker):
    build, name = PLANTED[fault]
    model, x = build()
    report = kd.compare(model, x, target, y=Y)
    assert names(report.faults) == [name]
    assert (report.culprit.part, report.culprit.verdict) == (name.partition(":")[0], "wrong")
    assert report.rows[report.culprit.index] is report.culprit
    if fault != "constraint":
        assert report.culprit.own_error == pytest.approx(0.05, rel=0.01)


@pytest.mark.parametrize(
    ("writer", "verdict"), [("float32", "precision"), ("float16", "unchecked")]
)
def test_a_state_that_only_one_side_writes_is_never_passed(writer, verdict):
    class Forgets(models.OffMean):
        def call(self, x, training=False):
            return super().call(x, training and self.compute_dtype == writer)

    report = kd.compare(compiled(head(), Forgets(name="norm")), X, "mixed_float16", y=Y)
    assert row(report, "state:norm/mean").verdict == verdict


def test_faults_come_in_the_order_of_the_step(worker):
    stack = head(kernel_constraint=models.OffConstraint()), models.OffMean(name="norm")
    model = compiled(*stack, loss=models.off_loss, metrics=[models.off_loss])
    report = kd.compare(model, X, ELSEWHERE, y=Y)
    assert [fault.part for fault in report.faults] == ["state", "loss", "update", "metric"]
    assert report.culprit.name == "state:norm/mean"
    assert all(layer.verdict == "ok" for layer in report.layers)


@pytest.mark.parametrize(
    ("activation", "loss"),
    [
        ("softmax", keras.losses.CategoricalCrossentropy),
        ("sigmoid", keras.losses.BinaryCrossentropy),
    ],
)
def test_a_loss_that_one_backend_clips_is_named_with_its_cure(activation, loss, worker):
    target = "torch" if BACKEND == "tensorflow" else "tensorflow"
    x, y = 60 * X, np.eye(3, dtype="float32")[CLASSES]
    report = kd.compare(compiled(head(activation=activation), loss=loss()), x, target, y=y)
    assert [fault.part for fault in report.faults] == ["loss"]
    assert f"TensorFlow takes this {activation}'s logits and" in report.culprit.cause
    assert "from_logits=True" in report.culprit.cause
    kd.compare(compiled(head(), loss=loss(from_logits=True)), x, target, y=y).assert_ok()


def test_a_metric_that_counts_masked_steps_on_one_backend_is_named_with_its_cure(worker):
    target = "tensorflow" if BACKEND == "jax" else "jax"
    ids = np.int32([[1, 2, 3, 0], [4, 0, 0, 0]])

    def masked(**metrics):
        table = layers.Embedding(5, 3, mask_zero=True)
        model = compiled(table, layers.Activation("softmax"), x=ids, loss="mse", **metrics)
        model.set_weights([np.eye(3)[[1, 1, 2, 0, 1]]])
        return model

    y = np.eye(3, dtype="float32")[ids % 3]  # Right at each real step, and wrong at the padding.
    report = kd.compare(masked(metrics=["categorical_accuracy"]), ids, target, y=y)
    if IS_OLDEST_KERAS:  # Every backend counts the masked steps.
        report.assert_ok()
        return
    assert [fault.name for fault in report.faults] == ["metric:categorical_accuracy"]
    assert "leaves masked steps out of this metric and JAX counts them" in report.culprit.cause
    cured = masked(weighted_metrics=["categorical_accuracy"])
    kd.compare(cured, ids, target, y=y, sample_weight=np.float32(ids > 0)).assert_ok()


@pytest.mark.parametrize("target", ["mixed_float16", "mixed_bfloat16", OTHER_BACKEND])
@pytest.mark.parametrize("sureness", [6, 12, 30])
def test_confident_right_answers_are_no_fault(sureness, target, worker):
    y = np.eye(3, dtype="float32")[CLASSES]
    x = sureness * y + normal(16, 3, scale=0.5)
    stack = layers.Rescaling(1.0), head(), layers.Softmax()
    model = compiled(
        *stack,
        x=x,
        loss="categorical_crossentropy",
        metrics=[keras.metrics.CategoricalCrossentropy()],
    )
    model.set_weights([np.eye(3), np.zeros(3)])
    report = kd.compare(model, x, target, y=y)
    assert [each.verdict for each in report.step_rows if each.part != "update"] == ["ok", "ok"]


def test_a_loss_of_ones_own_that_overflows_is_named():
    class Squares(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return ops.cast(ops.mean(ops.square(y_pred - ops.cast(y, y_pred.dtype))), "float32")

    model = Squares([keras.Input((6,)), head()])
    model.compile("sgd")
    report = kd.compare(model, X, "mixed_float16", y=300 + Y)
    assert (names(report.faults), report.culprit.verdict) == (["loss:compute_loss"], "nonfinite")
    assert "give the last layer dtype='float32'" in report.culprit.cause
    kd.compare(model, X, "mixed_float16", y=Y).assert_ok(strict=True)


def test_the_share_of_an_update_that_rounds_away_is_that_of_real_training():
    with policy("bfloat16"):
        model = compiled(head(), optimizer=keras.optimizers.SGD(1e-3))
    report = kd.compare(model, X, "eager", y=Y)
    assert report.culprit.name == "update:head/kernel"
    wanted = np.abs(report.values(report.culprit.index).reference)
    before = np.float32(model.get_weights()[0])
    model.train_on_batch(X, Y)
    lost = wanted[before == np.float32(model.get_weights()[0])].sum() / wanted.sum()
    assert report.culprit.cause == (
        f"{lost:.0%} of this update rounds away in bfloat16; use mixed_bfloat16."
    )
    kd.compare(model, X, "mixed_bfloat16", y=Y).assert_ok(strict=True)


@pytest.mark.parametrize("rate", [1e-3, 2e-3, 3e-3, 0.1])
def test_adam_moves_no_bfloat16_weight_at_any_rate(rate):
    with policy("bfloat16"):
        model = compiled(head(), optimizer=keras.optimizers.Adam(rate))
    report = kd.compare(model, X, "eager", y=Y)
    assert names(report.faults) == ["update:head/kernel", "update:head/bias"]
    assert report.culprit.cause == (
        "100% of this update is lost in bfloat16, where beta_2=0.999 rounds to 1; "
        "use mixed_bfloat16."
    )
    before = model.get_weights()
    model.train_on_batch(X, Y)
    np.testing.assert_equal(model.get_weights(), before)


WARM_UP = keras.optimizers.schedules.PolynomialDecay(0.0, 10, 0.1)


@pytest.mark.parametrize(("rate", "period"), [(0.01, 4), (WARM_UP, None), (WARM_UP, 3)])
def test_a_step_that_moves_no_weight_hides_no_wrong_update(rate, period, worker):
    optimizer = models.OffOptimizer((5,), rate, gradient_accumulation_steps=period)
    report = kd.compare(compiled(optimizer=optimizer), X, ELSEWHERE, y=Y)
    assert names(report.faults) == ["update:hidden/bias"]
    assert report.culprit.cause.startswith("at the next step that moves weights, the change of")
    assert report.culprit.own_error == pytest.approx(0.05, rel=0.01)


def test_an_optimizer_that_never_moves_a_weight_is_said_to():
    report = kd.compare(compiled(optimizer=keras.optimizers.SGD(0.0)), X, "mixed_float16", y=Y)
    assert "The optimizer moves no weight, so only its own state" in report.not_compared[-1]


def test_a_metric_that_raises_on_the_target_is_named_and_the_others_are_checked():
    def picky(y, predictions):
        if models.is_elsewhere():
            raise ValueError("not here")
        return ops.mean(predictions, -1)

    report = kd.compare(compiled(metrics=["mae", picky, "mse"]), X, ELSEWHERE, y=Y)
    verdicts = {each.name: each.verdict for each in report.step_rows if each.part == "metric"}
    assert verdicts == {"metric:mae": "ok", "metric:picky": "unchecked", "metric:mse": "ok"}
    assert str(report).startswith("metric:picky raises on the target.")


def test_adams_second_moment_underflows_in_float16_where_sgd_is_fine():
    x, y = X / 100, Y / 100
    report = kd.compare(compiled(head(), optimizer="adam"), x, "float16", y=y)
    assert report.culprit.cause.startswith("Adam's second moment underflows in float16")
    assert {fault.part for fault in report.faults} == {"update"}
    kd.compare(compiled(head(), optimizer="adam"), x, "mixed_float16", y=y).assert_ok(strict=True)
    kd.compare(compiled(head(), optimizer=keras.optimizers.SGD(0.5)), X, "float16", y=Y).assert_ok()


def test_a_moving_mean_that_cannot_move_is_named():
    start = keras.initializers.Constant(16)
    model = compiled(layers.BatchNormalization(moving_mean_initializer=start, name="norm"), x=Y)
    report = kd.compare(model, 20 + 4 * Y, "bfloat16", y=Y)
    assert report.culprit.name == "state:norm/moving_mean"
    assert "rounds away in bfloat16" in report.culprit.cause
    assert (
        row(kd.compare(model, 20 + 4 * Y, "mixed_bfloat16", y=Y), report.culprit.name).verdict
        == "ok"
    )


@pytest.mark.parametrize("target", ["mixed_float16", "mixed_bfloat16", OTHER_BACKEND])
def test_the_moving_mean_of_centred_values_is_no_fault(target, worker):
    norms = [layers.BatchNormalization(name=name) for name in ("first", "second")]
    model = compiled(norms[0], head(use_bias=False), norms[1])
    report = kd.compare(model, X, target, y=Y)
    mean = row(report, "state:second/moving_mean")
    assert np.abs(report.values(mean.index).reference).max() < 1e-8
    assert mean.verdict == "ok"


@only_on("tensorflow")
def test_a_metric_that_counts_nan_differently_under_xla_is_named():
    x = np.where(np.arange(16)[:, None] % 2, Y, np.float32([np.nan, 1, 1]) * Y)
    model = compiled(
        layers.EinsumDense("ab,b->ab", 3),
        x=x,
        loss=lambda y, scores: ops.mean(scores[:, 1:] ** 2, -1),
        metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2, name="top")],
    )
    report = kd.compare(model, x, "xla", y=CLASSES % 2 + 1)
    assert names(report.faults) == ["metric:top"]
    assert "hold NaN or Inf" in report.culprit.cause


def test_a_loss_gradient_at_fault_comes_with_both_gradients(worker):
    model = compiled(loss=models.off_gradient_loss)
    report = kd.compare(model, X, ELSEWHERE, y=Y)
    reference, target = report.values(report.culprit.index).gradients
    expected = 2 * (model.predict(X, verbose=0) - Y) / Y.size
    np.testing.assert_allclose([reference, target], [expected, 1.05 * expected], atol=1e-6)
