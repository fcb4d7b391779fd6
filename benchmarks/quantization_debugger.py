"""TensorFlow's QuantizationDebugger, as a yardstick for finding the layer that int8 harms."""

import csv
import io
import re

import keras
import numpy as np
import tensorflow as tf

# Its guide calls a layer suspicious above this rmse/scale. Rounding alone gives 0.289.
SUSPICIOUS = 0.7


def suspects(model, x) -> list[str]:
    """The rows of the layers that the debugger flags, calibrated and run on `x`."""
    return _rows_of(model, _flagged(_debugger(model, x)))


def selectively_quantized(model, x) -> tuple[bytes, list[str]]:
    """The file that its guide's recipe gives, which denies what is flagged, and those rows."""
    debugger = _debugger(model, x)
    flagged = _flagged(debugger)
    debugger.options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=flagged)
    return debugger.get_nondebug_quantized_model(), _rows_of(model, flagged)


def quantized(model, x) -> bytes:
    """The file with no layer denied."""
    return _converter(model, x).convert()


def _converter(model, x):
    batch = [np.asarray(leaf) for leaf in keras.tree.flatten(x)]
    specs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in batch]

    @tf.function(input_signature=specs, autograph=False)
    def serve(*leaves):
        return model(keras.tree.pack_sequence_as(x, leaves), training=False)

    converter = tf.lite.TFLiteConverter.from_concrete_functions([serve.get_concrete_function()])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [batch]
    return converter


def _debugger(model, x):
    converter = _converter(model, x)
    return tf.lite.experimental.QuantizationDebugger(
        converter=converter, debug_dataset=converter.representative_dataset
    )


def _flagged(debugger) -> list[str]:
    debugger.run()
    table = io.StringIO()
    debugger.layer_statistics_dump(table)
    return [
        row["tensor_name"]
        for row in csv.DictReader(io.StringIO(table.getvalue()))
        if float(row["mean_squared_error"]) ** 0.5 > SUSPICIOUS * float(row["scale"])
    ]


def _rows_of(model, tensor_names):
    return list(dict.fromkeys(_row_of(model, name) for name in tensor_names))


def _row_of(model, tensor_name):
    """A tensor is named by the path of its last layer. An output's name has no path."""
    owner, path = model, []
    for scope in tensor_name.partition(";")[0].split("/")[1:-1]:
        children = {x.name: x for x in owner._flatten_layers(include_self=False, recursive=False)}
        owner = children.get(scope) or children.get(re.sub(r"_\d+$", "", scope))
        if owner is None:
            break
        path.append(owner.name)
    is_output = "/" not in tensor_name and not tensor_name.startswith("tfl.")
    return "/".join(path) or (model.layers[-1].name if is_output else tensor_name)
