"""Writes the part of a reproducer that calls a layer or a plain operation."""

import inspect
from dataclasses import dataclass
from typing import Any

import keras

from kerasdebug.capture.backend import is_dense
from kerasdebug.capture.calls import Call, Slot, is_within
from kerasdebug.capture.subject import is_keras_code, layers_of, writable_variables
from kerasdebug.checker.faults.drafts import Draft
from kerasdebug.checker.faults.user_code import Unwritable
from kerasdebug.diff.judging.limits import FORMATS
from kerasdebug.diff.judging.questions import TensorPair


@dataclass(frozen=True)
class _Written:
    """Stands in a nest of arguments for a tensor."""

    text: str
    slot: Slot


def draft_layer(draft: Draft) -> None:
    """Add the row's call, after those of any layers that the target has fused into it."""
    calls = _chain_of(draft)
    layer, names = calls[-1].operation, {}
    for slot in calls[0].slots("in"):
        if not is_dense(values := draft.fault.passes.expected.values[slot]):
            raise Unwritable("it takes a ragged or a sparse tensor")
        names[slot] = draft.add_input("x", draft.fault.passes.backend.to_numpy(values))
    weights = []
    if isinstance(layer, keras.layers.Layer):
        call = f"layer({_arguments(draft, calls[0], names, 'layer.compute_dtype')})"
        weights = _make_layer(draft, calls, call)
    else:
        narrow = [slot for slot in names if draft.is_narrow(slot)]
        draft.dtypes = draft.dtypes_of(narrow[0]) if narrow else draft.dtypes
        arguments = _arguments(draft, calls[0], names, "dtype"), *draft.source.arguments_of(layer)
        call = f"{_function_of(layer)}({', '.join(arguments)})"
    if draft.fault.gradient:
        _return_weighted_sum(draft, call, names, weights)
    else:
        _return_values(draft, call)


def _chain_of(draft: Draft) -> list[Call]:
    """Return the row's call, after those of the fused layers that each feed only the next."""
    passes, chain = draft.fault.passes, [draft.fault.call]
    for name in reversed(passes.fused_layers.get(chain[0].name, [])):
        earlier = passes.expected.calls[name]
        feeds_it = [chain[0].sources.get(x) for x in chain[0].slots("in")] == earlier.slots("out")
        are_layers = all(isinstance(x.operation, keras.layers.Layer) for x in (earlier, chain[0]))
        if feeds_it and are_layers and len(earlier.slots("in")) == 1:
            chain.insert(0, earlier)
    return chain


def _make_layer(draft: Draft, calls: list[Call], call: str) -> list[str]:
    """Add the statements that make the layer, and return the names of its weights."""
    passes, layers = draft.fault.passes, [call.operation for call in calls]
    made, shapes = [*map(draft.source.expression, layers)], layers[0].get_build_config()
    if len(layers) > 1:
        made = [f"keras.Sequential([{', '.join(made)}])"]
    draft.dtypes = (
        _policy(calls[-1], passes.reference.side.words),
        _policy(passes.own.calls[calls[-1].name], passes.target.side.words),
    )
    if draft.dtypes != ("float32", "float32"):
        draft.setup.append("keras.config.set_dtype_policy(dtype)")
    draft.setup.append(f"layer = {made[0]}")
    values = (passes.subject.weights[id(x)] for layer in layers for x in layer.weights)
    weights = [draft.add_constant("weight", passes.backend.to_numpy(x)) for x in values]
    if len(layers) == 1:
        draft.setup += (f"layer.{x}" for x in draft.source.later_settings(layers[0]))
    is_stock = all(is_keras_code(type(x)) for layer in layers for x in layers_of(layer))
    if weights and not is_stock:  # It may leave its sublayers to be built by their first call.
        draft.setup.append(call)
    elif weights and shapes:
        draft.setup.append(f"layer.build_from_config({draft.source.expression(shapes)})")
    if weights:
        draft.setup.append(f"layer.set_weights([{', '.join(weights)}])")
    if weights and isinstance(layers[-1], keras.layers.Normalization) and len(layers) == 1:
        draft.setup.append("layer.finalize_state()")
    return weights


def _policy(call: Call, words: str) -> str:
    dtype = call.compute_dtype if call.compute_dtype in FORMATS else "float32"
    is_pure = words.endswith(f"+{dtype}") or not FORMATS[dtype].is_narrow
    return dtype if is_pure else f"mixed_{dtype}"


def _function_of(operation: Any) -> str:
    """Return the function of `keras.ops` that made a plain operation."""
    wanted = type(operation).__name__.lower()
    for module in (keras.ops, keras.ops.image):
        for name in dir(module):
            if name.replace("_", "") == wanted:
                return f"keras.ops{'' if module is keras.ops else '.image'}.{name}"
    raise Unwritable(f"keras.ops has no function for {type(operation).__name__}")


