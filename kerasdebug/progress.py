"""Shows on a terminal what a long piece of work is doing, in one line on standard error."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TextIO

from kerasdebug.text import printable

ERASE_LINE = "\r\x1b[K"
QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25


@dataclass(eq=False)
class _Task:
    text: str


class _StatusLine:
    """Names the outermost task and the innermost. A thread draws it, since compiling blocks."""

    def __init__(self, stream: TextIO) -> None:
        self.tasks: list[_Task] = []
        self.ended = threading.Event()
        self._stream, self._began, self._is_drawn = stream, time.monotonic(), False
        threading.Thread(target=self._keep_drawing, daemon=True).start()

    def _keep_drawing(self) -> None:
        while not self.ended.wait(_REDRAW_SECONDS):
            with _lock:
                self.draw()

    def draw(self) -> None:
        seconds = time.monotonic() - self._began
        if self.tasks and seconds >= QUIET_SECONDS:
            text = ": ".join(task.text for task in (self.tasks[0], *self.tasks[1:][-1:]))
            elapsed = f" ({seconds:.0f} s)"
            # A line that wraps can't be erased.
            room = max(shutil.get_terminal_size().columns - len(elapsed) - 1, 0)
            self._write(printable(f"kerasdebug: {text}")[:room] + elapsed)

    def erase(self) -> None:
        if self._is_drawn:  # If not, the line may hold Keras's progress bar.
            self._write("")

    def _write(self, text: str) -> None:
        self._is_drawn = bool(text)
        with contextlib.suppress(OSError, ValueError):  # Nobody is listening any more.
            self._stream.write(ERASE_LINE + text)
            self._stream.flush()


_lock = threading.RLock()
_line: _StatusLine | None = None


@contextlib.contextmanager
def progress(what: str) -> Iterator[Callable[[str], None]]:
    """Say `what` the block does, once the work has taken two seconds. Blocks may be nested.

    It yields a function that adds a detail, such as a count.
    """
    global _line
    task = _Task(what)

    def show(detail: str) -> None:
        task.text = f"{what}: {detail}"

    with _lock:
        if _line is None and _is_terminal(sys.stderr):
            _line = _StatusLine(sys.stderr)
        if line := _line:
            line.tasks.append(task)
            line.draw()
    try:
        yield show
    finally:
        with _lock:
            if line:
                line.tasks.remove(task)
                if not line.tasks:
                    line.erase()
                    line.ended.set()
                    _line = None


@contextlib.contextmanager
def progress_hidden() -> Iterator[None]:
    """Take the line off the terminal while the block prints."""
    with _lock:
        if _line:
            _line.erase()
        yield


def _is_terminal(stream: TextIO | None) -> bool:
    with contextlib.suppress(ValueError):  # It has been closed.
        return stream is not None and stream.isatty()
    return False
