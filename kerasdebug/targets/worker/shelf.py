"""Keeps track of the arrays that a worker holds, so that each is sent once."""

import contextlib
import hashlib
import itertools
import weakref

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend, dtype_of
from kerasdebug.capture.calls import Tensor
from kerasdebug.targets.worker.messages import Token


class Shelf:
    """A tensor is known by its identity during a check, and a weight by its values after that."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._numbers = itertools.count()
        self._tokens: dict[int, tuple[weakref.ref[Tensor], Token]] = {}
        self._held: set[Token] = set()
        self._used: dict[Token, Tensor] = {}

    def begin_check(self) -> None:
        self._tokens.clear()

    def token(self, tensor: Tensor, may_last: bool = False) -> Token:
        """Name a tensor for the next request. One that `may_last` may be the same next check."""
        reference, token = self._tokens.get(id(tensor), (None, None))
        if token is None or reference is None or reference() is not tensor:
            token = self._digest(tensor) if may_last else next(self._numbers)
            with contextlib.suppress(TypeError):  # NumPy's scalars have no weak references.
                self._tokens[id(tensor)] = weakref.ref(tensor), token
        self._used[token] = tensor
        return token

    def changes(self) -> tuple[dict[Token, tuple[Array, str]], set[Token]]:
        """What the next request must bring, and what the worker can let go of."""
        used, self._used = self._used, {}
        self._tokens = {k: entry for k, entry in self._tokens.items() if entry[0]() is not None}
        stale = self._held - used.keys() - {token for _, token in self._tokens.values()}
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
