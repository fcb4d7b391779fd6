"""Healthy models raise no alarm, and leave no layer unchecked."""

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from tests import zoo
from tests.support import BACKEND, TRACED, chain, normal, only_on

pytestmark = pytest.mark.every_backend

TARGETS = [
    pytest.param("xla", marks=only_on("tensorflow", "jax")),
    "mixed_float16",
    "mixed_bfloat16",
]


def assert_healthy(report):
    report.assert_ok()
    # The CPU has no float16 attention on JAX.
    excused = BACKEND == "jax" and "mixed_float16" in str(report.target)
    assert all(excused and "raised" in layer.cause for layer in report.unchecked), report


@pytest.mark.parametrize("build", zoo.CALLABLE)
def test_every_kind_of_model_is_healthy_in_inference(build):
    keras.utils.set_random_seed(0)
    model, x, _, _ = build()
    assert_healthy(kd.compare(model, x, "mixed_float16"))


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_pure_16_bit_policies_round_the_weights_too(precision):
    keras.utils.set_random_seed(0)
    model, x, _, _ = zoo.sequential()
    report = kd.compare(model, x, f"{TRACED}+{precision}", training=True)
    assert_healthy(report)
    assert {layer.dtype for layer in report.layers} == {precision}
    assert {weight.dtype for weight in model.weights} == {"float32"}


@pytest.fixture(scope="module")
def mobilenet():
    keras.utils.set_random_seed(0)
    return keras.applications.MobileNetV2((32, 32, 3), alpha=0.35, weights=None, classes=10)


@pytest.mark.slow
@only_on("tensorflow", "torch")  # JAX compiles each eager operation, which takes minutes here.
@pytest.mark.parametrize("target", TARGETS)
def test_mobilenet_v2(mobilenet, target):
    report = kd.compare(mobilenet, normal(16, 32, 32, 3), target, training=True)
    assert len(report.layers) == len(mobilenet.layers) - 1
    assert_healthy(report)


@pytest.mark.parametrize("target", TARGETS)
def test_transformer(target):
    keras.utils.set_random_seed(0)
    ids = keras.Input((24,), dtype="int32")
    hidden = layers.Embedding(200, 32)(ids)
    for dropout in (0.0, 0.1):
        attention = layers.MultiHeadAttention(4, 8, dropout=dropout)
        hidden = layers.LayerNormalization()(
            hidden + attention(hidden, hidden, use_causal_mask=True)
        )
        wide = layers.Dropout(0.1)(layers.Dense(64, "gelu")(hidden))
        hidden = layers.LayerNormalization()(hidden + layers.Dense(32)(wide))
    model = keras.Model(ids, layers.Dense(200, "softmax")(hidden))
    x = np.random.default_rng(0).integers(0, 200, (4, 24)).astype("int32")
    assert_healthy(kd.compare(model, x, target, training=True))


@pytest.mark.parametrize("target", TARGETS)
def test_lstm(target):
    keras.utils.set_random_seed(0)
    stack = [layers.LSTM(24, return_sequences=True), layers.LSTM(24), layers.Dense(1)]
    model = keras.Sequential([keras.Input((40, 8)), *stack])
    assert_healthy(kd.compare(model, normal(8, 40, 8), target))


def test_a_large_mean_before_a_normalization_is_explained_by_rounding():
    x = normal(16, 32) + 20
    model = chain(x, layers.Activation("relu"), layers.LayerNormalization(), layers.Softmax())
    report = kd.compare(model, x, "mixed_bfloat16")
    assert_healthy(report)
    assert report.layers[1].own_error > 4 * 2**-8  # The first look alone would have failed it.


def test_matching_nans_are_no_fault():
    x = normal(8, 6)
    x[3, 2] = np.nan
    assert_healthy(kd.compare(chain(x, layers.Dense(4), layers.Dense(4)), x, "mixed_float16"))


def test_a_decision_that_rounding_flips_is_no_fault():
    inputs = keras.Input((16,))
    model = keras.Model(inputs, keras.ops.argmax(layers.Dense(50)(inputs), axis=-1))
    report = kd.compare(model, normal(2000, 16), "mixed_bfloat16")
    assert_healthy(report)
    assert report.output_error > 0


@pytest.mark.parametrize("examples", [1, 2])
def test_one_number_near_zero_is_no_fault(examples):
    model = chain(normal(1, 32), layers.Dense(1))
    for seed in range(25):
        assert_healthy(kd.compare(model, normal(examples, 32, seed=seed), "mixed_bfloat16"))


def test_operations_that_keras_compiles_for_itself_stay_compiled():
    """On a CPU, TensorFlow's own float16 mean is wrong and it has no grouped convolution."""
    x = normal(2, 64, 64, 4) + 3
    stack = [layers.Conv2D(4, 1, groups=2), layers.GlobalAveragePooling2D()]
    assert_healthy(kd.compare(chain(x, *stack), x, "mixed_float16"))


@pytest.mark.parametrize("target", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("examples", [1, 32])
def test_probabilities_near_zero_are_no_fault(target, examples):
    x = normal(examples, 16)
    model = chain(x, layers.Dense(1, "sigmoid"))
    model.layers[-1].bias.assign(np.float32([-22.3]))
    assert_healthy(kd.compare(model, x, target))


@pytest.mark.parametrize("decide", [lambda x: x > 0.3, keras.ops.round])
def test_a_threshold_that_rounding_crosses_is_no_fault(decide):
    x = normal(256, 16)
    model = chain(x, layers.Dense(16, "sigmoid"), layers.Lambda(decide))
    report = kd.compare(model, x, "mixed_bfloat16")
    assert_healthy(report)
    assert report.output_error > 0
