"""`--import`: runs the user's modules, so that their custom layers are registered with Keras."""

import argparse
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from kerasdebug.errors import UsageError, brief


def add_import_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module or .py file, which registers your custom layers",
    )


def import_modules(modules: Iterable[str]) -> None:
    """Import each. A name is looked for in the current folder first, as by `python -m`."""
    for module in modules:
        path = Path(module.removesuffix(".py")).expanduser()
        sys.path.insert(0, str(path.parent.absolute()))
        try:
            importlib.import_module(path.name)
        except (Exception, SystemExit) as error:  # Its exit code would pass for a verdict.
            raise UsageError(f"--import {module} failed ({brief(error)}).") from error
