"""What a reproducer is written from."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.measure import absolute_difference, largest_finite


@dataclass(frozen=True)
class ScriptSide:
    """How a script runs one side.

    Attributes:
        backend: The Keras backend.
        execution: An execution word such as "xla", a runtime word such as "litert:int8", or
            "recorded" for a side whose values are the constant of that name.
        dtype: What the script's `make` is given: a layer's policy, or the dtype of other inputs.
        device: As `keras.device` takes it, or empty for the default.
    """

    backend: str
    execution: str
    dtype: str
    device: str = ""


@dataclass(frozen=True)
class RandomArray:
    """Stands for normal float32 numbers from a fixed seed, which take one line to write."""

    shape: tuple[int, ...]
    mean: float
    spread: float

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Data = Array | RandomArray


@dataclass(frozen=True, eq=False)
class FaultCase:
    """One fault, taken out of its model.

    Attributes:
        title: A sentence on what goes wrong.
        code: The body of the script's `make(dtype)`, which returns a function of the inputs.
        inputs: That function's arguments, by name.
        constants: The other arrays that `code` uses. Those named "weight…" keep their shapes when
            the input is made smaller.
        sides: The reference and the target.
        tolerance: The largest absolute difference at which the sides agree.
        rounding_share: The share of the largest value that healthy rounding stays well below.
        is_gradient: Whether the function's gradient at its first argument is compared.
        channel: The place along the last axis that is compared, or None for all.
        example: The example that differs most, where it shows the fault without the others.
        definitions: The source of the user's own classes and functions that `code` needs.
        imports: The import statements that those need.
        is_from_log: Whether it was read from a log. Then it is never run.
    """

    title: str
    code: str
    inputs: Mapping[str, Data]
    constants: Mapping[str, Data]
    sides: tuple[ScriptSide, ScriptSide]
    tolerance: float
    rounding_share: float = 0.0
    is_gradient: bool = False
    channel: int | None = None
    example: int | None = None
    definitions: tuple[str, ...] = ()
    imports: frozenset[str] = field(default_factory=frozenset)
    is_from_log: bool = False

    @property
    def arrays(self) -> dict[str, Data]:
        """The inputs and the constants."""
        return {**self.inputs, **self.constants}

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays.values() if isinstance(x, np.ndarray))


def largest_gap(reference: Array, target: Array) -> float:
    """Return the largest difference, which is infinite if shapes, NaN or Inf differ."""
    if reference.shape != target.shape:
        return math.inf
    return float(absolute_difference(reference, target).max(initial=0))


def tolerance_for(reference: Array, target: Array, rounding_share: float) -> float:
    """Return a difference that these values exceed, and that a mended layer's would not."""
    gap, rounding = largest_gap(reference, target), rounding_share * largest_finite([reference])
    if not 0 < gap < math.inf:
        return rounding
    # The reference may be zero, which says nothing about the size of its rounding errors.
    return min(gap / 2, max(rounding, gap / 100))


def giving(case: FaultCase | str) -> Callable[[], FaultCase | str]:
    """Return a `Report._culprit_case` that gives this, and can be pickled."""
    return functools.partial(_itself, case)


def _itself(case: FaultCase | str) -> FaultCase | str:
    return case


def is_weight(name: str) -> bool:
    """Return whether the array of this name belongs to the layer, and not to the batch."""
    return name.startswith("weight")
