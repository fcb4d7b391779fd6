"""Faults of stock layers. Each is first shown to be real, without kerasdebug."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from tests.support import TRACED, chain, names, normal, only_on, policy, row, seeded, to_numpy

pytestmark = pytest.mark.every_backend


def assert_really_differs(build, precision):
    exact, x = build()
    with policy(precision):
        coarse, _ = build()
    assert not np.allclose(to_numpy(exact(x)), to_numpy(coarse(x)), rtol=0.2, atol=0.1)


def assert_clears(build, precision, **changes):
    """Build the model as a user would after reading the advice, and check it as it is."""
    with policy(precision):
        model, x = build(**changes)
    kd.compare(model, x, "eager").assert_ok(strict=True)


def long_vectors(dtype=None):
    x = normal(16, 12, scale=250.0)
    norm = layers.UnitNormalization(name="culprit", dtype=dtype)
    return chain(x, layers.Dense(24), norm, layers.Dense(8, "tanh"), layers.Dense(3)), x


def large_scores(dtype=None):
    x = normal(3, 5, 12, scale=90.0)
    inputs = keras.Input(x.shape[1:])
    hidden = layers.Dense(24)(inputs)
    hidden = layers.Attention(name="culprit", dtype=dtype)([hidden, hidden])
    return seeded(keras.Model(inputs, layers.Dense(3)(layers.Flatten()(hidden)))), x


def wide_variance(dtype=None):
    """Normalization casts its statistics when it is built, so a new policy alone misses this."""
    x = normal(16, 6, scale=1000.0)
    norm = layers.Normalization(name="culprit", dtype=dtype)
    norm.adapt(x)
    return chain(x, norm, layers.Dense(3)), x


@pytest.mark.parametrize("execution", sorted({"eager", TRACED}))
@pytest.mark.parametrize("build", [long_vectors, large_scores, wide_variance])
def test_an_overflow_names_its_layer_and_no_other(build, execution):
    assert_really_differs(build, "mixed_float16")
    report = kd.compare(*build(), f"{execution}+mixed_float16")
    assert names(report.faults) == ["culprit"]
    assert not report.unchecked
    assert report.culprit.cause.endswith(
        "give this layer dtype='float32', and check that with keep_float32='culprit'."
    )
    assert report.layers[-1].carried_error > 0.1 > 50 * report.layers[-1].own_error


@pytest.mark.parametrize("build", [long_vectors, large_scores, wide_variance])
def test_float32_for_that_layer_clears_the_overflow(build):
    assert_clears(build, "mixed_float16", dtype="float32")
    kd.compare(*build(), "mixed_float16", keep_float32="culprit").assert_ok(strict=True)


@pytest.mark.parametrize("build", [long_vectors, wide_variance])
def test_a_model_that_is_already_mixed_is_compared_with_float32(build):
    with policy("mixed_float16"):
        model, x = build()
    assert names(kd.compare(model, x, "eager").faults) == ["culprit"]


def test_the_cause_gives_the_true_sum_of_squares():
    model, x = long_vectors()
    largest = np.square(x @ model.get_weights()[0]).sum(axis=-1).max()
    cause = kd.compare(model, x, "mixed_float16").culprit.cause
    said = cause.removeprefix("its squares add up to ").split(", past float16's 65,504")[0]
    assert float(said.replace(",", "")) == pytest.approx(largest, rel=1e-4)


def float_ids(id_type="float32", dtype=None):
    x = np.random.default_rng(5).integers(0, 3000, (6, 2, 2)).astype(id_type)
    table = layers.Embedding(3100, 6, name="culprit", dtype=dtype)
    return chain(x, layers.Flatten(name="flat", dtype=dtype), table, layers.Dense(3)), x


def test_ids_that_are_rounded_on_the_way_blame_the_embedding():
    assert_really_differs(float_ids, "mixed_bfloat16")
    report = kd.compare(*float_ids(), "mixed_bfloat16")
    assert [(fault.name, fault.verdict) for fault in report.faults] == [("culprit", "precision")]
    assert (
        "integer dtype, or keep it and the layers that feed it in float32" in report.culprit.cause
    )
    assert_clears(float_ids, "mixed_bfloat16", id_type="int32")
    assert_clears(float_ids, "mixed_bfloat16", dtype="float32")


def test_ids_that_a_sequential_model_rounds_itself_are_found():
    """Without an Input, a Sequential casts its inputs to its first layer's compute dtype."""
    x = np.random.default_rng(5).integers(0, 3000, (6, 4)).astype("int32")
    with policy("mixed_bfloat16"):
        model = keras.Sequential([layers.Embedding(3100, 6, name="table"), layers.Dense(3)])
        model.build((None, 4))
    table = model.get_weights()[0]
    assert not np.allclose(to_numpy(model(x)), table[x] @ model.get_weights()[1], atol=0.01)
    report = kd.compare(model, x, "eager")
    assert [(fault.name, fault.verdict) for fault in report.faults] == [("table", "precision")]


