"""Writes the part of a reproducer that calls a loss, a regularizer, a metric or an optimizer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.calls import Slot
from kerasdebug.capture.intercept import intercept
from kerasdebug.capture.step.blueprints import state_of
from kerasdebug.capture.step.losses import BatchMetrics, OutputLoss, Regularizer
from kerasdebug.capture.step.update import Update
from kerasdebug.capture.subject import stateless
from kerasdebug.checker.faults.drafts import Draft
from kerasdebug.checker.faults.user_code import Unwritable
from kerasdebug.checker.step.passes import StepPasses
from kerasdebug.checker.step.rows import BothSides


def draft_step(draft: Draft) -> None:
    """Add the call of a part of the training step."""
    operation, passes = draft.fault.call.operation, draft.fault.passes
    assert isinstance(passes, StepPasses)
    arguments = passes.arguments_of(draft.fault.call_name)
    results = passes.results_of(draft.fault.call_name)
    if isinstance(operation, Update):
        _draft_update(draft, operation, arguments, results)
    elif isinstance(operation, OutputLoss):
        _draft_loss(draft, operation, arguments)
    elif isinstance(operation, BatchMetrics):
        _draft_metric(draft, operation, arguments, results)
    elif isinstance(operation, Regularizer):
        draft.setup.append(f"regularizer = {draft.source.expression(operation.regularizer)}")
        _return_loss(
            draft, f"keras.ops.sum(regularizer({_first_input(draft, arguments['weight'])}))"
        )
    else:
        raise Unwritable("a model's own compute_loss can't run without its model")


def _first_input(draft: Draft, slot: Slot) -> str:
    """Add the predictions or the weight, and return them in each side's dtype."""
    name = draft.add_input("x", draft.fault.passes.expected_array(slot))
    draft.dtypes = draft.dtypes_of(slot)
    return f"keras.ops.cast({name}, dtype)" if draft.is_narrow(slot) else name


def _return_loss(draft: Draft, loss: str, factor: float = 1.0) -> None:
    if evidence := draft.fault.gradient:
        draft.gradient_at = "x"
        factor *= float(next(iter(evidence.upstream.values())))
    scaled = f'{factor:g} * keras.ops.cast({loss}, "float32")'
    draft.body.append(f"return {loss if factor == 1 else scaled}")


@contextlib.contextmanager
def _tensors_for(draft: Draft, *nests: Any) -> Iterator[list[Any]]:
    """Fill nests of slots with the reference's tensors, for a call that changes no variable."""
    passes = draft.fault.passes

    def fill(nest: Any) -> Any:
        if isinstance(nest, Slot):
            return keras.ops.convert_to_tensor(passes.expected_array(nest).copy())
        if isinstance(nest, dict):
            return {key: fill(x) for key, x in nest.items()}
        return type(nest)(map(fill, nest)) if isinstance(nest, list | tuple) else nest

    with passes.backend.isolated(()), stateless(passes.backend, [], passes.subject.weights.get):
        yield [*map(fill, nests)]


