"""A model that a converter or a runtime rejects gives the reason, and the layer."""

import re
from importlib import metadata
from unittest import mock

import keras
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import kerasdebug as kd
from kerasdebug.targets.runtimes import rejection, target
from tests.support import chain, normal, only_on

pytestmark = only_on("tensorflow")

X = normal(6, 4)
needs_new_converter = pytest.mark.skipif(
    metadata.version("tensorflow").startswith("2.18."), reason="this release runs it"
)


def zeta(x):
    import tensorflow as tf

    return tf.math.zeta(x, x)


def wide_tanh(x):
    """LiteRT has a tanh, but not in float64."""
    return ops.cast(ops.tanh(ops.cast(x, "float64")), "float32")


def branch(x):
    return x if ops.sum(x * x) > 0 else -x


def loop(x):
    return ops.fori_loop(0, 3, lambda _, value: ops.tanh(value), x)


def over_zero(x):
    """The divisor rounds to zero in int8, which LiteRT notices only when it runs."""
    return x / (ops.relu(x) + 1e-4)


class Around(layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function
        self.first, self.last = layers.Dense(4, "tanh"), layers.Dense(4, "tanh")

    def call(self, x):
        return self.last(self.function(self.first(x)))

    def compute_output_shape(self, shape):
        return shape

    def build(self, shape):
        self.first.build(shape)
        self.last.build(shape)


def among_healthy(layer, before=2):
    healthy = [layers.Dense(4, "tanh") for _ in range(before + 2)]
    return chain(X, *healthy[:before], layer, *healthy[before:])


def nested(function):
    return keras.Sequential([layers.Lambda(function, (4,), name="odd")], name="inner")


def refusal(model, word):
    with pytest.raises(kd.UsageError) as caught:
        kd.compare(model, X, word)
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "word", "reason"),
    [
        (zeta, "litert", "Zeta"),
        (zeta, "onnx", "Zeta"),
        (wide_tanh, "litert", "Tanh"),
        (branch, "litert", "as a Python `bool`"),
        (branch, "onnx", "as a Python `bool`"),
        (loop, "litert:int8", "a loop crashes"),
        pytest.param(over_zero, "litert:int8", "DIV", marks=needs_new_converter),
    ],
)
def test_the_layer_is_named_whether_or_not_the_error_names_it(function, word, reason):
    text = refusal(among_healthy(nested(function)), word)
    assert "in layer 'inner/odd', " in text
    assert reason in text
    assert len(text) < 300


@pytest.mark.parametrize(("function", "reason"), [(wide_tanh, "'tf.Tanh'"), (branch, "Operator")])
def test_the_code_between_sublayers_is_their_parents(function, reason):
    model = among_healthy(Around(function, name="both"))
    assert f"in layer 'both', {reason}" in refusal(model, "litert")


def test_a_sublayer_answers_for_itself():
    model = among_healthy(Around(layers.Lambda(branch, (4,), name="odd"), name="both"))
    assert "in layer 'both/odd', Operator" in refusal(model, "litert")


def test_a_plain_operation_is_told_from_the_layers_that_use_its_kind():
    text = refusal(among_healthy(wide_tanh), "litert")
    assert re.search(r"in layer 'tanh(_\d+)?', 'tf.Tanh'", text), text


def test_a_subclassed_model_answers_for_its_own_code():
    class Model(Around, keras.Model):
        pass

    model = Model(wide_tanh)
    model(X)
    assert "in the model's own code, 'tf.Tanh'" in refusal(model, "litert")


def test_the_first_of_two_rejected_layers_comes_with_its_own_reason():
    model = chain(X, layers.Dense(4), nested(zeta), layers.Lambda(branch, (4,)))
    assert "in layer 'inner/odd', 'tf.Zeta'" in refusal(model, "litert")


def test_an_error_that_names_one_layer_takes_two_more_exports():
    with mock.patch.object(target, "export", wraps=target.export) as export:
        assert "'inner/odd'" in refusal(among_healthy(nested(zeta), before=9), "litert")
    assert export.call_count == 3


@pytest.mark.parametrize("named", ["first", "last"])
def test_an_error_that_names_a_healthy_layer_does_not_get_it_accused(named):
    model = chain(X, layers.Dense(4, name="first"), nested(zeta), layers.Dense(4, name="last"))
    with mock.patch.object(rejection, "_named_in", return_value={named}):
        assert "in layer 'inner/odd', " in refusal(model, "onnx")


def test_a_converter_that_rejects_everything_accuses_no_layer():
    import tensorflow as tf

    with mock.patch.object(tf.lite.TFLiteConverter, "convert", side_effect=OSError("no room")):
        text = refusal(among_healthy(layers.ReLU()), "litert")
    assert text == "'model' doesn't convert to litert: ValueError: no room."


@given(st.integers(1, 2000), st.data())
def test_the_search_finds_the_first_in_logarithmic_steps(total, data):
    first, asked = data.draw(st.integers(0, total)), set()
    assert rejection._first(lambda at: asked.add(at) or at >= first, total) == first
    assert len(asked) <= 2 * first.bit_length() + 1
