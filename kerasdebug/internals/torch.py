"""What kerasdebug uses of torch's private attributes."""

from typing import Any


def times_written(tensor: Any) -> int:
    """Return a number that grows whenever a tensor is changed in place."""
    return int(tensor._version)
