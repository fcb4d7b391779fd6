"""Makes layers of the running backend from what `packing.py` wrote on another."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

import keras

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import load_backend
from kerasdebug.internals.keras import WRAPPED_METHODS


class NotCopied:
    """Replaces a value that can't be copied. A layer that uses it raises, and so is unchecked."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __reduce__(self) -> Any:
        return NotCopied, (self._reason,)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AttributeError(self._reason)

    __getattr__ = __call__ = __bool__ = __getitem__ = __enter__ = __exit__ = _refuse


def unpack(data: bytes, objects: Sequence[Any] = ()) -> tuple[Any, list[Any]]:
    """Return a packed value and its new layers and variables. `objects` are the earlier ones."""

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return objects.__getitem__ if found is known else found

    unpacker = Unpacker(io.BytesIO(data))
    value, made = unpacker.load(), []
    for owner, state in iter(unpacker.load, None):
        vars(owner).update({**_bookkeeping(owner), **state})
        made.append(owner)
    return value, made


def known(position: int) -> Any:
    """In a pickle, this stands for a look-up in the objects that `unpack` is given."""
    raise pickle.UnpicklingError(f"Object {position} can only be read by unpack.")


def empty_object(kind: type, ancestry: list[tuple[type, tuple[type, ...]]]) -> Any:
    """Return an object without attributes, after giving its classes the bases they had."""
    for ancestor, bases in ancestry:
        if ancestor.__bases__ != bases:
            ancestor.__bases__ = bases
    return object.__new__(kind)


def variable(shape: tuple[int, ...], dtype: str, trainable: bool, name: str) -> Any:
    """Return a variable of zeros. It stays on the CPU, since each pass brings its real value."""
    with load_backend().on_device("cpu:0"):
        return keras.Variable("zeros", shape, dtype, trainable, name=name)


def tensor(values: Array, dtype: str) -> Any:
    """Return a tensor of this backend, or a `NotCopied` if it lacks the dtype."""
    try:
        return keras.ops.convert_to_tensor(values.copy(), dtype)
    except (TypeError, ValueError, RuntimeError):
        return NotCopied(f"it holds a {dtype} tensor, which {keras.backend.backend()} doesn't have")


def _bookkeeping(owner: Any) -> dict[str, Any]:
    """Return the attributes that a new object of its kind has on this backend."""
    kinds = (keras.Model, keras.layers.Layer, keras.Operation, keras.metrics.Metric)
    kind = next((kind for kind in kinds if isinstance(owner, kind)), None)
    blank = vars(kind(name="blank")) if kind else {}
    return {name: value for name, value in blank.items() if name not in WRAPPED_METHODS}
