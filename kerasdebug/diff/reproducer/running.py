"""Runs scripts in other processes, where nothing of the user's process can help them along."""

import contextlib
import os
import subprocess
import sys
from concurrent import futures
from pathlib import Path

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.reproducer.case import FaultCase
from kerasdebug.diff.reproducer.script import DATA_SUFFIX, DIFFER, Script, write_script

MAX_SECONDS = 300

# Reads the path of a script from each line, and saves one side's values beside that script.
_SERVER = """
import os, runpy, sys
answers, side = os.fdopen(os.dup(1), "w"), sys.argv[1]
os.dup2(2, 1)
import keras, numpy
for line in sys.stdin.buffer:
    path, error = os.fsdecode(line[:-1]), ""
    try:
        numpy.save(path + side, numpy.float64(runpy.run_path(path)[side]()))
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    print(ascii(" ".join(error.split())[:200])[1:-1], file=answers, flush=True)
"""


class ScriptFailed(Exception):
    """A script raised, crashed or took too long. The message says which."""


def save(script: Script, path: Path) -> None:
    """Write a script, and its data if it has any."""
    if script.data is not None:
        Path(f"{path}{DATA_SUFFIX}").write_bytes(script.data)
    path.write_text(script.text, "utf-8")


def _environment(**changes: str) -> dict[str, str]:
    # Training may still hold the accelerator's memory, so none is set aside in advance.
    on_demand = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    return {**os.environ, **on_demand, **changes}


def sides_differ(path: Path) -> bool:
    """Run a script as its reader would, and return whether it says that the sides differ."""
    try:
        done = subprocess.run(
            [sys.executable, path],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=_environment(),
            timeout=MAX_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False
    # An exception exits with 1 too.
    return done.returncode == 1 and DIFFER.encode() in done.stdout


class SideProcesses:
    """One process for each side, which runs many versions of a case and starts Keras only once."""

    def __init__(self, case: FaultCase, folder: Path, stack: contextlib.ExitStack) -> None:
        self._path = folder / "candidate.py"
        self._readers = stack.enter_context(futures.ThreadPoolExecutor(2))
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        for name, side in zip(("reference", "target"), case.sides, strict=True):
            backend = case.sides[1].backend if side.execution == "recorded" else side.backend
            process = self._processes[name] = subprocess.Popen(
                [sys.executable, "-c", _SERVER, name],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                env=_environment(KERAS_BACKEND=backend),
            )
            stack.enter_context(process)
            stack.callback(process.kill)

    def values(self, case: FaultCase) -> tuple[Array, Array]:
        """Return what the script of a case compares, or raise `ScriptFailed`."""
        save(write_script(case), self._path)
        answers = {name: self._readers.submit(self._ask, name) for name in self._processes}
        errors = {}
        for name, answer in answers.items():
            if not futures.wait([answer], MAX_SECONDS).done:
                self._processes[name].kill()
            errors[name] = answer.result()
        for name, error in errors.items():
            if error:
                raise ScriptFailed(f"on the {name}, {error}")
        reference, target = (np.load(f"{self._path}{name}.npy") for name in self._processes)
        if case.channel is None:
            return reference, target
        if min(x.shape[-1] if x.ndim else 0 for x in (reference, target)) <= case.channel:
            raise ScriptFailed("it lacks the channel at fault")
        return reference[..., case.channel], target[..., case.channel]

    def _ask(self, side: str) -> str:
        """Return the error of one side, or nothing if it gave its values."""
        process = self._processes[side]
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(OSError):
            process.stdin.write(os.fsencode(self._path) + b"\n")
            if answer := process.stdout.readline():
                return answer.decode().strip() and f"it raises {answer.decode().strip()}"
        return f"it crashes, or takes over {MAX_SECONDS} seconds"
