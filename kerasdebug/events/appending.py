"""Appending so that a reader can tell a write that is under way from one that was cut off."""

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl


def append_all(path: Path, chunks: Iterable[bytes]) -> int:
    """Hand chunks to the operating system: all of them, or, on an error, none. Give the size."""
    with open(path, "ab", buffering=0) as file:
        _is_locked_out(file, exclusive=True)
        start = file.tell()
        try:
            for chunk in chunks:
                data = memoryview(chunk)
                while data:
                    data = data[file.write(data) :]
        except BaseException:
            with contextlib.suppress(OSError):
                file.truncate(start)
            raise
        return file.tell()


def is_growing(file: IO[bytes], size: int) -> bool:
    """Whether a writer is in the middle of an append, or has been since the file had this size."""
    return _is_locked_out(file, exclusive=False) or os.fstat(file.fileno()).st_size != size


def _is_locked_out(file: IO[bytes], exclusive: bool) -> bool:
    """Lock a file until it is closed. Nobody waits for this lock, which is only a sign."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except OSError as error:  # Some file systems have no locks.
            return isinstance(error, BlockingIOError)
    return False
