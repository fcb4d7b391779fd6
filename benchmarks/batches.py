"""Batches of real photos for the healthy models."""

from typing import Any

import keras
import numpy as np
from keras import ops

Built = tuple[keras.Model, Any]  # A model, and a batch for it.


def photos(count: int, size: int) -> Any:
    """Crops of scikit-learn's two sample photos, from 0 to 255."""
    from sklearn.datasets import load_sample_images

    images, random = load_sample_images().images, np.random.default_rng(0)
    corners = zip(random.integers(0, 100, count), random.integers(100, 220, count), strict=True)
    crops = [images[n % 2][y : y + 320, x : x + 320] for n, (y, x) in enumerate(corners)]
    return ops.convert_to_numpy(ops.image.resize(np.float32(crops), (size, size), antialias=True))


def imagenet_photos(count: int, size: int) -> Any:
    """Return `photos`, scaled by ImageNet's mean and standard deviation."""
    mean, spread = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return (photos(count, size) / 255 - mean) / spread
