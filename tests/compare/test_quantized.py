"""Quantized layers: those of `model.quantize`, and LiteRT's."""

from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from kerasdebug.diff import render
from tests.support import chain, names, normal, only_on, row, seeded, to_numpy

X = normal(32, 64)
# Older Keras has no int4.
MODES = [mode for mode in ("int8", "int4", "float8") if mode != "int4" or keras.version() >= "3.11"]


def perceptron(flaw=None):
    model = chain(
        X,
        layers.Dense(64, activation="relu", name="first"),
        layers.Dense(64, name="second"),
        layers.Dense(64, activation="relu", name="third"),
        layers.Dense(10, name="last"),
    )
    second, third = (model.get_layer(name).kernel for name in ("second", "third"))
    before, after = to_numpy(second).copy(), to_numpy(third).copy()
    if flaw == "weight":  # It multiplies zeros, and so only stretches its column's scale.
        before[:, 0], after[0, 3] = 0, 300
    if flaw == "channel":  # The float model computes the same as without it.
        before[:, 0] *= 1000
        after[0] /= 1000
    second.assign(before)
    third.assign(after)
    return model


def quantized(model, mode, only=None):
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    # Keras collects garbage after each layer, which takes seconds.
    with mock.patch("gc.collect"):
        (copy.get_layer(only) if only else copy).quantize(mode)
    return copy


@pytest.mark.parametrize("mode", MODES)
def test_a_healthy_quantized_model_raises_no_alarm(mode):
    model = perceptron()
    report = kd.compare(model, X, quantized(model, mode))
    report.assert_ok(strict=True)
    assert f"4 layers in {mode}" in str(report.target)
    assert report.output_error > 1e-3


@pytest.mark.every_backend
@pytest.mark.parametrize("flaw", ["weight", "channel"])
def test_the_layer_that_an_outlier_wrecks_is_named_and_ranked_first(flaw):
    model = perceptron(flaw)
    report = kd.compare(model, X, quantized(model, "int8"))
    assert [(fault.name, fault.verdict) for fault in report.faults] == [("third", "precision")]
    assert "outlier" in report.culprit.cause
    assert report.by_harm[0].name == "third"


def test_harm_is_the_output_error_with_that_layer_alone_quantized():
    model, errors = perceptron(), {}
    report, exact = kd.compare(model, X, quantized(model, "int8")), to_numpy(model(X))
    for name in ("first", "second", "third", "last"):
        moved = to_numpy(quantized(model, "int8", only=name)(X))
        errors[name] = np.linalg.norm(moved - exact) / np.linalg.norm(exact)
        assert row(report, name).harm == pytest.approx(errors[name], rel=1e-2)
    ranking = sorted(errors, key=errors.get, reverse=True)
    assert names(report.by_harm) == render.as_json(report)["by_harm"] == ranking
    for text in (str(report), report._repr_html_()):
        assert f"Most harm to the outputs: {ranking[0]} (" in text


def test_a_float_layer_among_quantized_ones_keeps_its_tight_limits():
    model = chain(X, layers.Dense(64), layers.LayerNormalization(name="norm"), layers.Dense(4))
    second = quantized(model, "int8")
    second.get_layer("norm").gamma.assign(np.full(64, 1.001, "float32"))
    report = kd.compare(model, X, second)
    assert [(fault.name, fault.verdict) for fault in report.faults] == [("norm", "wrong")]


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("word", "flaw", "culprit"),
    [
        ("litert:dynamic", "channel", "third"),  # It rounds its inputs.
        ("litert:int8", "channel", "second"),  # It rounds its outputs.
        ("litert:int8", "weight", "third"),
    ],
)
def test_litert_has_the_layer_that_an_outlier_wrecks_named(word, flaw, culprit):
    report = kd.compare(perceptron(flaw), X, word)
    assert [(fault.name, fault.verdict) for fault in report.faults] == [(culprit, "precision")]


@only_on("tensorflow")
def test_a_channel_that_rests_on_one_small_weight_is_no_fault():
    """On a 1 × 1 image only the kernel's centre acts, and the normalization enlarges its error."""
    x = normal(8, 1, 1, 256)
    model = chain(
        x,
        layers.DepthwiseConv2D(3, padding="same", use_bias=False, name="filter"),
        layers.BatchNormalization(momentum=0, epsilon=1e-6, name="norm"),
    )
    kernel = np.clip(normal(3, 3, 256, 1) / 3, -1, 1)
    kernel[1, 1] = np.sign(kernel[1, 1]) * 0.4
    kernel[0, 0, 0], kernel[1, 1, 0] = 1.0, 3.5 / 127  # Halfway between two steps.
    model.get_layer("filter").set_weights([kernel])
    model(x, training=True)
    report = kd.compare(model, x, "litert:dynamic")
    values = report.values(row(report, "norm").index)
    assert np.std((values.target - values.reference)[..., 0]) > 0.1
    assert report.ok


