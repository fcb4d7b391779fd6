"""Models of stock layers that really give other numbers somewhere. No fault is planted.

The culprits and the right sides are model-labelled. The tests and the benchmarks run them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers as L

Built = tuple[keras.Model, Any]
BOTH = ("reference", "target")


@dataclass(frozen=True)
class Case:
    """The layer at fault is always named "culprit". `until` is the last Keras that has the bug.

    Where it depends on the processor, `occurs` tells without kerasdebug whether this one has it.
    `right` has the sides whose answer is correct, or defensible.
    """

    build: Callable[[], Built]
    target: str
    phase: str = "forward"
    reference: str | None = None
    until: tuple[int, int] | None = None
    occurs: Callable[[], bool] = lambda: True
    right: tuple[str, ...] = ("reference",)

    @property
    def name(self) -> str:
        return self.build.__name__

    @property
    def is_runtime(self) -> bool:
        return self.target.startswith(("litert", "onnx"))

    @property
    def is_present(self) -> bool:
        version = tuple(int(part) for part in keras.__version__.split(".")[:2])
        return (self.until is None or version <= self.until) and self.occurs()


def normal(*shape: int, scale: float = 1.0) -> Any:
    return np.float32(scale * np.random.default_rng(1).standard_normal(shape))


def padded(*shape: int) -> Any:
    """Every other example is all zeros, which stays zero while the biases are."""
    return normal(*shape) * (np.arange(shape[0]) % 2)[:, None].astype("float32")


def with_one_nan() -> Any:
    x = normal(4, 6, 3)
    x[1, 2, 0] = np.nan
    return x


def wired(x: Any, wire: Callable[[Any], Any]) -> Built:
    """The weights come from NumPy, so that they are the same on every backend."""
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(inputs, wire(inputs))
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("kernel", "embeddings"):
            fan_in = np.prod(weight.shape[:-1]) if weight.name == "kernel" else 1
            weight.assign(np.float32(random.standard_normal(weight.shape) / np.sqrt(fan_in)))
    return model, x


def stacked(x: Any, *stack: Any) -> Built:
    def wire(hidden: Any) -> Any:
        for layer in stack:
            hidden = layer(hidden)
        return hidden

    return wired(x, wire)


def between_convolutions(size: int, layer: Any) -> Built:
    before = L.Conv2D(4, 3, padding="same"), L.Activation("tanh")
    return stacked(
        normal(4, size, size, 3), *before, layer, L.Conv2D(4, 3), L.Flatten(), L.Dense(4)
    )


def looked_up(ids: Any, rows: int) -> Built:
    table = L.Embedding(rows, 8, name="culprit")
    head = L.Dense(8, "tanh"), L.GlobalAveragePooling1D(), L.Dense(4)
    return stacked(ids, L.Flatten(), table, *head)


def nan_through_a_maximum() -> Built:
    pool = L.GlobalMaxPooling1D(name="culprit")
    return stacked(with_one_nan(), L.Dense(8), L.Dense(8), pool, L.Dense(8), L.Dense(4))


def torch_bicubic() -> Built:
    """Torch has another cubic kernel."""
    return between_convolutions(8, L.Resizing(13, 13, "bicubic", name="culprit"))


def jax_embedding_out_of_range() -> Built:
    """XLA clamps an id past the table's end, and JAX gives NaN."""
    ids = np.random.default_rng(1).integers(0, 20, (4, 2, 3), "int32")
    ids[2, 1, 0] = 20
    return looked_up(ids, 20)


def jax_maximum_tie_grad() -> Built:
    """At a tie JAX shares the gradient out, and TensorFlow gives it to the first input."""

    def wire(inputs: Any) -> Any:
        hidden = L.Dense(8, "tanh")(inputs)
        larger = L.Maximum(name="culprit")([L.Dense(8)(hidden), L.Dense(8)(hidden)])
        return L.Dense(4)(L.Dense(8, "tanh")(larger))

    return wired(padded(8, 6), wire)


def xla_global_max_nan() -> Built:
    """XLA's maximum drops a NaN."""
    return nan_through_a_maximum()


