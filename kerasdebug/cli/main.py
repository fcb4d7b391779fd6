"""Parses the command line, and hands over to a subcommand.

A subcommand is a module with `add_parser(subparsers)` and `run(args) -> int`, and has the
module's name. It imports Keras only inside `run`, so that the others start quickly.
"""

import argparse
import errno
import io
import os
import sys
import traceback
from collections.abc import Sequence

from kerasdebug import paths
from kerasdebug.cli import compare, cure, describe, diagnose, export, record, show, verify
from kerasdebug.cli.importing import import_modules
from kerasdebug.errors import UsageError
from kerasdebug.text import printable
from kerasdebug.version import __version__

COMMANDS = (compare, show, export, describe, diagnose, record, verify, cure)

_BAD_INPUT = 2
_NOTHING_CHECKED = 3
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit code."""
    parser = argparse.ArgumentParser(
        prog="kerasdebug",
        description="Find the layer at which a Keras model goes wrong, and the step.",
        epilog="Exit codes: 0 agrees, 1 fault found, 2 bad input, 3 nothing could be checked.",
    )
    parser.add_argument("--version", action="version", version=f"kerasdebug {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers)
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal can't encode must not end in a traceback, whose exit code is 1.
        sys.stdout.reconfigure(errors="backslashreplace")
    commands = {command.__name__.rpartition(".")[2]: command for command in COMMANDS}
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Before anything imports TensorFlow.
    try:
        import_modules(getattr(args, "imports", ()))
        code: int = commands[args.command].run(args)
        sys.stdout.flush()
    except UsageError as error:
        text = "\n".join(map(printable, str(error).splitlines()))
        print(f"kerasdebug {args.command}: {text}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if _is_closed_pipe(error):
            # Python flushes once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        # Python's own exit code, 1, would read as a fault in the model.
        traceback.print_exc()
        return _NOTHING_CHECKED
    return code


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls a write to a closed pipe an invalid argument."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (paths.ON_WINDOWS and is_invalid)
