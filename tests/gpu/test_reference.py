"""The reference really runs on the CPU, and what can't is `unchecked`."""

from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from kerasdebug.capture.backend import load_backend
from kerasdebug.internals.keras import backend_module
from tests.gpu.support import DEVICE, NEEDS_GPU, needs_cudnn, needs_stand_in
from tests.stand_ins import CUDNN
from tests.support import (
    BACKEND,
    IS_OLDEST_KERAS,
    Block,
    chain,
    names,
    normal,
    only_on,
    row,
    run_python,
    to_numpy,
)

pytestmark = NEEDS_GPU
X = normal(8, 5, 4)


def device_of(tensor):
    return load_backend().device_of(tensor)


@needs_stand_in
@pytest.mark.parametrize("use_cudnn", ["auto", True])
@needs_cudnn
def test_a_fault_in_cudnn_is_found(use_cudnn):
    model = chain(X, layers.LSTM(6, use_cudnn=use_cudnn, name="lstm"), layers.Dense(2))
    kd.compare(model, X, "gpu", training=True).assert_ok(strict=True)
    with mock.patch.object(CUDNN, "factor", 1.05):
        assert names(kd.compare(model, X, "gpu").faults) == ["lstm"]
    assert model.get_layer("lstm").use_cudnn == use_cudnn


@pytest.mark.parametrize(
    "target",
    {"tensorflow": ["cpu+xla", "gpu+xla", "litert", "onnx"], "jax": ["cpu+xla"]}.get(BACKEND, []),
)
def test_recurrent_layers_compile_and_convert_on_a_machine_with_a_gpu(target):
    pytest.importorskip({"litert": "ai_edge_litert", "onnx": "tf2onnx"}.get(target, BACKEND))
    model = chain(X, layers.GRU(3, return_sequences=True), layers.LSTM(3), layers.Dense(2))
    kd.compare(model, X, target).assert_ok()


class PositionalEncoding(layers.Layer):
    def build(self, shape):
        table = load_backend().place(normal(1, 9, shape[-1], seed=5), DEVICE)
        self.table = ops.sin(table)

    def call(self, x):
        return x + self.table[:, : x.shape[1]]


def test_a_constant_from_build_follows_the_reference():
    model = chain(X, layers.Dense(4), PositionalEncoding(name="position"), layers.Dense(2))
    kd.compare(model, X, "gpu", training=True).assert_ok(strict=True)
    assert device_of(model.get_layer("position").table) == DEVICE


@only_on("torch")
def test_a_wrapped_module_and_a_closure_follow_the_reference():
    import torch

    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += 1
            return x * self.total

    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(5), Counting())
    wrapped, shift = layers.TorchModuleWrapper(module), ops.convert_to_tensor(normal(4))
    closure = layers.Lambda(lambda x: x + shift, output_shape=(5, 4))
    model = keras.Sequential([wrapped, closure, layers.Dense(2)])
    model(X)
    before = {name: to_numpy(x) for name, x in module.state_dict().items()}
    kd.compare(model, X, "gpu", training=True).assert_ok(strict=True)
    for name, value in module.state_dict().items():
        assert device_of(value) == DEVICE
        np.testing.assert_array_equal(to_numpy(value), before[name])


@only_on("torch")
def test_a_model_on_the_cpu_takes_its_constants_to_the_accelerator():
    with keras.device("cpu"):
        shift = ops.convert_to_tensor(normal(4))
        model = chain(X, layers.Lambda(lambda x: x + shift, output_shape=(5, 4)), layers.Dense(2))
    kd.compare(model, X, "gpu").assert_ok(strict=True)


class CustomKernel(layers.Dense):
    """Like a Triton kernel, it takes no tensor from the CPU."""

    def call(self, x):
        if not load_backend().is_traced(x) and device_of(x) != DEVICE:
            raise ValueError("Pointer argument cannot be accessed")
        return super().call(x)


def test_a_layer_that_runs_only_on_the_accelerator_is_unchecked_and_the_rest_is_checked():
    block = Block(CustomKernel(4, name="kernel"), name="block")
    model = chain(X, layers.Dense(4), block, layers.Dense(2))
    model.compile("sgd", "mse")
    report = kd.compare(model, X, "gpu", y=normal(8, 5, 2))
    assert names(report.unchecked) == ["block/kernel"]
    assert f"runs only on {DEVICE}" in report.unchecked[0].cause
    assert "Pointer argument" in report.unchecked[0].cause
    assert report.ok
    assert report.layers[0].backward.verdict == "ok"


def test_inputs_that_fit_on_neither_device_are_still_an_error():
    with pytest.raises(kd.UsageError, match="shape"):
        kd.compare(chain(X, layers.Dense(2)), normal(8, 5, 3), "gpu")


class Escapes(layers.Layer):
    def call(self, x):
        with load_backend().on_device(DEVICE):
            y = ops.tanh(load_backend().place(x, DEVICE))
        return y * 2 if BACKEND == "tensorflow" else y  # There, the result comes back by itself.

    def compute_output_shape(self, shape):
        return shape


def test_a_layer_that_moves_its_work_to_the_accelerator_is_not_compared_with_itself():
    report = kd.compare(chain(X, layers.Dense(4), Escapes(name="away")), X, "gpu")
    assert names(report.unchecked) == ["away"]
    assert f"ran on {DEVICE}" in row(report, "away").cause


@only_on("jax", "torch")
def test_flash_attention_is_compared_with_plain_attention():
    functions = backend_module(BACKEND, "nn")
    attention, flashed = functions.dot_product_attention, []

    def flash(query, *args, flash_attention, **kwargs):
        if flash_attention and not load_backend().is_traced(query):
            flashed.append(device_of(query))
        return attention(query, *args, flash_attention=False, **kwargs)

    with mock.patch.object(functions, "dot_product_attention", flash):
        inputs = keras.Input((5, 4))
        outputs = layers.MultiHeadAttention(2, 8, flash_attention=True)(inputs, inputs)
        flashed.clear()
        kd.compare(keras.Model(inputs, outputs), X, "gpu").assert_ok(strict=True)
    assert set(flashed) == {DEVICE}


@only_on("tensorflow")
def test_xla_on_the_cpu_reaches_variables_on_the_gpu():
    import tensorflow as tf

    class Raw(layers.Layer):
        def build(self, shape):
            self.factor = tf.Variable(3.0)

        def call(self, x):
            return x * self.factor + keras.random.normal((4,))  # From the global seed.

    model = chain(X, Raw(name="raw"), layers.Dense(2))
    model(X)
    kd.compare(model, X, "cpu+xla").assert_ok(strict=True)


@needs_stand_in
@only_on("tensorflow")
@pytest.mark.skipif(IS_OLDEST_KERAS, reason="this Keras doesn't transpose them on any machine")
def test_channels_first_convolutions_run_on_the_cpu_without_onednn(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    run_python("""
        from tests import stand_ins
        stand_ins.install()
        import keras, kerasdebug as kd
        from tests.support import chain, normal
        x, first = normal(2, 3, 6, 6), {"data_format": "channels_first"}
        stack = keras.layers.Conv2D(4, 3, **first), keras.layers.DepthwiseConv2D(3, **first)
        kd.compare(chain(x, *stack), x, "cpu+mixed_bfloat16").assert_ok(strict=True)
    """)
