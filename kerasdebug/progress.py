"""Shows on a terminal what a long piece of work is doing."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from kerasdebug.text import printable

_ERASE = "\r\x1b[K"
_WIDTH = 79


@contextlib.contextmanager
def progress(what: str) -> Iterator[Callable[[str], None]]:
    """Keep one line on standard error, if that is a terminal. It yields a way to add a detail."""
    stream = sys.stderr
    is_shown = stream is not None and stream.isatty()

    def write(text: str) -> None:
        if is_shown:
            with contextlib.suppress(OSError, ValueError):  # Nobody is listening any more.
                stream.write(_ERASE + printable(text)[:_WIDTH])
                stream.flush()

    write(f"kerasdebug: {what}")
    try:
        yield lambda detail: write(f"kerasdebug: {what}: {detail}")
    finally:
        write("")
