"""The smallest planted fault that each precision catches. `benchmarks.accuracy floors` runs it."""

import statistics
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import kerasdebug as kd
from benchmarks.cases import normal, stacked

KINDS = ("wrong scale", "one channel", "one element", "gradient's scale")
PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
_SMALLEST, _LARGEST, _HALVINGS = 1e-6, 10.0, 9


class Planted:
    """Adds a fault of `size`, as a share of the output's rms, to a stock layer."""

    kind, size = "", 0.0

    def call(self, x: Any) -> Any:
        y = super().call(x)
        exact = ops.cast(y, "float32")
        if self.kind == "gradient's scale":
            fault = exact - ops.stop_gradient(exact)
        elif self.kind == "wrong scale":
            fault = exact
        else:
            place = np.zeros(y.shape, "float32")
            place[(..., 0) if self.kind == "one channel" else (0,) * place.ndim] = 1
            rms = ops.stop_gradient(ops.sqrt(ops.mean(exact**2)))
            # Alternating signs, or it would count as a wrong scale of that channel's mean.
            fault = rms * place * np.sign(normal(*y.shape))
        return ops.cast(exact + self.size * fault, y.dtype)


def build(policy: str) -> tuple[Any, Any]:
    def planted(kind: type, *args: Any, **kwargs: Any) -> Any:
        return type(kind.__name__, (Planted, kind), {})(*args, dtype=policy, **kwargs)

    stack = [
        planted(layers.Conv2D, 32, 3),
        planted(layers.LayerNormalization),
        planted(layers.Activation, "gelu"),
        planted(layers.AveragePooling2D, 2),
        planted(layers.Dense, 32),
    ]
    return stacked(normal(8, 18, 18, 8), *stack)


def floor(precision: str, kind: str) -> float:
    """The median over the layers. Each is judged alone, so one check tries a size in each."""
    (healthy, x), (faulty, _) = build("float32"), build(precision)
    planted = [layer for layer in faulty.layers if isinstance(layer, Planted)]
    bounds = np.array([[_SMALLEST, _LARGEST]] * len(planted))
    for _ in range(_HALVINGS):
        for layer, (low, high) in zip(planted, bounds, strict=True):
            layer.kind, layer.size = kind, float(np.sqrt(low * high))
        report = kd.compare(healthy, x, faulty, gradients=kind == "gradient's scale")
        for layer, row, bound in zip(planted, report.layers, bounds, strict=True):
            bound[int(row in report.faults)] = layer.size
    return statistics.median(bounds[:, 1])


def main() -> None:
    keras.utils.set_random_seed(0)
    print(f"| smallest fault caught | {' | '.join(PRECISIONS)} |\n" + "| --- " * 4 + "|")
    for kind in KINDS:
        found = (f"{100 * floor(precision, kind):.2g}%" for precision in PRECISIONS)
        print(f"| {kind} | {' | '.join(found)} |", flush=True)
