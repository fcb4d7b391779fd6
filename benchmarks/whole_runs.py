"""What a user waits for in a whole `fit`. Run: python -m benchmarks.whole_runs [--minutes 1 10]

Every fit runs in a new process, so imports, tracing, compiling, and the first and the last check
all count. The plain fit trains for the given time, and the others then take as many steps.

Two processes can differ by a tenth on a busy machine, so "added" comes from one process: the time
of the fit outside Keras's training function, less the plain fit's, over the time inside it. A
plain fit that --plain-minutes cuts short makes that figure slightly too high.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import keras
import numpy as np
from keras import layers

BATCH, STEPS_IN_EPOCH = 32, 50


def convnet() -> tuple[Any, Any]:
    """A small ResNet for CIFAR-10, with 26 layers."""

    def convolve(x: Any, filters: int, stride: int = 1) -> Any:
        x = layers.Conv2D(filters, 3, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    x = images = keras.Input((32, 32, 3))
    for filters, stride in ((32, 1), (64, 2)):
        x = layers.ReLU()(convolve(x, filters, stride))
        y = convolve(layers.ReLU()(convolve(x, filters)), filters)
        x = layers.ReLU()(layers.Add()([x, y]))
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(convolve(x, 128, 2)))
    model = keras.Model(images, layers.Dense(10)(layers.Dropout(0.2)(x)))
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((10, 1, 1, 3))
    return model, lambda y: (patterns[y] + rng.standard_normal((len(y), 32, 32, 3))).astype("f4")


def transformer() -> tuple[Any, Any]:
    """A text classifier with two blocks."""
    ids = keras.Input((64,), dtype="int32")
    x = layers.Embedding(2000, 128)(ids)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32, dropout=0.1)(x, x))
        wide = layers.Dropout(0.1)(layers.Dense(512, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(wide))
    model = keras.Model(ids, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
    rng = np.random.default_rng(0)
    return model, lambda y: (50 * y[:, None] + rng.integers(0, 1550, (len(y), 64))).astype("i4")


MODELS = {build.__name__: build for build in (convnet, transformer)}
CALLBACKS = ["both", "diff", "summary", "tensorboard"]


@dataclass
class Fit:
    """The seconds that one fit took, and what it printed last.

    Attributes:
        steps: Those inside each call of Keras's training function.
        checks: Those of each check, the closing one included.
    """

    total: float = 0.0
    steps: list[float] = field(default_factory=list)
    checks: list[float] = field(default_factory=list)
    verdict: str = ""

    @property
    def outside(self) -> float:
        return self.total - sum(self.steps)


class StepTimer(keras.callbacks.Callback):
    """Times the training function, and stops at the end of the epoch nearest to `seconds`."""

    def __init__(self, fit: Fit, seconds: float) -> None:
        super().__init__()
        self.fit, self.seconds = fit, seconds

    def on_train_begin(self, logs: Any = None) -> None:
        self.trainer, times = self.model, self.fit.steps
        train = self.trainer.train_function

        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = train(*arguments)
            float(keras.tree.flatten(result)[0])  # JAX returns before the step has run.
            times.append(time.perf_counter() - start)
            return result

        self.trainer.train_function = timed

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        half_epoch = STEPS_IN_EPOCH * np.median(self.fit.steps) / 2
        self.trainer.stop_training = sum(self.fit.steps) + half_epoch >= self.seconds


class EndTimer(keras.callbacks.CallbackList):
    """Notes when the last callback is done. On TensorFlow, `fit` may then idle for many seconds."""

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self.ended = time.perf_counter()


def chosen_callbacks(name: str, logs: str, fit: Fit) -> list[Any]:
    if name == "none":
        return []
    if name == "tensorboard":
        return [keras.callbacks.TensorBoard(logs, histogram_freq=1)]
    import kerasdebug as kd

    class TimedDiff(kd.DiffCallback):
        def _check_and_store(self, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            checks = super()._check_and_store(*args, **kwargs)
            fit.checks.append(time.perf_counter() - start)
            return checks

    kinds = {"diff": [TimedDiff], "summary": [kd.SummaryCallback]}
    return [kind(logs) for kind in kinds.get(name, [TimedDiff, kd.SummaryCallback])]


def run_fit(build: Callable[[], Any], callbacks: str, epochs: int, seconds: float) -> Fit:
    keras.utils.set_random_seed(0)
    model, examples_of = build()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    y, fit = np.random.default_rng(1).integers(0, 10, BATCH * STEPS_IN_EPOCH), Fit()
    # Arrays would start a new pipeline in each epoch, and TensorFlow idles as it closes one.
    parts = (np.split(part, STEPS_IN_EPOCH) for part in (examples_of(y), y))
    batches = (batch for batch in itertools.cycle(zip(*parts, strict=True)))
    with tempfile.TemporaryDirectory() as logs, tempfile.TemporaryFile("w+") as printed:
        with contextlib.redirect_stdout(printed):
            start = time.perf_counter()
            chosen = [StepTimer(fit, seconds), *chosen_callbacks(callbacks, logs, fit)]
            params = {"verbose": 0, "epochs": epochs, "steps": STEPS_IN_EPOCH}
            running = EndTimer(chosen, add_history=True, model=model, **params)
            model.fit(batches, epochs=epochs, steps_per_epoch=STEPS_IN_EPOCH, callbacks=running)
            fit.total = running.ended - start
        printed.seek(0)
        fit.verdict = "".join(printed.readlines()[-1:]).strip()
    return fit


def in_new_process(backend: str, *arguments: object) -> Fit:
    command = [sys.executable, "-m", __spec__.name, "--one", *map(str, arguments)]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Fit(**json.loads(done.stdout.splitlines()[-1]))


def line(name: str, fit: Fit, plain: Fit) -> str:
    added = (fit.outside - plain.outside) / (sum(fit.steps) + plain.outside)
    text = f"  {name:12}{fit.total:6.1f} s, added {added:5.1%}"
    if len(fit.steps) == len(plain.steps):
        text += f", {fit.total / plain.total:.2f} × the plain fit"
    if fit.checks:
        first, *later = fit.checks
        text += (
            f"; the first check {first:.1f} s = {first / plain.steps[0]:.1f} first steps, "
            f"{len(later)} later of {np.median(later):.1f} s\n{'':14}{fit.verdict}"
        )
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    backends = ["tensorflow", "jax", "torch"]
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--minutes", nargs="+", type=float, default=[1])
    parser.add_argument("--callbacks", nargs="+", choices=CALLBACKS, default=CALLBACKS[::3])
    parser.add_argument("--plain-minutes", type=float, default=math.inf, help="saves time")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        model, callbacks, epochs, seconds = args.one
        print(json.dumps(asdict(run_fit(MODELS[model], callbacks, int(epochs), float(seconds)))))
        return
    for minutes, backend, model in itertools.product(args.minutes, args.backends, args.models):
        plain_minutes = min(minutes, args.plain_minutes)
        plain = in_new_process(backend, model, "none", 10**6, 60 * plain_minutes)
        steps = len(plain.steps) + int(60 * (minutes - plain_minutes) / np.median(plain.steps))
        print(f"{backend}, {model}: {len(plain.steps)} steps in {plain.total:.1f} s", flush=True)
        for name in args.callbacks:
            fit = in_new_process(backend, model, name, round(steps / STEPS_IN_EPOCH), math.inf)
            print(line(name, fit, plain), flush=True)


if __name__ == "__main__":
    main()