def _draft_loss(draft: Draft, operation: OutputLoss, arguments: dict[str, Any]) -> None:
    passes, activations = draft.fault.passes, arguments["activations"]
    called: list[tuple[Any, ...]] = []

    def note(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        called.append((*args, *kwargs.values(), None)[:4])
        return keras.ops.ones(())

    # Keras knows which labels go with which output. A loss of 1 leaves the term's weight.
    with (
        _tensors_for(draft, arguments["outputs"], arguments["given"]) as (outputs, given),
        intercept(keras.losses.Loss, "__call__", note),
    ):
        factor = float(operation.call(outputs, given, [None] * len(activations), arguments["term"]))
    if not called or any(map(keras.tree.is_nested, called[0])):
        raise Unwritable("its loss takes more than one tensor of labels or of predictions")
    loss, (labels, predicted) = called[0][0], map(passes.backend.to_numpy, called[0][1:3])
    weights = None if called[0][3] is None else passes.backend.to_numpy(called[0][3])
    outputs = [x for x in draft.fault.call.slots("in") if x in _slots_in(arguments["outputs"])]
    at = [np.array_equal(passes.expected_array(x), predicted, True) for x in outputs].index(True)
    predictions = _first_input(draft, outputs[at])
    if activations[at]:
        name, axis = activations[at]
        predictions = f"keras.activations.{name}({predictions}{f', {axis}' * (axis != -1)})"
    if outputs[at].mask in passes.expected.values:
        mask = passes.expected_array(outputs[at].mask).astype(np.float32)
        weights = mask if weights is None else (weights.T * mask.T).T
    if type(loss).__name__ == "LossFunctionWrapper":
        # Keras has wrapped a function, which it gives floats of one rank.
        if (*labels.shape, 1) == predicted.shape:
            labels = labels[..., None]
        labels, function = labels.astype(np.float32), f"({draft.source.expression(loss.fn)})"
        terms = f'w * {function}(y, keras.ops.cast(x, "float32"))'
        draft.setup.append(f"loss = lambda y, x, w=1.0: keras.ops.mean({terms})")
    else:
        draft.setup.append(f"loss = {draft.source.expression(loss)}")
    given = [draft.add_input("y", labels), predictions]
    given += [] if weights is None else [draft.add_input("sample_weight", weights)]
    _return_loss(draft, f"loss({', '.join(given)})", factor)


def _slots_in(nest: Any) -> list[Slot]:
    if isinstance(nest, Slot):
        return [nest]
    return [
        slot for x in (nest.values() if isinstance(nest, dict) else nest) for slot in _slots_in(x)
    ]


def _draft_metric(
    draft: Draft, operation: BatchMetrics, arguments: dict[str, Any], results: dict[str, Any]
) -> None:
    outputs, (labels, weights) = arguments["outputs"], arguments["given"]
    if not (isinstance(outputs, Slot) and isinstance(labels, Slot) and weights is None):
        raise Unwritable("its metric has sample weights, or the model has several outputs")
    with _tensors_for(draft, labels, outputs) as given, operation.compiled.fresh() as metrics:
        metrics.build(*given)
        found = [x for x in metrics.metrics if results.get(x.name) == draft.fault.key]
        if not found:
            raise Unwritable("its metric gives several results")
        draft.setup.append(f"metric = {draft.source.expression(found[0])}")
    predictions = _first_input(draft, outputs)
    labels = draft.add_input("y", draft.fault.passes.expected_array(labels))
    draft.body.append(f"return metric({labels}, {predictions})")


def _draft_update(draft: Draft, operation: Update, arguments: dict[str, Any], results: Any) -> None:
    passes, key, values_of = draft.fault.passes, draft.fault.key, draft.fault.passes.expected_array
    assert key is not None
    new_weights, new_state = results
    # A slot's key ends in its weight's name. The step count and its like go with the first weight.
    state_key = next((k for k, slot in new_state.items() if slot == key), "")
    owners = (x for x, slot in new_weights.items() if slot == key or f"[{x}]" in state_key)
    name = next(owners, None) or min(x for x in new_weights if x.isdigit())
    slot = arguments["values"][name]
    with passes.backend.isolated(()):
        optimizer, weights = operation.built_for({name: values_of(slot)}, holds_values=False)
        held = {k: x.variable for k, x in state_of(optimizer, weights).items()}
        for k in held.keys() & arguments["state"].keys():
            held[k].assign(values_of(arguments["state"][k]))
    draft.dtypes = draft.dtypes_of(slot)
    # The copy also lists the variables that it was first made with.
    variables = [x for x in optimizer.variables if any(x is each for each in held.values())]
    state = [draft.add_constant("state", passes.backend.to_numpy(x.value)) for x in variables]
    draft.setup += [
        f"variable = keras.Variable({draft.add_constant('initial', values_of(slot))}, dtype=dtype)",
        f"optimizer = {draft.source.expression(optimizer)}",
        "optimizer.build([variable])",
        f"optimizer.set_weights([{', '.join(state)}])",
    ]
    if constraint := weights[name].constraint:
        draft.setup.append(f"variable.constraint = {draft.source.expression(constraint)}")
    if name in arguments["lookups"]:
        ids, rows = map(values_of, arguments["lookups"][name])
        given = f"{draft.add_input('gradient', rows)}, {draft.add_input('ids', ids)}"
    else:
        draft.add_input("gradient", values_of(arguments["gradients"][name]))
    if optimizer.scale_loss(1.0) != 1.0:
        draft.body.append("gradient = optimizer.scale_loss(gradient)")
    if draft.is_narrow(slot):
        draft.body.append("gradient = keras.ops.cast(gradient, dtype)")
    if name in arguments["lookups"]:
        draft.body += _as_lookup_gradient(draft, given)
    old = values_of(arguments["state"][state_key] if state_key else slot)
    draft.pair = BothSides(
        draft.pair.reference, draft.pair.target, draft.dtypes_of(key), old
    ).pair()
    watched = "variable"
    if state_key:
        watched = f"optimizer.variables[{[*map(id, variables)].index(id(held[state_key]))}]"
    draft.body += [
        f'old = keras.ops.cast({watched}, "float32") + 0',
        *_applying(draft),
        f'return keras.ops.cast({watched}, "float32") - old',
    ]


def _uses(draft: Draft, backend: str) -> bool:
    sides = draft.fault.passes.reference.side, draft.fault.passes.target.side
    return any(side.words.startswith(backend) for side in sides)


def _applying(draft: Draft) -> list[str]:
    """On JAX, `fit` uses `stateless_apply`, which is other code in some optimizers."""
    plain = "optimizer.apply([gradient], [variable])"
    if not _uses(draft, "jax"):
        return [plain]
    return [
        'if keras.backend.backend() == "jax":',
        "    values = [each.value for each in optimizer.variables]",
        "    new, values = optimizer.stateless_apply(values, [gradient], [variable.value])",
        "    for each, value in zip([variable, *optimizer.variables], [*new, *values]):",
        "        each.assign(value)",
        "else:",
        f"    {plain}",
    ]


def _as_lookup_gradient(draft: Draft, given: str) -> list[str]:
    """TensorFlow hands on a row for each id that was looked up, and the others add those up."""
    dense = f"keras.ops.segment_sum({given}, variable.shape[0])"
    if not _uses(draft, "tensorflow"):
        return [f"gradient = {dense}"]
    sparse = f"tf.IndexedSlices({given}, tf.constant(variable.shape))"
    return [f'gradient = {sparse} if keras.backend.backend() == "tensorflow" else {dense}']
