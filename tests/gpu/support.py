"""Marks for the tests that run on a GPU, or on a stand-in for one."""

import pytest
from keras import layers, ops

from kerasdebug.capture.backend import load_backend
from tests import stand_ins
from tests.support import BACKEND, IS_OLDEST_KERAS

DEVICE = load_backend().devices()[0]
NEEDS_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE.startswith("cpu"), reason=f"{BACKEND} sees no GPU"),
]
needs_cudnn = pytest.mark.skipif(
    IS_OLDEST_KERAS and BACKEND == "jax", reason="this Keras uses no cuDNN on JAX"
)
needs_stand_in = pytest.mark.skipif(not stand_ins.IS_ON, reason="needs STAND_IN_GPU=1")


class Quantizer(layers.Layer):
    def build(self, shape):
        self.codes = self.add_weight((shape[-1], 512), name="embeddings")

    def call(self, x):
        distances = ops.sum(self.codes**2, axis=0) - 2 * ops.matmul(x, self.codes)
        return ops.take(ops.transpose(self.codes), ops.argmin(distances, axis=-1), axis=0)
