"""Makes a case as small as it can be while it still shows its fault."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.reproducer.case import Data, FaultCase, RandomArray, is_weight
from kerasdebug.diff.reproducer.script import is_uniform

# An array with more values than this is tried as random numbers, which take one line.
_FEW_VALUES = 16
_DIGITS = 3


def shrink(case: FaultCase, shows_fault: Callable[[FaultCase], bool]) -> FaultCase:
    """Return the case after each simplification with which `shows_fault` still holds."""

    def tried(changes: Mapping[str, Data]) -> bool:
        nonlocal case
        candidate = with_arrays(case, changes)
        is_kept = bool(changes) and shows_fault(candidate)
        case = candidate if is_kept else case
        return is_kept

    def simplify(change: Callable[[Array], Data], arrays: Mapping[str, Data]) -> None:
        """Try a change on all of these arrays at once, and then on each by itself."""
        floats = {k: x for k, x in arrays.items() if isinstance(x, np.ndarray) and _is_varied(x)}
        changes = {k: new for k, x in floats.items() if (new := change(x)) is not x}
        if not tried(changes) and len(changes) > 1:
            for name, values in changes.items():
                tried({name: values})

    # Weights go first, since a whole batch is far likelier to show the fault with others too.
    simplify(_as_random, {name: x for name, x in case.arrays.items() if is_weight(name)})
    # A single number fits outputs of any shape, which leaves the inputs free to change theirs.
    tried({x: np.ones((), np.float32) for x in case.constants if x.startswith("upstream")})
    for axis in range(max(map(np.ndim, _of_the_batch(case).values()), default=0)):
        for size in {x.shape[axis] for x in _of_the_batch(case).values() if x.ndim > axis}:
            while size > 1:
                half = (size + 1) // 2
                parts = slice(half), slice(size - half, size)
                if not any(tried(cut(case, axis, size, part)) for part in parts):
                    break
                size = half
    simplify(_as_random, _of_the_batch(case))
    simplify(_with_few_digits, case.arrays)
    return case


def with_arrays(case: FaultCase, changes: Mapping[str, Data]) -> FaultCase:
    """Return the case with these inputs and constants replaced."""
    inputs, constants = (
        {name: changes.get(name, x) for name, x in arrays.items()}
        for arrays in (case.inputs, case.constants)
    )
    return replace(case, inputs=inputs, constants=constants)


def cut(case: FaultCase, axis: int, size: int, part: slice) -> dict[str, Array]:
    """Return a part of each of the batch's arrays whose axis has this size."""
    arrays = _of_the_batch(case).items()
    place = (*[slice(None)] * axis, part)
    return {name: x[place] for name, x in arrays if x.shape[axis : axis + 1] == (size,)}


def _of_the_batch(case: FaultCase) -> dict[str, Array]:
    arrays = case.arrays.items()
    return {name: x for name, x in arrays if isinstance(x, np.ndarray) and not is_weight(name)}


def _is_varied(values: Array) -> bool:
    return values.dtype == np.float32 and not is_uniform(values)


def _as_random(values: Array) -> Data:
    if values.size <= _FEW_VALUES or not np.isfinite(values).all():
        return values
    return RandomArray(values.shape, float(values.mean()), float(values.std(dtype=np.float64)))


def _with_few_digits(values: Array) -> Data:
    if values.size > 100 * _FEW_VALUES:
        return values
    short = [float(f"{x:.{_DIGITS}g}") for x in values.flat]
    return np.array(short, np.float32).reshape(values.shape)
