"""What a check and a quiet step cost. Run: python -m benchmarks.check_cost [--models NAME ...]

A check is timed inside `fit`, storage included, and set against plain passes of the same model in
the same process: one on the reference and one on the target. A check with gradients is set against
training steps. KERAS_BACKEND chooses the backend. The goals are a ratio of at most 3 without
gradients and 4 with them, no new trace, and under 50 µs for a step that is not due.

Those two phases check the layers alone. The phase "step" sets a check of the whole training step
against one with gradients, with Adam, a cross-entropy and a metric. Its goal is a ratio of 1.25.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers

import kerasdebug as kd
from examples.cifar10 import SIDE, build_model
from kerasdebug.callbacks.target_checker import DeviceChecker
from kerasdebug.capture.backend import load_backend
from kerasdebug.checker.coverage import NO_LABELS

BACKEND = keras.backend.backend()
CHECKS = 5
PHASES = ["forward", "gradients", "step"]
RNG = np.random.default_rng(0)
# Other jobs on the machine hardly move CPU time, but it misses what an accelerator does.
now = time.process_time if load_backend().devices()[0] == "cpu:0" else time.perf_counter


def mobilenet() -> tuple[Any, Any]:
    model = keras.applications.MobileNetV2((64, 64, 3), weights=None, classes=10)
    return model, RNG.standard_normal((16, 64, 64, 3), "float32")


def cifar10() -> tuple[Any, Any]:
    return build_model(), RNG.standard_normal((128, SIDE, SIDE, 3), "float32")


def transformer() -> tuple[Any, Any]:
    ids = keras.Input((128,), dtype="int32")
    hidden = layers.Embedding(2000, 256)(ids)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 64, dropout=0.1)(hidden, hidden)
        hidden = layers.LayerNormalization()(hidden + attended)
        wide = layers.Dropout(0.1)(layers.Dense(1024, "gelu")(hidden))
        hidden = layers.LayerNormalization()(hidden + layers.Dense(256)(wide))
    model = keras.Model(ids, layers.Dense(10)(layers.GlobalAveragePooling1D()(hidden)))
    return model, RNG.integers(0, 2000, (4, 128)).astype("int32")


def lstm() -> tuple[Any, Any]:
    stack = [layers.LSTM(128, return_sequences=True), layers.LSTM(128), layers.Dense(10)]
    model = keras.Sequential([keras.Input((32, 32)), *stack])
    return model, RNG.standard_normal((32, 32, 32), "float32")


def dense() -> tuple[Any, Any]:
    stack = [layers.Dense(128, "relu"), layers.Dense(64), layers.Dense(10)]
    return keras.Sequential([keras.Input((64,)), *stack]), RNG.standard_normal((64, 64), "float32")


MODELS = {build.__name__: build for build in (mobilenet, cifar10, transformer, lstm, dense)}


def median_time(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(CHECKS):
        start = now()
        keras.ops.convert_to_numpy(run())
        times.append(now() - start)
    return statistics.median(times[1:])


def step_time(model: Any, x: Any, execution: str) -> float:
    marks: list[float] = []
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: marks.append(0 * float(logs["loss"]) + now())
    )
    options = {"run_eagerly": execution == "eager", "jit_compile": execution == "xla"}
    model.compile(keras.optimizers.SGD(1e-4), "mse", **options)
    many = np.concatenate([x] * CHECKS)
    model.fit(many, np.zeros((len(many), 10), "float32"), len(x), verbose=0, callbacks=[timer])
    return float(np.median(np.diff(marks)))


def plain_time(build: Callable[[], tuple[Any, Any]], target: str, gradients: bool) -> float:
    """A pass or a step with no kerasdebug in it, of a model that was built for the target."""
    execution, _, precision = target.partition("+")
    keras.mixed_precision.set_global_policy(precision)
    model, x = build()
    keras.mixed_precision.set_global_policy("float32")
    if gradients:
        return step_time(model, x, execution)
    return median_time(plain_pass(model, x, execution))


def plain_pass(model: Any, x: Any, execution: str) -> Callable[[], Any]:
    x = keras.ops.convert_to_tensor(x)
    if BACKEND == "torch":
        import torch

        return torch.no_grad()(lambda: model(x, training=True))
    if execution == "eager":
        return lambda: model(x, training=True)
    if BACKEND == "jax":
        import jax

        state = [
            [v.value for v in part]
            for part in (model.trainable_variables, model.non_trainable_variables)
        ]
        jitted = jax.jit(lambda state, x: model.stateless_call(*state, x, training=True)[0])
        return lambda: jitted(state, x)
    import tensorflow as tf

    traced = tf.function(lambda x: model(x, training=True), jit_compile=execution == "xla")
    return lambda: traced(x)


@dataclass
class Checks:
    """Each check's time, the step of each pass that was traced, and the first fault or "ok"."""

    times: list[float]
    traces: list[int]
    verdict: str

    def line(self, baseline: float, check: float, first_later_step: int) -> str:
        traces = sum(step >= first_later_step for step in self.traces)
        times = f"{baseline * 1e3:7.1f}ms{check * 1e3:7.1f}ms"
        return f"{times} {check / baseline:6.2f} {traces:11}  {self.verdict}"


