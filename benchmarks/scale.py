"""Time and memory at ten times the size. Run: python -m benchmarks.scale [PART ...]

sizes     Both callbacks at 1 × and 10 × the layers, the batch and the run's length.
long_run  100,000 steps: memory, threads and open files along the way.
gpt2      Pretrained GPT-2 (124M), checked with gradients, against the memory of a plain step.

Each run has a process of its own. Times are CPU times, and memory is read from Linux's /proc.
"""

import argparse
import contextlib
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import kerasdebug as kd

MB = 1e6
BASES = {
    "layers": {"depth": 100, "batch": 64, "steps": 3, "every": 1},
    "batch": {"depth": 20, "batch": 2048, "steps": 3, "every": 1},
    "run length": {"depth": 4, "batch": 32, "steps": 1000, "every": 50},
}
GROWN = {"layers": "depth", "batch": "batch", "run length": "steps"}


def status(name: str) -> int:
    """A number from the kernel: sizes are in bytes."""
    text = Path("/proc/self/status").read_text()
    number, unit = re.findall(rf"{name}:\s+(\d+)( kB)?", text)[0]
    return int(number) * (1024 if unit else 1)


def stack_of(depth: int, width: int = 64) -> Any:
    """`depth` rows in all. Groups of ten keep Keras's own recursion shallow."""
    keras.utils.set_random_seed(0)

    def group(size: int) -> Any:
        kinds = (lambda: layers.Dense(width, "tanh"), lambda: layers.LayerNormalization())
        return keras.Sequential([kinds[at % 2]() for at in range(size)])

    groups = [group(min(9, depth - start - 1)) for start in range(0, depth, 10)]
    model = keras.Sequential([keras.Input((width,)), *groups])
    model.compile(keras.optimizers.SGD(1e-4), "mse", jit_compile=False)
    return model


class Marks(keras.callbacks.Callback):
    """Notes the process's state at some steps."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self.every, self.marks = every, []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch % self.every == 0:
            counts = {"threads": status("Threads"), "files": len(os.listdir("/proc/self/fd"))}
            self.marks.append({"time": time.process_time(), "memory": status("VmRSS"), **counts})


def train(model: Any, batch: Any, steps: int, every: int | None, marks: Marks) -> dict[str, Any]:
    """With both callbacks at every so many steps, or with neither."""
    before = status("VmRSS")
    with tempfile.TemporaryDirectory() as logs, contextlib.redirect_stdout(io.StringIO()):
        ours = every and [
            kd.DiffCallback(logs, every_steps=every),
            kd.SummaryCallback(logs, every_steps=every),
        ]
        batches = (batch for _ in range(steps + 1))
        options = {"steps_per_epoch": steps + 1, "shuffle": False, "verbose": 0}
        model.fit(batches, callbacks=[*(ours or ()), marks], **options)
        last = every and (timeline := kd.read(logs)[0]).report(timeline.steps[-1])
    return {
        "marks": marks.marks,
        "peak": status("VmHWM"),
        "before": before,
        "last": every and str(last).splitlines()[0] + " " + last.note,
    }


def run_stack(depth: int, batch: int, steps: int, every: int, marks: int) -> dict[str, Any]:
    x = np.random.default_rng(0).standard_normal((batch, 64), "float32")
    return train(stack_of(depth), (x, x), steps, every, Marks(marks))


def run_gpt2(every: int | None) -> dict[str, Any]:
    from benchmarks.models import gpt2

    model, ids = gpt2("openai-community/gpt2", examples=2, length=128)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-6), loss, jit_compile=False)
    Path("/proc/self/clear_refs").write_text("5")  # Loading the weights has a peak of its own.
    return train(model, (ids, np.roll(ids, -1, axis=1)), 1, every, Marks(1))


def in_own_process(function: Any, **arguments: Any) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.scale", "--run", function.__name__]
    done = subprocess.run([*command, json.dumps(arguments)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def sizes() -> None:
    print("| grows | from | to | time | memory |\n| --- | --- | --- | --- | --- |")
    for name, base in BASES.items():
        key, times, memories = GROWN[name], [], []
        for size in (base, {**base, key: 10 * base[key]}):
            found = in_own_process(run_stack, **size, marks=size["every"])
            # The first check traces, and is left out.
            laps = np.diff([mark["time"] for mark in found["marks"]])
            times.append(sum(laps) if key == "steps" else statistics.median(laps))
            memories.append((found["peak"] - found["before"]) / MB)
        time_text = f"{times[1] / times[0]:.1f} × ({times[0]:.2f} to {times[1]:.2f} s)"
        memory = f"{memories[1] / memories[0]:.1f} × ({memories[0]:,.0f} to {memories[1]:,.0f} MB)"
        print(
            f"| {name} | {base[key]:,} | {10 * base[key]:,} | {time_text} | {memory} |", flush=True
        )


def long_run() -> None:
    found = in_own_process(run_stack, depth=4, batch=32, steps=100_000, every=200, marks=10_000)
    print("| step | memory | threads | open files |\n| --- | --- | --- | --- |")
    for at, mark in enumerate(found["marks"]):
        counts = f"{mark['threads']} | {mark['files']}"
        print(f"| {at * 10_000:,} | {mark['memory'] / MB:,.1f} MB | {counts} |")


def gpt2() -> None:
    plain, watched = (in_own_process(run_gpt2, every=every) for every in (None, 100))
    print(f"GPT-2: {watched['last']}")
    print(f"  peak {watched['peak'] / MB:,.0f} MB, beside {plain['peak'] / MB:,.0f} MB unwatched")
    print(f"  that is {watched['peak'] / plain['peak']:.2f} × (goal: 3)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["sizes", "long_run", "gpt2"])
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        run = {"run_stack": run_stack, "run_gpt2": run_gpt2}[args.run[0]]
        print(json.dumps(run(**json.loads(args.run[1]))))
        return
    for part in args.parts:
        {"sizes": sizes, "long_run": long_run, "gpt2": gpt2}[part]()


if __name__ == "__main__":
    main()
