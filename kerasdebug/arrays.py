"""The type in which values cross from package to package."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
