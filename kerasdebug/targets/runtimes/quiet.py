"""Keeps the converters' and runtimes' own logs off the user's terminal."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Most of it comes from C++, which writes straight to the file descriptors."""
    with contextlib.ExitStack() as undo:
        _flush()
        nowhere = undo.enter_context(open(os.devnull, "wb"))
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):  # It is closed.
                saved = os.dup(descriptor)
                undo.callback(os.close, saved)
                undo.callback(os.dup2, saved, descriptor)
                os.dup2(nowhere.fileno(), descriptor)
        undo.callback(_flush)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        # Logging through absl adds a handler, which would change how the user's logs look.
        undo.callback(_keep_handlers, list(logging.root.handlers))
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _keep_handlers(handlers: list[logging.Handler]) -> None:
    logging.root.handlers[:] = handlers


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