def scaled(factor, input_scale=1.0):
    x = normal(16, 6, scale=input_scale)
    dense = layers.Dense(8, name="culprit")
    model = chain(x, dense, layers.Dense(8, name="next"), layers.Activation("tanh", name="last"))
    dense.kernel.assign(dense.kernel * factor)
    return model, x


@pytest.mark.parametrize(
    ("factor", "input_scale", "words"),
    [(1e3, 1e3, "its outputs reach"), (1, 1e5, "its inputs reach"), (1e-4, 1e-4, "too small")],
)
def test_values_outside_float16s_range_are_cleared_by_bfloat16(factor, input_scale, words):
    report = kd.compare(*scaled(factor, input_scale), "mixed_float16")
    assert names(report.faults) == ["culprit"]
    assert words in report.culprit.cause
    assert report.culprit.cause.endswith("use mixed_bfloat16.")
    assert row(report, "next").verdict == "unchecked"
    assert "culprit has already lost" in row(report, "next").cause
    assert not kd.compare(*scaled(factor, input_scale), "mixed_bfloat16").faults


def test_a_plain_operation_can_be_the_culprit():
    inputs = keras.Input((6,))
    total = ops.log(ops.sum(ops.exp(layers.Dense(8)(inputs)), axis=-1))
    report = kd.compare(seeded(keras.Model(inputs, total)), normal(32, 6, scale=8), "mixed_float16")
    assert [fault.kind for fault in report.faults] == ["Exp"]


@only_on("tensorflow")
def test_a_nan_that_xla_loses_in_a_maximum_is_found():
    import tensorflow as tf

    x = normal(3, 5, 4)
    x[2, 1, 3] = np.nan
    model = chain(x, layers.Dense(8), layers.GlobalMaxPooling1D(name="culprit"), layers.Dense(2))
    eager, compiled = model(x), tf.function(model, jit_compile=True)(x)
    differs = not np.array_equal(np.isnan(eager), np.isnan(compiled))
    report = kd.compare(model, x, "xla")
    assert np.isinf(report.output_error) == differs
    if not differs:
        assert not report.faults
        pytest.skip("this processor passes a NaN through a maximum alike on both sides")
    assert [(fault.name, fault.verdict) for fault in report.faults] == [("culprit", "nonfinite")]


def test_a_fault_that_shows_only_in_training_mode_is_found():
    years = np.float32(2000 + np.random.default_rng(0).integers(0, 12, (64, 4)))
    model = chain(years, layers.BatchNormalization(name="culprit"), layers.Dense(3))
    report = kd.compare(model, years, "mixed_bfloat16", training=True)
    assert [(fault.name, fault.verdict) for fault in report.faults] == [("culprit", "precision")]
    centred = years - 1980.3
    kd.compare(model, centred, "mixed_bfloat16", training=True).assert_ok(strict=True)


def test_an_added_loss_that_overflows_is_its_layers_fault():
    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(ops.sum(ops.square(x)))
            return x

    x = normal(64, 16)
    model = chain(x, Penalty(name="culprit"), layers.Dense(3))
    kd.compare(model, x, f"{TRACED}+mixed_float16").assert_ok(strict=True)
    report = kd.compare(model, 20 * x, f"{TRACED}+mixed_float16")
    assert [(fault.name, fault.verdict) for fault in report.faults] == [("culprit", "nonfinite")]
    assert report.culprit.cause.startswith("in the loss that it adds")


def test_nothing_but_nan_on_both_sides_is_no_pass():
    x = normal(8, 6)
    model = chain(x, layers.Dense(4), layers.Dense(4, name="dead"), layers.Dense(2, name="last"))
    model.get_layer("dead").bias.assign(np.full(4, np.nan, "float32"))
    report = kd.compare(model, x, "mixed_float16")
    assert (names(report.unchecked), report.ok) == (["dead", "last"], False)


def years(dtype=None):
    x = normal(64, 6, scale=12.0) + 2000
    norm = layers.Normalization(mean=2000.0, variance=144.0, name="culprit", dtype=dtype)
    return chain(x, norm, layers.Dense(8, "tanh"), layers.Dense(4)), x


def test_rounded_inputs_are_a_fault_below_a_quarter_where_they_make_up_the_outputs_error():
    assert_really_differs(years, "mixed_bfloat16")
    report = kd.compare(*years(), "mixed_bfloat16")
    assert names(report.faults) == ["culprit"]
    assert 0.1 < report.culprit.own_error < 0.25
    assert_clears(years, "mixed_bfloat16", dtype="float32")


def test_rounded_inputs_that_the_outputs_hardly_use_are_no_fault():
    model, x = years()
    model.layers[2].kernel.assign(model.layers[2].kernel / 100)
    model.layers[2].bias.assign(np.ones(8, "float32"))
    report = kd.compare(model, x, "mixed_bfloat16")
    assert report.ok
    assert row(report, "culprit").own_error > 0.1
