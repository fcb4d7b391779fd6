"""What summaries cost, in CPU time. Run: python -m benchmarks.summaries

The model is examples/cifar10.py at batch 128. "By hand" logs the same tensors with tf.summary,
inside the training step. KERAS_BACKEND chooses the backend; "by hand" needs TensorFlow's.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import kerasdebug as kd
from examples.cifar10 import SIDE, build_model
from kerasdebug.callbacks.dispatcher import StepDispatcher
from kerasdebug.stats.summarize import summarize

IS_TENSORFLOW = keras.backend.backend() == "tensorflow"
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((128, SIDE, SIDE, 3), "float32"), RNG.integers(0, 10, 128)


def best_time(run: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def statistics_speed(logs: str) -> None:
    values = RNG.standard_normal(8_000_000, "float32")
    tensor = tf.constant(values)
    ours = best_time(lambda: summarize(values), 15)
    with tf.summary.create_file_writer(logs).as_default():
        theirs = best_time(lambda: tf.summary.histogram("x", tensor, 0), 2)
    numpy = best_time(lambda: np.histogram(values, 30), 5)
    print(f"Histogram and moments of 8 million floats: {ours / values.size * 1e9:.2f} ns each")
    print(f"  {theirs / ours:.0f} × faster than tf.summary.histogram (goal: 25)")
    print(f"  {numpy / ours:.1f} × faster than np.histogram (goal: 2)")
    print(f"  {ours / best_time(values.max, 15):.0f} × one read of the array")


class StepTimer(keras.callbacks.Callback):
    """The CPU time from each step's beginning to the next one's, background writing included."""

    def on_train_begin(self, logs: Any = None) -> None:
        self.marks: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.marks.append(time.process_time())

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for JAX.


def step_times(model: Any, steps: int, *callbacks: Any) -> list[float]:
    timer = StepTimer()
    batches = ((X, Y) for _ in range(steps + 1))
    model.fit(
        batches, steps_per_epoch=steps + 1, shuffle=False, verbose=0, callbacks=[timer, *callbacks]
    )
    return list(np.diff(timer.marks))


def by_hand(model: Any, logs: str) -> Callable[[], None]:
    writer, step = tf.summary.create_file_writer(logs), tf.constant(0, tf.int64)
    outputs = keras.Model(model.inputs[0], [layer.output for layer in model.layers])

    @tf.function
    def logged_step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            activations = outputs(x, training=True)
            loss = model.loss(y, activations[-1]) + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_variables)
        with writer.as_default():
            for at, values in enumerate([*activations, *gradients, *model.trainable_variables]):
                tf.summary.histogram(f"h{at}", values, step)
            for at, values in enumerate(activations):
                tf.summary.scalar(f"s{at}", tf.nn.zero_fraction(values), step)
        model.optimizer.apply(gradients, model.trainable_variables)

    return lambda: logged_step(X, Y)


def step_cost(logs: str) -> None:
    model = build_model()
    # Logged and plain steps take turns, so that both meet the same machine.
    times = step_times(model, 42, kd.SummaryCallback(logs, every_steps=3))[3:]
    logged, plain = statistics.median(times[0::3]), statistics.median(times[2::3])
    spilled = max(statistics.median(times[1::3]) - plain, 0)  # Writing may go on into the next.
    print(f"A fully logged step: {(logged + spilled) / plain:.2f} plain steps (goal: 2.3)")
    if IS_TENSORFLOW:
        print(f"  by hand: {best_time(by_hand(model, logs), 3) / plain:.1f}")

    quiet = quiet_step_cost(logs)
    extra = (logged + spilled - plain + 100 * quiet) / (100 * plain)
    print(f"Training at the default cadence: {extra:.1%} more (goal: 2%)")
    print(f"  of which the steps between: {quiet * 1e6:.0f} µs each, beside {plain * 1e3:.0f} ms")


def quiet_step_cost(logs: str) -> float:
    """Far too small to see between two runs, so our own share of each step is timed.

    It is a mean, to take in the checkpoints that are kept for replaying a NaN.
    """
    spent: list[float] = []

    def timed(function: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            result = function(*args, **kwargs)
            spent[-1] += sign * (time.thread_time() - start)
            return result

        return run

    class Timed(kd.SummaryCallback):
        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            spent.append(0.0)

    # The dispatcher's time, less that of the step which it wraps.
    model, callback, wrap = build_model(), Timed(logs), StepDispatcher._wrap
    model.make_train_function()
    model.train_function = timed(model.train_function, -1)
    callback.on_train_batch_end = timed(callback.on_train_batch_end)
    with mock.patch.object(
        StepDispatcher, "_wrap", lambda self, run, *rest: wrap(self, timed(run), *rest)
    ):
        step_times(model, 40, callback)
    return statistics.mean(spent[1:])


def peak_memory(mode: str, logs: str) -> None:
    model = build_model()
    # Far enough apart for the batches that are kept for a replay to reach their limit.
    step_times(model, 15, *([kd.SummaryCallback(logs, every_steps=14)] if mode == "ours" else []))
    if mode == "hand":
        by_hand(model, logs)()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def memory_cost(logs: str) -> None:
    def peak(mode: str) -> int:
        command = [sys.executable, "-m", "benchmarks.summaries", mode, logs]
        return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])

    activations = sum(4 * len(X) * np.prod(x.output.shape[1:]) for x in build_model().layers)
    plain, ours = (statistics.median(peak(mode) for _ in range(3)) for mode in ("plain", "ours"))
    print(f"Extra peak memory: {(ours - plain) / activations:.2f} × the activations (goal: 1.2)")
    print(f"  that is {(ours - plain) / 1e6:.0f} MB, beside {activations / 1e6:.0f} MB")
    if IS_TENSORFLOW:
        print(f"  by hand: {(peak('hand') - plain) / 1e6:.0f} MB")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        peak_memory(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            # Memory first: a child process starts with its parent's peak.
            for measurement in (memory_cost, statistics_speed, step_cost):
                measurement(folder)