def _arguments(draft: Draft, call: Call, names: dict[Slot, str], dtype: str) -> str:
    """Return a call's arguments, with the masks and the mode that Keras handed to it."""
    passes = draft.fault.passes

    def tensor(slot: Slot) -> _Written:
        text = names[slot]
        if draft.is_narrow(slot) and call.autocast_dtype is None:
            text = f"keras.ops.cast({text}, {dtype})"
        if slot.mask in passes.expected.values:  # Only a layer can put a mask on a tensor.
            mask = draft.add_input("mask", passes.expected_array(slot.mask))
            text = f"keras.layers.Lambda(lambda x: x, mask={mask}, autocast=False)({text})"
        return _Written(text, slot)

    args, kwargs = call.arguments.fill([*map(tensor, names)])
    kwargs = {key: x for key, x in {**call.context, **kwargs}.items() if x is not None}
    has_mode = call.children or "training" in inspect.signature(call.operation.call).parameters
    if _draws(draft) or not (has_mode and kwargs.get("training")):
        kwargs.pop("training", None)
    keywords = (f"{key}={_nest(draft, x)}" for key, x in kwargs.items())
    return ", ".join([*(_nest(draft, x) for x in args), *keywords])


def _draws(draft: Draft) -> bool:
    """Return whether the row draws random numbers, which would differ by chance in a script."""
    calls = draft.fault.passes.expected.calls.values()
    within = (x for x in calls if is_within(x.name, draft.fault.call_name))
    drawing = [x for x in within if x.slots("draw") or x.global_draws or x.unshared_draws]
    # Keras's own layers draw nothing in inference.
    if not all(is_keras_code(type(x.operation)) and not x.global_draws for x in drawing):
        raise Unwritable("it draws random numbers, which a script can't give to both sides")
    return bool(drawing)


def _nest(draft: Draft, value: Any) -> str:
    if isinstance(value, _Written):
        return value.text
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_nest(draft, x)}" for key, x in value.items()) + "}"
    if isinstance(value, list | tuple) and any(
        isinstance(x, _Written) for x in keras.tree.flatten(value)
    ):
        return f"[{', '.join(_nest(draft, x) for x in value)}]"
    return draft.source.expression(value)


def _output(call: Call, result: str, slot: Slot) -> str:
    """Return the expression for one of a call's outputs."""
    if not keras.tree.is_nested(call.result.nest):
        return result
    leaves = keras.tree.flatten(call.result.fill([_Written("", x) for x in call.slots("out")]))
    return f"keras.tree.flatten({result})[{leaves.index(_Written('', slot))}]"


def _return_values(draft: Draft, call: str) -> None:
    fault, key = draft.fault, draft.fault.key
    assert key is not None
    if key.role == "state":
        layer = fault.call.operation
        places = [id(x) for x in layer.weights]
        if id(variable := writable_variables(layer)[key.position]) not in places:
            raise Unwritable(f"its {variable.name} is no weight")
        draft.body += [call, f"return layer.weights[{places.index(id(variable))}] + 0"]
        return
    if key.role not in ("in", "out"):
        what = "a loss that it adds" if key.role == "loss" else "a mask"
        raise Unwritable(f"its fault is in {what}, and a script compares only its outputs")
    if key.row != fault.call_name:  # What it hands to a sublayer shows in its own outputs too.
        key = fault.call.slots("out")[0]
        draft.pair = TensorPair(values := fault.passes.expected_array(key), values)
    draft.body.append(f"return {_output(fault.call, call, key)}")


def _return_weighted_sum(
    draft: Draft, call: str, names: dict[Slot, str], weights: list[str]
) -> None:
    """Return the outputs times their gradients, whose own gradient is the one at fault."""
    fault, key, evidence = draft.fault, draft.fault.key, draft.fault.gradient
    assert key is not None
    assert evidence is not None
    if key.role == "weight":
        draft.gradient_at = name = weights[key.position]
        draft.inputs[name] = draft.constants.pop(name)
        scope = f"with keras.StatelessScope([(layer.weights[{key.position}], {name})]):"
        draft.body += [scope, f"    outputs = {call}"]
    else:
        if key not in names:  # What it hands back to a sublayer reaches its own inputs too.
            key = next((x for x in names if x in evidence.row.reference), None)
            if key is None:
                raise Unwritable("the gradient at fault reaches none of its inputs")
            draft.pair = TensorPair(evidence.row.reference[key], evidence.row.reference[key])
        draft.gradient_at = names[key]
        draft.body.append(f"outputs = {call}")
    terms = []
    for slot in filter(evidence.upstream.__contains__, fault.call.slots("out")):
        output, upstream = _output(fault.call, "outputs", slot), evidence.upstream[slot]
        output = f'keras.ops.cast({output}, "float32")' if draft.is_narrow(slot) else output
        name = draft.add_constant("upstream", upstream)
        terms.append(f"keras.ops.sum(keras.ops.multiply({output}, {name}))")
    if not terms:
        raise Unwritable("no gradient arrives at its outputs")
    draft.body.append(f"return {' + '.join(terms)}")
