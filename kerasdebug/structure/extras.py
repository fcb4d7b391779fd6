"""The libraries that only some formats need."""

import importlib
from typing import Any

from kerasdebug.errors import UsageError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"its format needs the {extra} extra ({error}). Run: pip install 'kerasdebug[{extra}]'"
        ) from error
