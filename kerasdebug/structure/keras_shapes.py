"""Asks Keras's own layers for the output shapes that a file leaves out."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from kerasdebug.structure.nodes import Output

# These would run the file's code, or open files that it names.
_NEVER_MADE = ("Lambda", "Lookup", "TextVectorization", "TFSMLayer", "Torch", "Jax", "Flax")


def infer_outputs(
    entry: Mapping[str, Any], inputs: Sequence[Output], has_weights: bool
) -> list[Output]:
    """The outputs of a serialized layer, as far as they can be told without its own code."""
    policy = entry["config"].get("dtype") or ""
    policy = policy.get("config", {}).get("name", "") if isinstance(policy, dict) else policy
    # A layer without weights may hand integers on as they are.
    follows_policy = has_weights or all("float" in (tensor.dtype or "float") for tensor in inputs)
    dtype = policy.rpartition("_")[2] if follows_policy else ""
    shapes = [tensor.shape for tensor in inputs]
    if shapes and None not in shapes:
        # Layers take their first input, a list of inputs, or one argument for each.
        for arguments in ([shapes],) * (len(shapes) > 1) + (shapes, shapes[:1]):
            try:
                result = _stock_layer(entry).compute_output_shape(*arguments)
                results = result if result and isinstance(result[0], list | tuple) else [result]
                found = [tuple(s if s is None else int(s) for s in shape) for shape in results]
            except Exception:
                continue
            return [Output(shape, dtype) for shape in found]
    return [Output()]


def _stock_layer(entry: Mapping[str, Any]) -> Any:
    """Make an unbuilt layer from plain settings alone, so that nothing else is looked up."""
    kind, module = entry["class_name"], entry.get("module") or "keras.layers"
    if module != "keras.layers" or any(word in kind for word in _NEVER_MADE):
        raise LookupError(kind)
    import keras

    layer_class = getattr(keras.layers, kind)
    if not issubclass(layer_class, keras.layers.Layer):
        raise LookupError(kind)
    accepted, arguments = inspect.signature(layer_class.__init__).parameters, {}
    for key, value in entry["config"].items():
        if key == "layer":
            arguments[key] = _stock_layer(value)
        elif key in accepted and key not in ("name", "dtype") and not key.endswith("activation"):
            arguments[key] = _untagged(key, value)
    plain = {key: value for key, value in arguments.items() if not isinstance(value, dict)}
    if "activation" in accepted:
        plain["activation"] = None
    # Without a name of its own, it would use up one of the automatic ones.
    return layer_class(**plain, name="shapes")


def _untagged(key: str, value: Any) -> Any:
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        value = value["config"]["value"]
    if not isinstance(value, list):
        return value
    items = [_untagged("", item) for item in value]
    if any(isinstance(item, dict) for item in items):
        return {}
    # Keras 2 kept a lone axis in a list.
    return items[0] if key == "axis" and len(items) == 1 else tuple(items)
