"""keras-hub's own backbones, each with a batch: healthy models that other people wrote.

All but one are tiny and untrained. `make benchmark-hub` installs keras-hub and checks them.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import keras_hub
import numpy as np

from benchmarks.batches import Built, imagenet_photos

_VOCABULARY, _EXAMPLES, _LENGTH, _IMAGE_SIZE = 50, 3, 8, 16
_TRANSFORMER = {
    "vocabulary_size": _VOCABULARY,
    "num_layers": 1,
    "hidden_dim": 16,
    "intermediate_dim": 32,
    "dropout": 0.1,
}
_IMAGE_SHAPE = (_IMAGE_SIZE, _IMAGE_SIZE, 3)
# For each family, the arguments of its backbone.
_TINY: dict[str, dict[str, Any]] = {
    "DistilBert": {**_TRANSFORMER, "num_heads": 2, "max_sequence_length": _LENGTH},
    "GPT2": {**_TRANSFORMER, "num_heads": 2, "max_sequence_length": _LENGTH},
    "Llama": {**_TRANSFORMER, "num_query_heads": 4, "num_key_value_heads": 2},
    "Gemma": {**_TRANSFORMER, "num_query_heads": 4, "num_key_value_heads": 2, "head_dim": 4},
    "T5": {**_TRANSFORMER, "num_heads": 2},
    "Whisper": {
        **_TRANSFORMER,
        "num_heads": 2,
        "num_mels": 10,
        "max_encoder_sequence_length": 2 * _LENGTH,
        "max_decoder_sequence_length": _LENGTH,
    },
    "ViT": {
        "image_shape": _IMAGE_SHAPE,
        "patch_size": 4,
        "num_layers": 1,
        "num_heads": 2,
        "hidden_dim": 16,
        "mlp_dim": 32,
        "dropout_rate": 0.1,
    },
    "ResNet": {
        "image_shape": _IMAGE_SHAPE,
        "input_conv_filters": [64],
        "input_conv_kernel_sizes": [3],
        "stackwise_num_filters": [64, 16],
        "stackwise_num_blocks": [1, 1],
        "stackwise_num_strides": [1, 2],
        "block_type": "basic_block",
    },
}


def tiny(family: str) -> Built:
    """Return an untrained backbone with one block of each kind, and a batch for it."""
    keras.utils.set_random_seed(0)
    model = getattr(keras_hub.models, f"{family}Backbone")(**_TINY[family])
    if "image_shape" in _TINY[family]:
        return model, imagenet_photos(_EXAMPLES, _IMAGE_SIZE)
    random = np.random.default_rng(0)
    return model, {name: _sequences(name, random) for name in model.input}


def _sequences(name: str, random: np.random.Generator) -> Any:
    """Return values for the input of this name. Each example is shorter than the one before."""
    if name.endswith("padding_mask"):
        return np.int32(np.arange(_LENGTH) < _LENGTH - np.arange(_EXAMPLES)[:, None])
    if name.endswith("token_ids"):
        return random.integers(1, _VOCABULARY, (_EXAMPLES, _LENGTH), "int32")
    return np.float32(random.normal(size=(_EXAMPLES, 2 * _LENGTH, _TINY["Whisper"]["num_mels"])))


def pretrained_resnet18() -> Built:
    """Return timm's resnet18.a1_in1k as keras-hub loads it, and four photos."""
    model = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    return model, imagenet_photos(4, 64)


HUB_MODELS: dict[str, Callable[[], Built]] = {
    **{f"hub/{family}": functools.partial(tiny, family) for family in _TINY},
    "hub/ResNet-18": pretrained_resnet18,
}
