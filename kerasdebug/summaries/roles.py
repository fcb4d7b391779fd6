"""What a model's rows are to the health rules."""

from collections.abc import Mapping
from typing import Any

import keras

from kerasdebug.capture.calls import Call, Slot
from kerasdebug.stats.units import Units

# After these, the scale of the inputs is gone.
_NORMALIZING = (
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.UnitNormalization,
)


def units_of(calls: Mapping[str, Call], model_name: str) -> dict[str, Units]:
    """By the names under which the rows are logged."""
    outermost = (call for call in calls.values() if call.parent is None)
    outputs = {origin_of(slot, calls).row for call in outermost for slot in call.slots("out")}
    # A last layer's output may still be scaled or reshaped.
    order = list(calls)
    last = max((at for at, x in enumerate(calls.values()) if has_kernel(x)), default=0)
    outputs.update(order[last:])
    found, data_format = {}, "channels_last"
    for name, call in calls.items():
        data_format = getattr(call.operation, "data_format", data_format)
        slots = call.slots("out")
        is_image = bool(slots) and len(call.shapes.get(slots[0], ())) > 2
        found[name or model_name] = Units(
            function="" if call.children or len(slots) != 1 else _function(call.operation),
            axis=1 if is_image and data_format == "channels_first" else -1,
            is_output=name in outputs,
            is_float16=any(call.dtypes[slot] == "float16" for slot in slots),
        )
    return found


def raw_inputs(calls: Mapping[str, Call]) -> list[Slot]:
    """Where data first meets a kernel that trains, with any rescaling done.

    Tokens go to an embedding, which has no kernel, and a frozen network knows what it wants.
    """
    sources = {slot: origin_of(slot, calls) for call in calls.values() for slot in call.slots("in")}
    normalized = {
        sources[slot].row
        for call in calls.values()
        if isinstance(call.operation, _NORMALIZING)
        for slot in call.slots("in")
    }
    for name, call in reversed(list(calls.items())):  # An activation or a pooling may lie between.
        if name in normalized and not call.children and not getattr(call.operation, "weights", ()):
            normalized |= {sources[slot].row for slot in call.slots("in")}
    raw: set[str] = set()  # The rows whose outputs no weight has touched.
    found, is_first = [], True
    for name, call in calls.items():
        if call.children:
            continue
        origins = [sources[slot] for slot in call.slots("in")]
        is_raw = all(x.row in raw if x.role == "out" else is_first or x.row == "" for x in origins)
        learns = has_kernel(call) or isinstance(call.operation, keras.layers.Embedding)
        if is_raw and not learns and not getattr(call.operation, "trainable_weights", ()):
            raw.add(name)
        elif is_raw and has_kernel(call) and call.operation.trainable and name not in normalized:
            found += call.slots("in")[:1]
        is_first &= name in raw
    return found


def has_kernel(call: Call) -> bool:
    weights = () if call.children else getattr(call.operation, "weights", ())
    return any(weight.name.endswith("kernel") for weight in weights)


def origin_of(slot: Slot, calls: Mapping[str, Call]) -> Slot:
    """Where a tensor was first seen, before any rows that only handed it on."""
    while slot.row in calls and slot in calls[slot.row].sources:
        slot = calls[slot.row].sources[slot]
    return slot


def _function(operation: Any) -> str:
    if getattr(operation, "negative_slope", 0):
        return ""
    activation = getattr(operation, "activation", None)
    return str(getattr(activation, "__name__", type(operation).__name__)).lower()
