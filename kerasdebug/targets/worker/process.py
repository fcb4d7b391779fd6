"""Starts a worker process, waits for its answers, and ends it."""

import contextlib
import importlib.util
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any

from kerasdebug.errors import UsageError, brief
from kerasdebug.progress import progress
from kerasdebug.targets.protocol import SideLost
from kerasdebug.targets.worker import channel
from kerasdebug.targets.worker.main import CPU_ONLY_VARIABLE, ErrorReply

TIMEOUT_VARIABLE = "KERASDEBUG_WORKER_TIMEOUT"
# Compiling a large model's backward pass on a CPU takes minutes.
_DEFAULT_TIMEOUT = 600.0
_TICK = 0.25
_PIPE_BYTES = 1 << 20
_LOG_TAIL = 2000

# Not multiprocessing, which runs the user's script again.
_BOOTSTRAP = (
    "import sys; parent, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from kerasdebug.targets.worker.main import main; main(int(parent))"
)
_ENVIRONMENT = {
    "KERAS_NNX_ENABLED": "false",
    "JAX_TRACEBACK_FILTERING": "off",  # A traceback shows whose operations a layer uses.
    # Leave the GPU's memory to the training.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
# Merely starting on a GPU takes some of its memory, which the training may need.
_CPU_ENVIRONMENT = {
    CPU_ONLY_VARIABLE: "1",
    # Not "", which removes a variable on Windows.
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    # These also keep a backend off Apple's GPU, and replace what the training has set.
    "JAX_PLATFORMS": "cpu",
    "JAX_PLATFORM_NAME": "cpu",
    "KERAS_TORCH_DEVICE": "cpu",
}


class Process:
    """A running worker. It ends on `stop`, on garbage collection, or when this process ends.

    Args:
        engine: Its Keras backend.
        is_cpu_only: Whether every accelerator is hidden from it.
    """

    def __init__(self, engine: str, is_cpu_only: bool = False) -> None:
        self._engine = engine
        _timeout()  # A bad value is refused before anything starts.
        if importlib.util.find_spec(engine) is None:
            raise UsageError(f"The {engine} backend is not installed. {_install(engine)}")
        devices = _CPU_ENVIRONMENT if is_cpu_only else {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, str(os.getpid()), *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **_ENVIRONMENT, **devices, "KERAS_BACKEND": engine},
            # Ctrl-C is for this process, which may well go on.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.stop = weakref.finalize(self, _stop, self._child, self._log, os.getpid())
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        self._requests, self._replies = self._child.stdin, self._child.stdout
        _enlarge(self._requests, self._replies)
        self._is_ready = False

    @property
    def is_stopped(self) -> bool:
        return not self.stop.alive

    def ask(self, method: str, *arguments: Any) -> Any:
        """Return what a method of the worker's `Server` returns, or raise its exception."""
        if not self._is_ready:
            self._await_start()

        def exchange() -> Any:
            channel.send(self._requests, (method, arguments))
            return channel.decode(channel.receive(self._replies))

        reply = self._wait(exchange, f"waiting for {self._engine}", _timeout())
        if isinstance(reply, ErrorReply):
            raise reply.as_error()
        return reply

    def _await_start(self) -> None:
        def greeting() -> Any:
            any(line.endswith(channel.GREETING) for line in self._replies)
            return channel.decode(channel.receive(self._replies))

        engine, limit = self._engine, max(_timeout(), _DEFAULT_TIMEOUT)
        if failure := self._wait(greeting, f"starting {engine}", limit):
            self.stop()
            reason = brief(failure.as_error())
            raise UsageError(f"Keras doesn't start on {engine} ({reason}). {_install(engine)}")
        self._is_ready = True

    def _wait(self, exchange: Callable[[], Any], what: str, limit: float) -> Any:
        """Return `exchange()`, or raise `SideLost` if the worker dies or takes over `limit` s.

        `what` is shown as progress. The exchange runs in a thread, since reading a pipe has no time
        limit, and on Windows doesn't heed Ctrl-C.
        """
        replies: list[Any] = []
        done, logged = threading.Event(), os.fstat(self._log.fileno()).st_size

        def run() -> None:
            try:
                with contextlib.suppress(EOFError, OSError, ValueError):
                    replies.append(exchange())
            finally:
                done.set()

        try:
            threading.Thread(target=run, daemon=True).start()
            # Ticks are counted, so that time for which this process is suspended is not.
            waited = 0.0
            with progress(what):
                while not done.wait(_TICK) and self._child.poll() is None:
                    if (waited := waited + _TICK) >= limit:
                        raise SideLost(
                            f"the {self._engine} worker gave no answer in {limit:g} s and was "
                            f"stopped; if it needs longer, set {TIMEOUT_VARIABLE}"
                        )
            if not (done.wait(_TICK) and replies):
                raise SideLost(f"the {self._engine} worker {self._describe_exit(logged)}")
        except BaseException:
            self.stop()  # Its next answer would be to the wrong question.
            raise
        return replies[0]

    def _describe_exit(self, logged: int) -> str:
        """Return how the worker ended, with its last line after the first `logged` bytes."""
        try:
            code = self._child.wait(5)
        except subprocess.TimeoutExpired:
            return "broke off its answer"
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        self._log.seek(max(logged, self._log.seek(0, os.SEEK_END) - _LOG_TAIL))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"{how}; the last line of its log is: {lines[-1].strip()}" if lines else how


def _stop(child: "subprocess.Popen[bytes]", log: IO[bytes], owner: int) -> None:
    if os.getpid() != owner:  # A fork of the process that started it.
        return
    if sys.platform != "win32" and child.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)  # With the compilers that it has started.
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(10)
    for stream in (child.stdin, child.stdout, log):
        # The raw file, since a thread that is still waiting holds the buffer's lock.
        with contextlib.suppress(OSError):
            getattr(stream, "raw", log).close()


def _enlarge(*pipes: IO[bytes]) -> None:
    """Large arrays pass faster through a larger pipe."""
    if sys.platform == "linux":
        import fcntl

        for pipe in pipes:
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise UsageError(f"{TIMEOUT_VARIABLE}={text!r} must be a number of seconds above 0.")
    return seconds


def _install(engine: str) -> str:
    package = engine if engine == "tensorflow" else f"'kerasdebug[{engine}]'"
    return f"Run: pip install {package}"
