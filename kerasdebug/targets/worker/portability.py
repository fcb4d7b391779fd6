"""Stops a layer that is written in another backend's own operations, and says so."""

import functools
import traceback
from typing import Any

import keras

_LIBRARIES = {"tensorflow": "tensorflow", "jax": "jax", "jaxlib": "jax", "torch": "torch"}


class NotPortable(Exception):
    """A layer works on one backend alone."""

    def __init__(self, library: str) -> None:
        super().__init__(
            f"it uses {library}'s own operations; write it with keras.ops to run it on "
            f"{keras.backend.backend()}"
        )


def library_of(value: Any) -> str | None:
    """Return the name of the backend that defines a value's class, or None."""
    return _library(type(value).__module__)


def guard_layers() -> None:
    """From now on, make a layer that uses another backend's operations raise `NotPortable`.

    Its results are looked at too, since TensorFlow's operations accept any array without an error.
    """
    original, own = keras.Operation.__call__, (None, keras.backend.backend())

    @functools.wraps(original)
    def guarded(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(operation, *args, **kwargs)
        except NotPortable:
            raise
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            for library in (_library(frame.f_globals.get("__name__")) for frame, _ in frames):
                if library and library not in own:
                    raise NotPortable(library) from error
            raise
        if isinstance(operation, keras.layers.Layer):
            for library in map(library_of, keras.tree.flatten(result)):
                if library and library not in own:
                    raise NotPortable(library)
        return result

    keras.config.disable_traceback_filtering()
    keras.Operation.__call__ = guarded


def _library(module: Any) -> str | None:
    return _LIBRARIES.get(str(module).partition(".")[0])