@pytest.mark.parametrize(("use", "faults"), [(0.3, []), (3, ["wide"])])
def test_one_channel_that_an_outlier_wipes_out_is_a_fault_if_the_outputs_need_it(use, faults):
    x = X.copy()
    x[:, 0] = 0
    model = chain(x, layers.Dense(2048, name="wide"), layers.Dense(4, name="head"))
    before, after = (to_numpy(layer.kernel).copy() for layer in model.layers[1:])
    before[0, 5], after[5] = 100, use * 2048**-0.5
    for layer, kernel in zip(model.layers[1:], (before, after), strict=True):
        layer.kernel.assign(kernel)
    report = kd.compare(model, x, quantized(model, "int8", only="wide"))
    values = report.values(row(report, "wide").index)
    assert np.std(values.target[:, 5]) < 0.3 * np.std(values.reference[:, 5])
    assert names(report.faults) == faults


@only_on("tensorflow")
def test_a_concatenation_answers_for_the_scale_that_it_forces_on_a_branch():
    x = keras.Input((64,))
    large = layers.Rescaling(300.0)(layers.Dense(4)(x))
    joined = layers.Concatenate(name="join")([large, layers.Dense(4, name="small")(x)])
    report = kd.compare(seeded(keras.Model(x, joined)), X, "litert:int8")
    assert names(report.faults) == ["join"]
    assert "4 of its 8 channels" in report.culprit.cause
    assert report.culprit.own_error < 0.02 < 1 < report.culprit.forward.channel_ratio


@only_on("tensorflow")
def test_an_offset_that_takes_up_the_range_is_named_and_not_the_layer_that_removes_it():
    offset = layers.Rescaling(1.0, 1000.0, name="offset")
    model = chain(
        X, layers.Activation("tanh"), offset, layers.LayerNormalization(), layers.Dense(4)
    )
    assert names(kd.compare(model, X, "litert:int8").faults) == ["offset"]


@only_on("tensorflow")
def test_values_that_earlier_rounding_pushes_out_of_range_are_not_held_against_a_layer():
    """Untrained normalizations amplify rounding until the last layers see other values."""
    x = normal(8, 32)
    stack = [(layers.Dense(32), layers.BatchNormalization(momentum=0), layers.ReLU()) for _ in x]
    stack += [(layers.Dense(32), layers.BatchNormalization(momentum=0), layers.ReLU()) for _ in x]
    model = chain(x, *(layer for block in stack for layer in block), layers.Dense(32))
    model(x, training=True)
    report = kd.compare(model, x, "litert:int8")
    assert report.output_error > 0.3
    assert not report.faults


@only_on("tensorflow")
def test_a_sigmoid_whose_logits_an_earlier_fault_pushes_out_of_range_is_not_accused():
    """LiteRT's int8 one-hot gives 0.5 where 0 belongs."""
    ids = keras.Input((), dtype="int32")
    hot = layers.CategoryEncoding(6, "one_hot", name="hot")(ids)
    head = layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.Constant(-0.1))
    model = keras.Model(ids, [head(hot), hot])
    report = kd.compare(model, np.arange(32, dtype="int32") % 6, "litert:int8")
    if report.output_error < 0.05:
        assert not report.faults
        pytest.skip("this LiteRT's int8 one-hot is right, so there is no earlier fault")
    assert names(report.faults) == ["hot"]


@only_on("tensorflow")
def test_a_word_is_never_told_to_calibrate_on_the_batch_that_it_was_calibrated_on():
    x = normal(16, 8) * np.float32([30] + [1] * 15)[:, None]
    model = chain(x, layers.Dense(8), layers.LayerNormalization(name="norm"), layers.Dense(4))
    report = kd.compare(model, x, "litert:int8")
    assert names(report.faults) == ["norm"]
    assert "outlier" in report.culprit.cause


def test_the_worst_layer_of_a_model_that_amplifies_all_rounding_is_not_accused():
    def build():
        stack = [layers.Dense(64, keras.ops.sin) for _ in range(4)]
        model = chain(X, *stack)
        for layer in stack[1:]:
            layer.kernel.assign(layer.kernel * 6)
        return model

    with mock.patch("gc.collect"):
        (second := build()).quantize("int8")
    report = kd.compare(build(), X, second)
    first, *others = (layer.harm for layer in report.by_harm)
    assert first > max(0.3, np.linalg.norm(others))
    assert not report.faults


def test_an_argmax_that_flips_at_near_ties_accuses_no_quantized_layer():
    x = normal(64, 64)

    def build():
        argmax = layers.Lambda(lambda x: keras.ops.argmax(x, -1))
        model = chain(x, logits := layers.Dense(64, name="logits"), argmax)
        twins = to_numpy(logits.kernel).copy()
        twins[:, -1] = twins[:, 0] + normal(64, scale=1e-3)
        logits.kernel.assign(twins * np.float32([9] + [1] * 62 + [9]))
        return model

    (second := build()).get_layer("logits").quantize("int8")
    report = kd.compare(build(), x, second)
    assert row(report, "logits").harm > 0.3
    assert not report.faults