def unit_norm(scale: float, width: int, activation: str) -> Built:
    before = L.Dense(width, activation), L.Dense(width)
    norm = L.UnitNormalization(name="culprit")
    return stacked(normal(8, 6, scale=scale), *before, norm, L.Dense(8, "tanh"), L.Dense(4))


def f16_unit_norm_grad() -> Built:
    """For short vectors, the inverse square root's slope overflows."""
    return unit_norm(0.005, 8, "tanh")


def f16_unit_norm_overflow() -> Built:
    """For long vectors, the sum of squares does."""
    return unit_norm(300, 16, "relu")


def f16_attention_overflow() -> Built:
    """Unscaled scores overflow, and their softmax is NaN."""

    def wire(inputs: Any) -> Any:
        hidden = L.Dense(16)(L.Dense(16, "relu")(inputs))
        attended = L.Attention(name="culprit")([hidden, hidden])
        return L.Dense(4)(L.GlobalAveragePooling1D()(attended))

    return wired(normal(4, 6, 8, scale=100), wire)


def bf16_float_token_ids() -> Built:
    """Ids that are floats get rounded on their way to the table."""
    return looked_up(np.float32(np.random.default_rng(1).integers(0, 2000, (4, 2, 3))), 2048)


def litert_softplus_overflow() -> Built:
    """The converted softplus starts with an exponential."""
    softplus = L.Activation("softplus", name="culprit")
    return stacked(normal(8, 6, scale=80), L.Dense(8), L.Dense(8), softplus, L.Dense(8), L.Dense(4))


def int8_concat_ranges() -> Built:
    """One int8 scale serves both branches, and wipes out the small one."""

    def wire(inputs: Any) -> Any:
        branches = [L.Rescaling(200.0)(L.Dense(4)(inputs)), L.Dense(4, "sigmoid")(inputs)]
        joined = L.Concatenate(name="culprit")(branches)
        return L.ZeroPadding1D((0, 1))(L.Cropping1D((1, 0))(joined))

    return wired(normal(8, 6, 4), wire)


def onnx_global_max_nan() -> Built:
    """ONNX Runtime's maximum can skip a NaN."""
    return nan_through_a_maximum()


def old_torch_deconv_same() -> Built:
    """A strided transposed convolution with "same" padding is shifted by a pixel."""
    return between_convolutions(6, L.Conv2DTranspose(4, 3, 2, "same", name="culprit"))


def jax_celu_zero_grad() -> Built:
    """TensorFlow's CELU has a slope of 2 at zero, so here the reference is the wrong side."""
    celu = L.Activation("celu", name="culprit")
    return stacked(padded(8, 6), L.Dense(8), celu, L.Dense(8), L.Activation("tanh"), L.Dense(4))


def old_torch_layer_norm_offset() -> Built:
    """A variance in one pass loses its digits beside a large mean."""
    before = L.Dense(32), L.Rescaling(1.0, offset=1000.0)
    norm = L.LayerNormalization(name="culprit")
    return stacked(normal(8, 6), *before, norm, L.Dense(8, "tanh"), L.Dense(4))


def torch_attention_padding_grad() -> Built:
    """At padded positions torch gives zeros, but lets a gradient through to the values."""
    ids = np.random.default_rng(1).integers(1, 9, (4, 5), "int32")
    ids[1:, 3:] = 0

    def wire(inputs: Any) -> Any:
        hidden = L.Dense(8)(L.Embedding(9, 8, mask_zero=True)(inputs))
        return L.Dense(4)(L.MultiHeadAttention(2, 4, name="culprit")(hidden, hidden))

    return wired(ids, wire)


def jax_selu_zero_grad() -> Built:
    """At zero, TensorFlow takes SELU's right slope and JAX its left."""
    selu = L.Activation("selu", name="culprit")
    return stacked(padded(8, 6), L.Dense(8), selu, L.Dense(8, "tanh"), L.Dense(4))


def bf16_long_average() -> Built:
    """A pool of 1,024 values is added up in 16 bits."""
    pool = L.AveragePooling2D(32, name="culprit")
    before = L.Dense(8, "relu")
    return stacked(normal(2, 32, 32, 3), before, pool, L.Flatten(), L.Dense(4))


