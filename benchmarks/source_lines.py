"""How often `.source` is the line of a fault that is planted in a random layer of 30 operations.

KERAS_BACKEND=jax python -m benchmarks.source_lines [--layers 3] [--seed 1000]
"""

import argparse
import contextlib
import runpy
import tempfile
import textwrap
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

import kerasdebug as kd
from benchmarks.cases import normal, stacked
from kerasdebug.capture.backend import load_backend
from kerasdebug.targets.worker.client import WorkerClient

OPERATIONS = 30
BACKEND = keras.backend.backend()
OTHER_BACKEND = "jax" if BACKEND == "torch" else "torch"

# Each keeps `x` near 1 in size, and lets an error through. `{c}` is a random number near 1.
HEALTHY = (
    "x = x * {c}",
    "x = x - 0.1 * {c}",
    "x = x + 0.2 * ops.tanh(x)",
    "x = 0.8 * x + 0.3 * ops.sin(skip)",
    "x = ops.matmul(x, self.rotation)",
    "x = x * self.gain",
    "x += 0.1 * skip",
    "x = ops.roll(x, 1, axis=-1)",
    "x = x / ops.sqrt(ops.mean(x * x, axis=-1, keepdims=True) + 0.01)",
    "x = x - ops.mean(x, axis=-1, keepdims=True)",
    "x = ops.leaky_relu(x, 0.8)",
    "x = x + ops.softmax(ops.where(x > 5, -1e9, x))",
    "x = ops.cast(ops.cast(x, 'float32') * {c}, x.dtype)",
    "x = ops.add(\n    0.9 * x,\n    0.2 * ops.sigmoid(x),\n)",
    "x = ops.concatenate([x[:, 4:], x[:, :4]], axis=-1)",
    "x = blend(x, skip)",
    "x = x + 0.1 * self.dense(x)",
    "skip = ops.cos(x)",
    "for _ in range(2):\n    x = x + 0.1 * ops.cos(x)",
)
# `{planted}` is true on the target alone. The line at fault ends in "# here".
FAULTS = {
    "overflow": (
        "x = (x * 1e5) / 1e5  # here",
        "large = ops.square(x * 300)  # here\nx = x + 1e-6 * large",
        "large = ops.exp(x + 11)  # here\nx = x + 0.1 * large / ops.max(large)",
    ),
    "precision": (
        "x = (x + 2000) - 2000  # here",
        "shifted = x + 2000\nx = shifted - 2000  # here",
        "x = x + 300 * (ops.exp(x / 2000) - 1)  # here",
    ),
    "wrong": (
        "x = x * (1.2 if {planted} else 1.0)  # here",
        "if {planted}:\n    x = x + 0.3  # here",
        "if {planted}:\n    x = ops.gelu(x)  # here\nelse:\n    x = ops.elu(x)",
    ),
    "gradient": (
        "x = steeper(x, 1.5 if {planted} else 1.0)  # here",
        "x = x + (ops.stop_gradient(x) if {planted} else x)  # here",
        "if {planted}:\n    x = steeper(x, 0.5)  # here",
    ),
}
TARGETS = {
    "mixed_float16": ("overflow", "precision", "wrong", "gradient"),
    "mixed_bfloat16": ("precision", "wrong", "gradient"),
    "compiled+mixed_float16": ("overflow", "precision", "wrong", "gradient"),
    OTHER_BACKEND: ("wrong", "gradient"),
}

_FILE = """\
import keras
from keras import ops


def blend(x, other):
    share = ops.sigmoid(other)
    return x * (0.8 + 0.4 * share)


class Steeper:  # A function would be followed, and its own last line be blamed.
    def __call__(self, x, factor):
        @ops.custom_gradient
        def identity(x):
            def backward(*args, upstream=None):
                return (args[0] if upstream is None else upstream) * factor

            return x * 1, backward

        return identity(x)


steeper = Steeper()


class Long(keras.Layer):
    def build(self, shape):
        rotation = keras.initializers.Orthogonal(seed=1)
        self.rotation = self.add_weight(shape=(16, 16), initializer=rotation, name="rotation")
        self.gain = self.add_weight(shape=(16,), initializer="ones", name="gain")
        self.dense = keras.layers.Dense(16)
        self.dense.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        skip = x
{body}
        return x
"""


@dataclass(frozen=True)
class Planted:
    """A model whose layer "long" has a fault, and the right `.source` and the fallback for it."""

    model: Any
    x: Any
    line: str
    call: str


def plant(folder: Path, fault: str, target: str, seed: int) -> Planted:
    """Write a layer with one of `FAULTS` at a random place, and return a model around it."""
    random = np.random.default_rng(seed)
    lines = [
        HEALTHY[at].format(c=round(random.uniform(0.8, 1.25), 2))
        for at in random.integers(len(HEALTHY), size=OPERATIONS - 1)
    ]
    is_target = f"keras.backend.backend() != {BACKEND!r}"
    is_target = is_target if target == OTHER_BACKEND else "self.compute_dtype != 'float32'"
    lines.insert(random.integers(OPERATIONS), fault.format(planted=is_target))
    text = _FILE.format(body=textwrap.indent("\n".join(lines), " " * 8))
    path = folder / f"layer_{len([*folder.iterdir()])}.py"
    path.write_text(text, "utf-8")

    def place(mark: str) -> str:
        return f"{path.name}:{text[: text.index(mark)].count(chr(10)) + 1}"

    layer = runpy.run_path(str(path))["Long"](name="long")
    model, x = stacked(normal(16, 6), keras.layers.Dense(16), layer, keras.layers.Dense(4))
    return Planted(model, x, place("# here"), place("def call"))


@contextlib.contextmanager
def one_worker() -> Iterator[None]:
    """Let all the comparisons with the other backend share a process, which is slow to start."""
    user = threading.Event()
    client = WorkerClient.join(user, load_backend(), OTHER_BACKEND)
    try:
        yield
    finally:
        client.leave(user)


def score(planted: Planted, target: str, gradients: bool) -> str:
    report = kd.compare(planted.model, planted.x, target=target, gradients=gradients)
    found = next((row.source for row in report.faults if row.name == "long"), "")
    known = {planted.line: "right line", planted.call: "fallback", "": "no fault"}
    return known.get(found, "wrong line")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="for each target and kind of fault")
    parser.add_argument("--seed", type=int, default=1000, help="that of the first layer")
    arguments = parser.parse_args()
    total: Counter[str] = Counter()
    seed = arguments.seed
    with tempfile.TemporaryDirectory() as folder, one_worker():
        for target, kind in ((x, kind) for x, kinds in TARGETS.items() for kind in kinds):
            tally: Counter[str] = Counter()
            for _ in range(arguments.layers):
                planted = plant(Path(folder), FAULTS[kind][seed % len(FAULTS[kind])], target, seed)
                tally[result := score(planted, target, kind == "gradient")] += 1
                if result != "right line":
                    print(f"  seed {seed}: {result}")
                seed += 1
            print(f"{target:24}{kind:11}{dict(tally)}", flush=True)
            total += tally
    print(f"{BACKEND}: {dict(total)}")


if __name__ == "__main__":
    main()
