"""Healthy models, each with a batch. Pretrained weights come from Hugging Face."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers

from benchmarks.batches import Built, imagenet_photos, photos

# The smallest size that each takes, and a narrow variant where there is one.
_APPLICATIONS: dict[str, tuple[int, dict[str, Any]]] = {
    "MobileNet": (32, {"alpha": 0.25}),
    "MobileNetV2": (32, {"alpha": 0.35}),
    "MobileNetV3Small": (32, {"alpha": 0.75}),
    "VGG16": (32, {}),
    "ResNet50": (32, {}),
    "ResNet50V2": (32, {}),
    "EfficientNetB0": (32, {}),
    "EfficientNetV2B0": (32, {}),
    "Xception": (71, {}),
    "ConvNeXtTiny": (32, {}),
}
_TEXT = (
    "The ferry left the harbour an hour late, and by the time it reached the island the shops had "
    "closed. We walked up the hill to the only hotel, where the owner gave us soup and bread and "
    "told us that the next boat would not leave until Monday morning."
)


def application(name: str) -> Built:
    """Untrained, with moving statistics taken from the batch, so that inference works too."""
    keras.utils.set_random_seed(0)
    size, options = _APPLICATIONS[name]
    build = getattr(keras.applications, name)
    base = build(input_shape=(size, size, 3), weights=None, include_top=False, **options)
    hidden = layers.GlobalAveragePooling2D(name="pool")(base.output)
    model = keras.Model(base.input, layers.Dense(10, name="logits")(hidden), name=name)
    x = photos(8 if size == 32 else 2, size)
    if not name.startswith(("Efficient", "ConvNeXt", "MobileNetV3")):  # These scale for themselves.
        x = x / 127.5 - 1
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    dropouts = [layer for layer in model.layers if isinstance(layer, layers.Dropout)]
    with contextlib.ExitStack() as undo:
        for layer in (*norms, *dropouts):
            undo.enter_context(
                mock.patch.object(layer, "momentum" if layer in norms else "rate", 0)
            )
        model(x, training=True)
    return model, x


def _download(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def _tensors(repository: str) -> Callable[[str], Any]:
    from safetensors import safe_open

    file = safe_open(_download(repository, "model.safetensors"), "numpy")
    names = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118
    return lambda name: file.get_tensor(names[name])


def resnet18(size: int = 64) -> Built:
    """timm's resnet18.a1_in1k."""
    stored = _tensors("timm/resnet18.a1_in1k")

    def convolve(x: Any, name: str, norm_name: str, stride: int) -> Any:
        kernel = stored(f"{name}.weight").transpose(2, 3, 1, 0)
        if pad := len(kernel) // 2:
            x = layers.ZeroPadding2D(pad, name=f"{name}_pad")(x)
        conv = layers.Conv2D(kernel.shape[-1], len(kernel), stride, use_bias=False, name=name)
        norm = layers.BatchNormalization(epsilon=1e-5, name=norm_name)
        x = norm(conv(x))
        conv.set_weights([kernel])
        parts = ("weight", "bias", "running_mean", "running_var")
        norm.set_weights([stored(f"{norm_name}.{part}") for part in parts])
        return x

    inputs = keras.Input((size, size, 3))
    x = layers.ReLU()(convolve(inputs, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage in range(1, 5):
        for block in range(2):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            y = layers.ReLU()(convolve(x, f"{name}.conv1", f"{name}.bn1", stride))
            y = convolve(y, f"{name}.conv2", f"{name}.bn2", 1)
            if stride == 2:
                x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
            x = layers.ReLU()(layers.Add()([x, y]))
    head = layers.Dense(1000, name="fc")
    model = keras.Model(inputs, head(layers.GlobalAveragePooling2D()(x)), name="resnet18")
    head.set_weights([stored("fc.weight").T, stored("fc.bias")])
    return model, imagenet_photos(4, size)


@keras.saving.register_keras_serializable("benchmarks")
class Positions(layers.Layer):
    """Adds a learned vector for each position."""

    def build(self, shape: Any) -> None:
        self.table = self.add_weight(shape=tuple(shape[1:]), initializer="zeros", name="table")

    def call(self, x: Any) -> Any:
        return x + self.table


@keras.saving.register_keras_serializable("benchmarks")
def tanh_gelu(x: Any) -> Any:
    return keras.activations.gelu(x, approximate=True)


def gpt2(repository: str, examples: int = 2, length: int = 24) -> Built:
    """GPT-2 from stock layers. The output layer is a copy of the embedding table."""
    stored = _tensors(repository)
    config = json.loads(Path(_download(repository, "config.json")).read_text())
    width, heads = config["n_embd"], config["n_head"]

    def loaded(layer: Any, weights: list[Any], *inputs: Any, **options: Any) -> Any:
        output = layer(*inputs, **options)
        layer.set_weights([w.reshape(v.shape) for w, v in zip(weights, layer.weights, strict=True)])
        return output

    def pair(name: str) -> list[Any]:
        return [stored(f"{name}.weight"), stored(f"{name}.bias")]

    def norm(name: str, x: Any) -> Any:
        return loaded(layers.LayerNormalization(epsilon=1e-5, name=name), pair(name), x)

    ids = keras.Input((length,), dtype="int32")
    table = stored("wte.weight")
    x = loaded(layers.Embedding(*table.shape, name="wte"), [table], ids)
    x = loaded(Positions(name="wpe"), [stored("wpe.weight")[:length]], x)
    for block in (f"h.{number}" for number in range(config["n_layer"])):
        kernels, biases = (np.split(part, 3, axis=-1) for part in pair(f"{block}.attn.c_attn"))
        weights = [w for both in zip(kernels, biases, strict=True) for w in both]
        attention = layers.MultiHeadAttention(heads, width // heads, name=f"{block}.attn")
        y = norm(f"{block}.ln_1", x)
        weights += pair(f"{block}.attn.c_proj")
        x = layers.Add()([x, loaded(attention, weights, y, y, use_causal_mask=True)])
        wide = layers.Dense(4 * width, tanh_gelu, name=f"{block}.c_fc")
        y = loaded(wide, pair(f"{block}.mlp.c_fc"), norm(f"{block}.ln_2", x))
        narrow = layers.Dense(width, name=f"{block}.c_proj")
        x = layers.Add()([x, loaded(narrow, pair(f"{block}.mlp.c_proj"), y)])
    head = layers.Dense(len(table), use_bias=False, name="lm_head")
    model = keras.Model(ids, loaded(head, [table.T], norm("ln_f", x)), name="gpt2")
    # Each of these words is one token, and the vocabulary writes a space before it as U+0120.
    vocabulary = json.loads(Path(_download(repository, "vocab.json")).read_text("utf-8"))
    tokens = [vocabulary[word.replace(" ", "\u0120")] for word in re.findall(r" ?\w+|[,.]", _TEXT)]
    return model, np.resize(np.int32(tokens), (examples, length))


HEALTHY: dict[str, Callable[[], Built]] = {
    **{name: functools.partial(application, name) for name in _APPLICATIONS},
    "ResNet-18": resnet18,
    "DistilGPT-2": functools.partial(gpt2, "distilbert/distilgpt2"),
}
with contextlib.suppress(ImportError):  # keras-hub imports only with certain versions of Keras.
    from benchmarks.hub_models import HUB_MODELS

    HEALTHY |= HUB_MODELS
