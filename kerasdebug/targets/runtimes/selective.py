"""Leaves chosen layers in float32 when a model is converted to int8.

The quantizer skips operators by the names of their outputs, which it makes from TensorFlow's name
scopes. So each chosen layer is traced in a scope that marks it.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import keras

from kerasdebug.capture.subject import is_keras_code
from kerasdebug.targets.runtimes.points import upstream

_KEPT, _QUANTIZED = "kept_in_float32", "left_in_int8"
# The innermost mark counts, since a model's own code can be kept without its layers.
_MARK = re.compile(rf"(?:.*/)?({_KEPT}|{_QUANTIZED})(?:_\d+)?/")


@contextlib.contextmanager
def marked(layers: Sequence[Any], kept: Collection[int]) -> Iterator[None]:
    """Mark what the layers and plain operations trace whose `id` is among the `kept`."""
    import tensorflow as tf

    def call_in_scope(is_kept: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_kept == bool(_kept_scope(f"{tf.get_current_name_scope()}/")):
            return call(*args, **kwargs)
        with tf.name_scope(_KEPT if is_kept else _QUANTIZED):
            return call(*args, **kwargs)

    graphs = [layer for layer in layers if isinstance(layer, keras.Function)]
    operations = {id(x): x for x in (*layers, *(op for each in graphs for op in each.operations))}
    with contextlib.ExitStack() as undo:
        for key, operation in operations.items():
            is_graph = isinstance(operation, keras.Function | keras.Sequential)
            if is_graph and is_keras_code(operation.call):  # It computes nothing itself.
                continue
            # Straight into its attributes, since Keras tracks assignments.
            attributes, call = vars(operation), operation.call
            if "call" in attributes:
                undo.callback(attributes.update, call=call)
            else:
                undo.callback(attributes.pop, "call")
            attributes["call"] = functools.wraps(call)(
                functools.partial(call_in_scope, key in kept, call)
            )
        yield


def kept_tensors(graph: Any, names: Collection[str], outputs: Sequence[str]) -> list[str]:
    """Return those of a converted model's tensors whose operators hold a marked operation.

    A fused operator's output lists its operations, as in "relu/Relu;conv/convolution". The
    model's `outputs` have names of their own, so their operations are looked up in the graph.
    """
    if not any(_kept_scope(op.name) for op in graph.get_operations()):
        return []
    parts = {part for name in names for part in name.split(";")}
    kept = [name for name in names if any(map(_kept_scope, name.split(";")))]
    # The converter may have numbered a name.
    named, scopes = {part.rstrip("0123456789") for part in parts}, set(map(_kept_scope, parts))
    stops = {op for op in graph.get_operations() if op.name.rstrip("0123456789") in named}
    for name, output in zip(outputs, graph.outputs, strict=False):
        last = output.op
        while last.type == "Identity":
            last = last.inputs[0].op
        before = upstream(last, lambda op: (tensor.op for tensor in op.inputs), stops)
        fused = {_kept_scope(op.name) for op in before} - scopes
        if _kept_scope(last.name) or any(fused):
            kept.append(name)
    return kept


def _kept_scope(name: str) -> str:
    """Return the scope that marks an operation as kept, or "" if it is not."""
    found = _MARK.match(name)
    return found[0] if found and found[1] == _KEPT else ""
