"""Checks of arguments that several entry points take."""

import math
import numbers
from typing import Any

from kerasdebug.errors import UsageError


def whole_number(value: Any, argument: str, least: int) -> int | None:
    """Accept None, or a whole number such as 100 or 1e9."""
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and least <= value < math.inf and value == int(value)):
        raise UsageError(f"{argument}={value!r} must be a whole number, {least} or more.")
    return int(value)


def positive_tolerance(tolerance: Any) -> float:
    if not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < math.inf:
        raise UsageError(f"tolerance={tolerance!r} must be a positive number, such as 2.0.")
    return float(tolerance)