def sums_in_16_bits() -> bool:
    """oneDNN adds up in float32 on a processor that has instructions for bfloat16."""
    mean = L.AveragePooling2D(32, dtype="mixed_bfloat16")(np.full((2, 32, 32, 8), 0.3))
    return not np.allclose(np.float32(mean), 0.3, rtol=0.02)


def f16_large_variance() -> Built:
    """The stored variance doesn't fit."""
    norm = L.Normalization(mean=0.0, variance=400.0**2, name="culprit")
    return stacked(normal(8, 6, scale=400), L.Dense(8), norm, L.Dense(4))


def bf16_years() -> Built:
    """Near 2,000, bfloat16's steps of 8 are most of a feature's spread."""
    norm = L.Normalization(mean=2000.0, variance=12.0**2, name="culprit")
    return stacked(normal(64, 6, scale=12) + 2000, norm, L.Dense(8, "tanh"), L.Dense(4))


def litert_unit_norm_short() -> Built:
    """The fused kernel has an epsilon of its own."""
    return unit_norm(1e-7, 8, "tanh")


def fuses_unit_norm() -> bool:
    """TensorFlow 2.18's converter leaves the operations as they are."""
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    x = normal(2, 8, scale=1e-7)
    layer = tf.function(L.UnitNormalization(), [tf.TensorSpec(x.shape)], autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([layer.get_concrete_function()])
    runtime = Interpreter(model_content=converter.convert())
    runtime.allocate_tensors()
    runtime.set_tensor(runtime.get_input_details()[0]["index"], x)
    runtime.invoke()
    found = runtime.get_tensor(runtime.get_output_details()[0]["index"])
    return not np.allclose(found, layer(x), rtol=0.01)


def int8_causal_mask() -> Built:
    """The mask's constant shares a scale with the scores, and leaves nothing of them."""

    def wire(inputs: Any) -> Any:
        hidden, attention = L.Dense(8)(inputs), L.MultiHeadAttention(2, 4, name="culprit")
        return L.Dense(4)(attention(hidden, hidden, use_causal_mask=True))

    return wired(normal(4, 6, 5, scale=0.5), wire)


def int8_log_of_power() -> Built:
    """Small squares round to zero, and their logarithm is far too low."""
    log = L.Lambda(lambda x: keras.ops.log(x * x + 1e-6), name="culprit")
    return stacked(normal(32, 6), L.Dense(16), log, L.Dense(8, "relu"), L.Dense(4))


def int8_log_of_softmax() -> Built:
    """Probabilities come in steps of 1/256, which a logarithm can't do with."""
    log = L.Lambda(lambda x: keras.ops.log(x + 1e-7))
    return stacked(normal(32, 6, scale=4), L.Dense(8), L.Softmax(name="culprit"), log)


CASES = [
    Case(xla_global_max_nan, "xla"),
    Case(f16_unit_norm_grad, "mixed_float16", "backward"),
    Case(f16_unit_norm_overflow, "mixed_float16"),
    Case(f16_attention_overflow, "mixed_float16"),
    Case(bf16_float_token_ids, "mixed_bfloat16"),
    Case(f16_large_variance, "mixed_float16"),
    Case(bf16_long_average, "mixed_bfloat16", occurs=sums_in_16_bits),
    Case(bf16_years, "mixed_bfloat16"),
    Case(jax_embedding_out_of_range, "jax", reference="xla", right=BOTH),
    Case(jax_maximum_tie_grad, "jax", "backward", right=BOTH),
    Case(jax_celu_zero_grad, "jax", "backward", right=("target",)),
    Case(jax_selu_zero_grad, "jax", "backward", right=BOTH),
    Case(torch_bicubic, "torch", right=BOTH),
    Case(torch_attention_padding_grad, "torch", "backward"),
    Case(old_torch_deconv_same, "torch", until=(3, 11)),
    Case(old_torch_layer_norm_offset, "torch", until=(3, 10)),
    Case(litert_softplus_overflow, "litert"),
    Case(litert_unit_norm_short, "litert", occurs=fuses_unit_norm),
    Case(int8_concat_ranges, "litert:int8"),
    Case(int8_causal_mask, "litert:int8"),
    Case(int8_log_of_power, "litert:int8"),
    Case(int8_log_of_softmax, "litert:int8"),
    Case(onnx_global_max_nan, "onnx"),
]
