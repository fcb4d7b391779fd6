"""What a first `compare` costs. Run: python -m benchmarks.first_compare

The model is MobileNetV2, with 8 images of 224 × 224. One new process times `compare`, and another
a first plain pass on the reference and on the target. The goal is a ratio of at most 3.
"""

import os
import subprocess
import sys
import time
from typing import Any

import keras
import numpy as np

from benchmarks.check_cost import plain_pass

TARGETS = {
    "tensorflow": ["eager+mixed_float16", "xla+float32"],
    "jax": ["eager+mixed_float16", "xla+float32"],
    "torch": ["eager+mixed_float16"],
}


def mobilenet(precision: str) -> tuple[Any, Any]:
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(precision)
    x = np.random.default_rng(0).standard_normal((8, 224, 224, 3), "float32")
    return keras.applications.MobileNetV2(weights=None), x


def seconds_of(what: str, target: str) -> float:
    """Both run in training mode, since untrained moving statistics make every activation tiny."""
    if what == "compare":
        import kerasdebug as kd

        model, x = mobilenet("float32")
        start = time.perf_counter()
        kd.compare(model, x, target, training=True, gradients=False).assert_ok()
    else:
        sides = (side.split("+") for side in ("eager+float32", target))
        passes = [plain_pass(*mobilenet(precision), execution) for execution, precision in sides]
        start = time.perf_counter()
        for run in passes:
            keras.ops.convert_to_numpy(run())
    return time.perf_counter() - start


def main() -> None:
    for backend, targets in TARGETS.items():
        environment = {**os.environ, "KERAS_BACKEND": backend}
        for target in targets:
            command = [sys.executable, "-m", __spec__.name]
            plain, ours = (
                float(subprocess.check_output([*command, what, target], env=environment))
                for what in ("plain", "compare")
            )
            times = f"cold passes {plain:5.1f} s, compare {ours:5.1f} s"
            print(f"{backend:11}{target:21}{times}, ratio {ours / plain:.1f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(seconds_of(*sys.argv[1:]))
    else:
        main()
