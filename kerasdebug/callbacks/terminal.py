"""Prints lines during `fit` without breaking its progress bar."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import TextIO

from kerasdebug.events.folders import remote_name
from kerasdebug.progress import ERASE_LINE, progress_hidden
from kerasdebug.text import printable


def say(text: str, over_bar: bool = False) -> None:
    """Print one line. With `over_bar` it overwrites the progress bar, which continues below."""
    # Standard output may have been closed.
    with progress_hidden(), contextlib.suppress(OSError, ValueError):
        if sys.stdout is not None:
            _write(sys.stdout, text, over_bar)


def _write(stream: TextIO, text: str, over_bar: bool) -> None:
    erase = ERASE_LINE if stream.isatty() else "\r"
    line = f"{erase if over_bar else ''}kerasdebug: {printable(text)}\n"
    encoding = getattr(stream, "encoding", None) or "utf-8"
    # One write, since the bar may be drawn from another thread.
    stream.write(line.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def tensorboard_command(log_dir: Path) -> str:
    """Return the shell command that opens these logs in TensorBoard."""
    here = Path.cwd()
    folder = str(log_dir.relative_to(here) if log_dir.is_relative_to(here) else log_dir)
    folder = remote_name(log_dir) or folder
    quoted = subprocess.list2cmdline([folder]) if os.name == "nt" else shlex.quote(folder)
    return f"tensorboard --logdir {quoted}"
