"""Starts the processes of a distributed job on loopback, and reads what they leave."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent.parent
TIMEOUT = 1800  # Only a guard against a hang.

# The last batch has three examples, which leaves the fourth replica none.
X = np.random.default_rng(0).standard_normal((19, 6)).astype("float32")
Y = np.random.default_rng(1).standard_normal((19, 2)).astype("float32")
BATCHES = [slice(0, 8), slice(8, 16), slice(16, 19)]
RATE = 0.125


def looks_at(*scenes):
    """Gives a test the `scene` fixture, for these scenes of `jobs.py`."""

    def decorate(test):
        test.scenes = scenes
        return test

    return decorate


class Scene:
    """What one scene left.

    Attributes:
        results: By worker: what the scene returned, and "said", "warnings" and "error".
        logs: The chief's log directory. Each worker was given its own.
        last_device: The name of the last device of all.
    """

    def __init__(self, folder, name, engine, devices):
        self.folder, self.name, self.engine = folder, name, engine
        paths = sorted(folder.glob(f"{name}-?.json"))
        assert paths, (folder / "output-0.txt").read_text()[-3000:]
        self.results = [json.loads(path.read_text()) for path in paths]
        self.chief, self.logs = self.results[0], folder / f"{name}-0"
        self.devices = 2 if engine == "workers" else devices
        self.last_device = "cpu:0 of worker 1" if engine == "workers" else f"cpu:{devices - 1}"
        self.batches = BATCHES[:2] if engine.endswith("parallel") else BATCHES

    def assert_untroubled(self):
        assert [(x["error"], x["warnings"]) for x in self.results] == [(None, [])] * len(
            self.results
        )


def free_addresses(number):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(number)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


@contextlib.contextmanager
def started(engine, folder, scenes, devices):
    """The processes of one job, with so many devices each. They are killed at the end."""
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "KERAS_BACKEND": "jax" if engine.endswith("parallel") else "tensorflow",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
    }
    configs = [{}]
    if engine == "workers":
        cluster = {"worker": free_addresses(2)}
        tasks = ({"cluster": cluster, "task": {"type": "worker", "index": n}} for n in (0, 1))
        configs = [{"TF_CONFIG": json.dumps(task)} for task in tasks]
    command = [sys.executable, "-m", "tests.distributed.jobs", engine, str(devices), str(folder)]
    processes = []
    try:
        for worker, config in enumerate(configs):
            with open(folder / f"output-{worker}.txt", "w") as output:
                streams = {"stdout": output, "stderr": subprocess.STDOUT}
                processes.append(
                    subprocess.Popen([*command, *scenes], env=environment | config, **streams)
                )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run(engine, folder, scenes, devices):
    """Run a job until each of its processes has ended by itself."""
    with started(engine, folder, scenes, devices) as processes:
        for process in processes:
            process.wait(TIMEOUT)
