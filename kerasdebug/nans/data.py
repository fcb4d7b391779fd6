"""Finds the values in a batch that may have begun a NaN, and mends them to see if they did."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import dtype_of, is_dense_float
from kerasdebug.nans.origin import NanOrigin, word_for
from kerasdebug.summaries.tensors import as_array
from kerasdebug.text import count

Flaw = Callable[[Array], Array]

PARTS = ("input", "labels")
_NAMES = ("input", "labels", "sample weights")
_OUTLYING = 1e4


def is_missing(values: Array) -> Array:
    return np.asarray(~np.isfinite(values))


def is_outlier(values: Array) -> Array:
    """Far above 1 and above nine tenths of the tensor, in no more than a few examples."""
    sizes = np.abs(values[np.isfinite(values)]).astype(np.float64)
    usual = np.quantile(sizes, 0.9, method="lower") if sizes.size else 0
    places = np.atleast_1d(np.isfinite(values) & (np.abs(values) > _OUTLYING * max(usual, 1)))
    examples = np.count_nonzero(places.any(axis=tuple(range(1, places.ndim))))
    return np.reshape(places & (examples <= max(len(places) / 4, 1)), values.shape)


def is_bad(tensor: Any) -> bool:
    """Whether this is a dense float tensor that holds NaN or Inf."""
    return _places(tensor, is_missing) is not None


def bad_data(batch: Any, part: str, flaw: Flaw = is_missing) -> NanOrigin | None:
    """Look at the "input", or else at the labels and the sample weights."""
    for name, nest in zip(_NAMES, _parts_of(batch), strict=False):
        for path, leaf in keras.tree.flatten_with_path(nest) if _is_in(name, part) else ():
            if (places := _places(leaf, flaw)) is not None:
                where = name + "".join(f"[{key!r}]" for key in path)
                return _origin(part, where, np.atleast_1d(as_array(leaf)), np.atleast_1d(places))
    return None


def mended(batch: Any, part: str, flaw: Flaw = is_missing) -> Any:
    """The batch with an ordinary value of the same tensor in each flawed place of one part."""

    def mend(leaf: Any) -> Any:
        if (places := _places(leaf, flaw)) is None:
            return leaf
        values = as_array(leaf)
        others = values[~places & np.isfinite(values)]
        values = np.where(places, others[0] if others.size else 0, values)
        return keras.ops.convert_to_tensor(values, dtype_of(leaf))

    parts = [
        keras.tree.map_structure(mend, nest) if _is_in(name, part) else nest
        for name, nest in zip(_NAMES, _parts_of(batch), strict=False)
    ]
    return type(batch)(parts) if isinstance(batch, tuple | list) else parts[0]


def _parts_of(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,)


def _is_in(name: str, part: str) -> bool:
    return (name == "input") == (part == "input")


def _places(leaf: Any, flaw: Flaw) -> Array | None:
    if not (hasattr(leaf, "dtype") and is_dense_float(leaf)):
        return None
    places = flaw(as_array(leaf))
    return places if places.any() else None


def _origin(part: str, where: str, values: Array, places: Array) -> NanOrigin:
    first = tuple(map(int, np.argwhere(places)[0]))
    rows = int(np.count_nonzero(places.reshape(len(places), -1).any(axis=1)))
    at = f", at index {list(first[1:])}" if first[1:] else ""
    more = f" So do {count(rows - 1, 'more example')}." if rows > 1 else ""
    if np.isfinite(values[first]):
        value, advice = f"{values[first]:.3g}", "Drop or clip such values, or take their logarithm."
    else:
        value = word_for(values[first])
        advice = "Drop or fill such values, and check the preprocessing for a division by 0."
    evidence = (
        f"The NaN began in the data: example {first[0]} of this batch has {value} in its "
        f"{where}{at}.{more}"
    )
    return NanOrigin(f"nan_{part}", None, evidence, advice)