class TimedDiff(kd.DiffCallback):
    """Times each check, and counts the passes that it traces."""

    def _on_due_step(self, step: int, upcoming: Any) -> None:
        compile_pass = load_backend().compile
        load_backend().compile = lambda *args: self.traces.append(step) or compile_pass(*args)
        start = now()
        try:
            super()._on_due_step(step, upcoming)
        finally:
            del load_backend().compile
        self.times.append(now() - start)


def checks(model: Any, x: Any, y: Any, has_step: list[bool], **options: Any) -> Checks:
    """Train for as many steps as `has_step` is long. It says which checks take in the step."""
    step_of, wanted = DeviceChecker._step, itertools.cycle(has_step)

    def chosen_step(*args: Any) -> Any:
        return step_of(*args) if next(wanted) else NO_LABELS

    with (
        tempfile.TemporaryDirectory() as logs,
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(DeviceChecker, "_step", chosen_step),
    ):
        callback = TimedDiff(logs, every_steps=1, **options)
        callback.times, callback.traces = [], []
        model.fit(x, y, batch_size=len(x), epochs=len(has_step), verbose=0, callbacks=[callback])
        (timeline,) = kd.read(logs)
        reports = [timeline.report(step) for step in timeline.steps]
    verdict = next((f"{x.culprit.name} {x.culprit.symptom}" for x in reports if x.faults), "ok")
    return Checks(callback.times, callback.traces, verdict)


def layers_cost(build: Callable[[], tuple[Any, Any]], target: str, gradients: bool) -> str:
    plain = [plain_time(build, each, gradients) for each in ("eager+float32", target)]
    model, x = build()
    model.compile(keras.optimizers.SGD(1e-4), "mse", run_eagerly=BACKEND == "tensorflow")
    y = np.zeros((len(x), 10), "float32")
    made = checks(model, x, y, [False] * CHECKS, target=target, gradients=gradients)
    return made.line(sum(plain), statistics.median(made.times[1:]), first_later_step=1)


def step_cost(build: Callable[[], tuple[Any, Any]], target: str) -> str:
    """Checks with and without the step's rows take turns in one fit."""
    model, x = build()
    is_softmax = getattr(model.layers[-1], "activation", None) is keras.activations.softmax
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=not is_softmax)
    eagerly = BACKEND == "tensorflow"
    model.compile(keras.optimizers.Adam(1e-4), loss, metrics=["accuracy"], run_eagerly=eagerly)
    made = checks(model, x, np.arange(len(x)) % 10, [True, False] * CHECKS, target=target)
    whole, layers_alone = (statistics.median(made.times[start::2]) for start in (2, 3))
    return made.line(layers_alone, whole, first_later_step=2)


def quiet_step_cost() -> float:
    """What our callback adds to the calls that `fit` makes around a step that is not due."""
    model, x = dense()
    model.compile("sgd", "mse")
    steps, costs = 50_000, []

    class Loop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            hooks = [
                (each.on_train_batch_begin, each.on_train_batch_end)
                for each in running.callbacks
                if each is not self
            ]
            start = now()
            for batch in range(1, steps + 1):
                for begin, end in hooks:
                    begin(batch, logs)
                    end(batch, logs)
            costs.append((now() - start) / steps)

    with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(io.StringIO()):
        ours = kd.DiffCallback(logs, target="mixed_float16", every_secs=3600)
        running = keras.callbacks.CallbackList([ours, Loop()], model=model)
        model.history = None
        model.fit(x, np.zeros((len(x), 10)), verbose=0, callbacks=running)
    return costs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    targets = ["eager+mixed_bfloat16", *(["xla+float32"] if BACKEND != "torch" else [])]
    parser.add_argument("--targets", nargs="+", default=targets)
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    args = parser.parse_args()

    print(f"{BACKEND}: a step that is not due costs {quiet_step_cost() * 1e6:.1f} µs")
    print(f"{'model':12} {'target':21} {'phase':9}  baseline    check  ratio  new traces")
    for name, target, phase in itertools.product(args.models, args.targets, args.phases):
        keras.utils.set_random_seed(0)
        if phase == "step":
            results = step_cost(MODELS[name], target)
        else:
            results = layers_cost(MODELS[name], target, phase == "gradients")
        print(f"{name:12} {target:21} {phase:9} {results}", flush=True)


if __name__ == "__main__":
    main()
