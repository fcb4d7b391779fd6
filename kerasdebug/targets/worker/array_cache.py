"""Keeps track of the arrays that a worker holds, so that each is sent once."""

import contextlib
import hashlib
import itertools
import weakref

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend, dtype_of
from kerasdebug.capture.calls import Tensor
from kerasdebug.targets.worker.messages import ArrayKey


class ArrayCache:
    """Gives each tensor a key, and remembers which keys the worker has an array for.

    Within one check, the same tensor object has the same key. A weight's key is a hash of its
    values, so a weight that training has not changed is not sent again in the next check.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._numbers = itertools.count()
        self._keys: dict[int, tuple[weakref.ref[Tensor], ArrayKey]] = {}
        self._held: set[ArrayKey] = set()
        self._used: dict[ArrayKey, Tensor] = {}

    def begin_check(self) -> None:
        self._keys.clear()

    def key_of(self, tensor: Tensor, by_value: bool = False) -> ArrayKey:
        """Return a tensor's key for the next request. With `by_value`, it is a hash."""
        reference, array_key = self._keys.get(id(tensor), (None, None))
        if array_key is None or reference is None or reference() is not tensor:
            array_key = self._digest(tensor) if by_value else next(self._numbers)
            with contextlib.suppress(TypeError):  # NumPy's scalars have no weak references.
                self._keys[id(tensor)] = weakref.ref(tensor), array_key
        self._used[array_key] = tensor
        return array_key

    def changes(self) -> tuple[dict[ArrayKey, tuple[Array, str]], set[ArrayKey]]:
        """Return the arrays that the next request must bring, and the keys no longer needed."""
        used, self._used = self._used, {}
        self._keys = {k: entry for k, entry in self._keys.items() if entry[0]() is not None}
        stale = self._held - used.keys() - {array_key for _, array_key in self._keys.values()}
        new = {k: (self._array(v), dtype_of(v)) for k, v in used.items() if k not in self._held}
        self._held = (self._held - stale) | new.keys()
        return new, stale

    def _array(self, tensor: Tensor) -> Array:
        is_scalar = isinstance(tensor, np.generic)
        return np.asarray(tensor if is_scalar else self._backend.to_numpy(tensor), order="C")

    def _digest(self, tensor: Tensor) -> bytes:
        array = self._array(tensor)
        digest = hashlib.sha256(f"{dtype_of(tensor)}{array.shape}".encode())
        digest.update(array.data)
        return digest.digest()
