"""Small models, faulty layers and shortcuts for the tests that run Keras."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

BACKEND = keras.backend.backend()
ROOT = Path(__file__).parent.parent
# The cheapest execution that traces, and so sees the model as a compiler does.
TRACED = {"tensorflow": "graph", "jax": "xla", "torch": "eager"}[BACKEND]
_KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
# Older Keras fetches TensorFlow's batches inside its graph, and a tiny model can't pay to see them.
HIDES_BATCHES = BACKEND == "tensorflow" and _KERAS < (3, 16)
IS_OLDEST_KERAS = _KERAS == (3, 10)


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"needs {' or '.join(backends)}")


def _takes_groups():
    try:
        model = keras.Sequential()
        model.compile(steps_per_execution=2)
        model.make_train_function()
    except ValueError:
        return False
    return True


needs_groups = pytest.mark.skipif(
    BACKEND == "torch" and not _takes_groups(), reason="older Keras has none on torch"
)


def normal(*shape, scale=1.0, seed=1):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype("float32")


def chain(x, *stack):
    """A functional model that applies the layers in turn to an input like `x`."""
    inputs = outputs = keras.Input(x.shape[1:], dtype=x.dtype.name, name="x")
    for layer in stack:
        outputs = layer(outputs)
    return seeded(keras.Model(inputs, outputs, name="model"))


def seeded(model):
    """Give kernels and tables the same values on every backend."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name.endswith(("kernel", "embeddings")):
            fan_in = 1 if weight.name == "embeddings" else np.prod(weight.shape[:-1])
            weight.assign((rng.standard_normal(weight.shape) / np.sqrt(fan_in)).astype("float32"))
    return model


def names(rows):
    return [row.name for row in rows]


def row(report, name):
    (found,) = (each for each in report.rows if each.name == name)
    return found


def to_numpy(tensor):
    return np.asarray(ops.convert_to_numpy(ops.cast(tensor, "float32")))


@contextlib.contextmanager
def policy(name):
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


def run_python(code, *args, check=True):
    """Run a script in a new process, for what can be set only once in each."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert not check or result.returncode == 0, result.stderr[-3000:]
    return result


class OverflowsInFloat16(layers.Layer):
    """The identity, by way of values that float16 can't hold."""

    def call(self, x):
        return ops.exp(x * 0.0 + 20.0) * x / ops.exp(x * 0.0 + 20.0)


class Scaled(layers.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class Block(layers.Layer):
    """A residual block with no config."""

    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x):
        return x + self.inner(ops.tanh(x))


class BadGradient(layers.Layer):
    """The identity, whose gradient is multiplied by `factor`: always, or in one dtype."""

    def __init__(self, factor, only_in=None, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.only_in = factor, only_in

    def call(self, x):
        factor = self.factor if self.only_in in (None, self.compute_dtype) else 1.0

        @ops.custom_gradient
        def identity(x):
            def backward(*args, upstream=None):
                return (args[0] if upstream is None else upstream) * factor

            return x * 1, backward

        return identity(x)

    def compute_output_shape(self, shape):
        return shape
