"""Reads any backend's tensors, whichever backend Keras is on, and imports none."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.errors import UsageError, brief
from kerasdebug.stats.statistics import Statistics
from kerasdebug.stats.summarize import summarize_all

_FITS_FLOAT32 = ("float32", "float16", "bfloat16", "bool", "int8", "uint8", "int16")


def statistics_of(tensors: Sequence[Any]) -> list[Statistics]:
    """Summarize tensors: on their accelerator if it is Keras's, and otherwise in NumPy."""
    tensors = [_unwrapped(tensor) for tensor in tensors]
    found = {at: _on_device(x) for at, x in enumerate(tensors) if _is_on_accelerator(x)}
    rest = [at for at in range(len(tensors)) if at not in found]
    found |= zip(rest, summarize_all([as_array(tensors[at]) for at in rest]), strict=True)
    return [found[at] for at in range(len(tensors))]


def as_array(tensor: Any) -> Array:
    """Real numbers as a NumPy array, which shares the tensor's memory where it can."""
    tensor = _unwrapped(tensor)
    try:
        if hasattr(tensor, "detach"):  # Torch.
            tensor = tensor.to_dense().detach().cpu()
            tensor = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor
        elif hasattr(tensor, "backing_device") and tensor.dtype.name in ("float32", "float64"):
            tensor = memoryview(tensor) if "CPU" in tensor.backing_device else tensor
        array = np.asarray(tensor)
    except (TypeError, ValueError, NotImplementedError, RuntimeError) as error:
        raise UsageError(
            f"These values can't be read ({brief(error)}). Log one tensor at a time, outside of "
            "any compiled function."
        ) from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise UsageError(f"Only real numbers can be logged, not {array.dtype.name} values.")
    return array


def values_at(tensor: Any, places: Array) -> Array:
    """A copy of some of a tensor's values, by their flat indices. No more leaves an accelerator."""
    tensor = _unwrapped(tensor)
    if _is_on_accelerator(tensor):
        ops = sys.modules["keras"].ops
        return as_array(ops.take(ops.reshape(tensor, (-1,)), places))
    return np.take(as_array(tensor), places)


def is_real(dtype: str) -> bool:
    return not dtype.startswith(("string", "complex", "object"))


def _unwrapped(tensor: Any) -> Any:
    """A variable's value, and a sparse or ragged tensor's as a dense one."""
    keras, tf = sys.modules.get("keras"), sys.modules.get("tensorflow")
    if keras and isinstance(tensor, keras.Variable):
        tensor = tensor.value
    if tf and isinstance(tensor, tf.IndexedSlices | tf.Variable):
        return tf.convert_to_tensor(tensor)
    if tf and isinstance(tensor, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(tensor))
    if tf and isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.todense() if hasattr(tensor, "todense") else tensor


def _is_on_accelerator(tensor: Any) -> bool:
    keras = sys.modules.get("keras")
    if keras is None or not keras.ops.is_tensor(tensor) or "Tracer" in type(tensor).__name__:
        return False
    from kerasdebug.capture.backend import dtype_of, load_backend

    return dtype_of(tensor) in _FITS_FLOAT32 and load_backend().device_of(tensor)[:3] != "cpu"


def _on_device(tensor: Any) -> Statistics:
    from kerasdebug.capture.backend import load_backend
    from kerasdebug.capture.device_statistics import summarize_on_device

    backend = load_backend()
    with backend.on_device(backend.device_of(tensor)):
        return summarize_on_device(backend.dense(tensor))
