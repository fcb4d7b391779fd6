"""What kerasdebug uses of TensorFlow's private attributes and modules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tensorflow.python.framework import op_callbacks


def call_unchecked(concrete_function: Any, tensors: list[Any]) -> list[Any]:
    """Return a traced function's outputs, without the public call's slow check of each argument."""
    return list(concrete_function._call_flat(tensors, concrete_function.captured_inputs))


def uses_autograph(function: Any) -> bool:
    """Return the `autograph` argument that a `tf.function` was made with."""
    return bool(function._autograph)


@contextlib.contextmanager
def after_each_op(callback: Callable[..., None]) -> Iterator[None]:
    """Call `callback(op_type, inputs, attributes, outputs, op_name, graph)` after each operation.

    The public `tf.debugging.enable_check_numerics` is built on this, but prints whole tensors.
    """
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
