"""Inputs on which it is easy to pass in silence, accuse the wrong layer, or give useless advice."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from kerasdebug.capture.watcher import Watcher
from kerasdebug.checker import checker
from tests.support import BadGradient, Scaled, chain, names, normal, only_on, row

pytestmark = pytest.mark.every_backend

X = normal(32, 8)


def twins(build, x=X):
    """Two models with the same weights, for `compare`: a right one, and one with a fault."""
    return chain(x, *build(False)), x, chain(x, *build(True))


def test_a_batch_of_zeros_proves_nothing_even_behind_a_softmax():
    def build(is_faulty):
        return (
            layers.Dense(4, name="dense"),
            Scaled(1.0 + is_faulty, name="scale"),
            layers.Softmax(),
        )

    report = kd.compare(*twins(build, 0 * X))
    assert names(report.unchecked) == ["dense", "scale"]
    assert not report.ok
    assert "the batch is all zeros" in str(report)
    assert names(kd.compare(*twins(build)).faults) == ["scale"]


def test_zeros_that_a_layer_makes_from_real_inputs_are_checked():
    x = -np.abs(X)
    kd.compare(chain(x, layers.ReLU()), x, "mixed_float16").assert_ok(strict=True)


@pytest.mark.parametrize("factor", [1.03, 1.4])
def test_tolerance_also_raises_the_limits_that_are_shares(factor):
    sides = twins(lambda is_faulty: [Scaled(factor if is_faulty else 1.0)])
    assert not kd.compare(*sides, tolerance=100).ok
    kd.compare(*sides, tolerance=1e5, gradients=True).assert_ok(strict=True)


@only_on("tensorflow")
@pytest.mark.parametrize("fault", ["none", "makes", "takes"])
def test_complex_tensors_are_judged_and_stored(fault, tmp_path):
    import tensorflow as tf

    def step(name, function, shape):
        def call(z):
            is_faulty = name == fault and not tf.executing_eagerly()
            return tf.math.conj(function(z)) if is_faulty else function(z)

        return layers.Lambda(call, shape, name=name)

    model = chain(
        X,
        layers.Dense(5),
        step("makes", lambda x: tf.signal.fft(tf.cast(x, "complex64")), (5,)),
        step("takes", lambda z: tf.cast(z, "complex64") ** 2, (5,)),
        layers.Lambda(lambda z: tf.math.imag(tf.cast(z, "complex64")), (5,)),
    )
    model.compile("sgd", "mse")
    model.fit(X, X[:, :5], verbose=0, callbacks=[kd.DiffCallback(tmp_path, target="graph")])
    report = kd.read(tmp_path)[0].report(0)
    assert names(report.faults) == ([] if fault == "none" else [fault])
    if report.culprit:
        values = report.values(report.culprit.index)
        np.testing.assert_allclose(values.target, np.conj(values.reference), atol=1e-4)


class SkipsSome(layers.Layer):
    """Stochastic depth, with the shortcut inside. `in_half` scales the branch in 16 bits."""

    def __init__(self, in_half=1.0, **kwargs):
        super().__init__(**kwargs)
        self.in_half, self.seeds = in_half, keras.random.SeedGenerator(3)

    def call(self, x):
        chance = keras.random.uniform((ops.shape(x)[0], 1), dtype=x.dtype, seed=self.seeds)
        factor = 1.0 if self.compute_dtype == "float32" else self.in_half
        return x + factor * ops.tanh(x) * ops.floor(chance + 0.8)


def test_a_draw_that_rounding_flips_is_no_fault_and_hides_none():
    x = normal(2048, 4)
    healthy = kd.compare(
        chain(x, SkipsSome(name="skip"), layers.Dense(2)), x, "mixed_bfloat16", training=True
    )
    values = healthy.values(0)
    assert np.abs(values.target - values.reference).max() > 0.3  # An example really flipped.
    assert (healthy.ok, row(healthy, "skip").forward.verdict) == (True, "ok")
    faulty = kd.compare(chain(x, SkipsSome(1.2, name="skip")), x, "mixed_bfloat16", training=True)
    assert names(faulty.faults) == ["skip"]


class Parent(layers.Layer):
    """It calls its sublayer only in `dtypes`, and else does the same work itself."""

    def __init__(self, inner, dtypes=("float32", "float16"), slope=1.0, **kwargs):
        super().__init__(**kwargs)
        self.inner, self.dtypes, self.slope = inner, dtypes, slope

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        y = BadGradient.call(self, x) * 3
        return x * (self.inner(y) if self.compute_dtype in self.dtypes else self.inner.call(y))

    factor, only_in = property(lambda self: self.slope), "float16"


class OnlyFloat32(layers.Layer):
    def call(self, x):
        if self.compute_dtype != "float32":
            raise TypeError("no kernel")
        return ops.tanh(x)


@pytest.mark.parametrize(("slope", "faults"), [(1.0, []), (2.0, ["parent"])])
@pytest.mark.parametrize(
    "build",
    [
        lambda slope: Parent(OnlyFloat32(), slope=slope, name="parent"),
        lambda slope: Parent(layers.Dense(8, "tanh"), ["float32"], slope, name="parent"),
        lambda slope: Parent(layers.Dense(8, "tanh"), ["float16"], slope, name="parent"),
    ],
    ids=["it raises", "the target skips it", "the reference skips it"],
)
def test_a_parent_is_judged_on_its_own_gradient_whatever_its_sublayer_does(build, slope, faults):
    model = chain(X, layers.Dense(8), build(slope), layers.Dense(2))
    report = kd.compare(model, X, "mixed_float16", gradients=True)
    assert names(report.faults) == faults
    assert row(report, "parent").backward.verdict != "unchecked"


class FlakyGradient(layers.Layer):
    is_broken = True

    def call(self, x):
        is_half = self.compute_dtype == "bfloat16"

        @ops.custom_gradient
        def identity(x):
            def backward(*args, upstream=None):
                if is_half and FlakyGradient.is_broken:
                    raise RuntimeError("no kernel for this batch")
                return args[0] if upstream is None else upstream

            return x * 1, backward

        return identity(x)

    def compute_output_shape(self, shape):
        return shape


def test_a_gradient_that_raises_once_costs_only_the_rows_before_it_in_that_check(tmp_path):
    FlakyGradient.is_broken = True
    stack = layers.Dense(8, name="first"), FlakyGradient(name="flaky"), layers.Dense(8, name="last")
    model = chain(X, *stack)
    model.compile("sgd", "mse", run_eagerly=keras.backend.backend() != "jax")
    watch = kd.DiffCallback(tmp_path, target="eager+mixed_bfloat16", every_steps=1)
    mend = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(FlakyGradient, "is_broken", False)
    )
    with pytest.warns(kd.KerasDebugWarning, match="flaky"):
        model.fit(X, X, epochs=2, verbose=0, callbacks=[watch, mend])
    broken, mended = (kd.read(tmp_path)[0].report(step) for step in (0, 1))
    assert [x.backward.carried_error > 0 for x in broken.layers] == [False, False, True]
    assert [x.backward.carried_error > 0 for x in mended.layers] == [True, True, True]
    mended.assert_ok(strict=True)


def test_outputs_that_come_from_an_unshared_draw_do_not_agree():
    class Noisy(layers.Layer):
        def call(self, x):
            factor = 1 if self.compute_dtype == "float32" else 3
            return x * factor * float(np.random.default_rng().uniform(1, 2))

    report = kd.compare(chain(X, layers.Dense(4), Noisy(name="noisy")), X, "mixed_float16")
    assert (report.ok, report.output.verdict) == (False, "unchecked")
    assert np.isnan(report.output_error)


def test_fresh_draws_are_not_counted_as_rounding_noise():
    class Trembles(Scaled):
        rng = np.random.default_rng(0)

        def call(self, x):
            return x * self.factor + ops.cast(self.rng.normal(0, 1e-4, 8), "float32")

    report = kd.compare(*twins(lambda is_faulty: [Trembles(1 + 0.01 * is_faulty, name="layer")]))
    assert "random" in row(report, "layer").cause


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_following_the_advice_for_a_precision_word_clears_the_fault(dtype):
    norm = layers.UnitNormalization(dtype="float32", name="norm")
    model = chain(X, layers.Dense(32, dtype=dtype), norm)
    cause = kd.compare(model, 300 * X, "mixed_float16").culprit.cause
    assert "keep_float32='norm'" in cause
    assert ("give this layer" in cause) == (dtype == "float32")
    assert kd.compare(model, 300 * X, "mixed_float16", keep_float32="norm").ok


@pytest.mark.parametrize(
    ("owner", "name"), [(checker, "judge_rows"), (Watcher, "_exchange"), (Watcher, "_note")]
)
def test_a_bug_of_ours_is_not_blamed_on_the_model(owner, name, monkeypatch):
    model = chain(X, layers.Dense(2))
    monkeypatch.setattr(owner, name, lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kd.compare(model, X, "mixed_float16")


def test_a_gradient_fault_in_the_models_own_last_lines_is_named():
    class Tail(keras.Model):
        factor, only_in = 2.0, "float16"

        def __init__(self):
            super().__init__(name="tail")
            self.dense = layers.Dense(4)

        def call(self, x):
            return BadGradient.call(self, self.dense(x))

    report = kd.compare(Tail(), X, "mixed_float16", gradients=True)
    assert [(fault.name, fault.phase) for fault in report.faults] == [("tail", "backward")]
