"""Runs a model's own `train_step` without training, to see its activations and gradients."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from kerasdebug.capture.backend import Backend, StopStep, held_by
from kerasdebug.capture.calls import Call, Plan, Slot, Template, Tensor
from kerasdebug.capture.compiled import CompiledRuns, Result, Tensors
from kerasdebug.capture.entries import has_custom_step, outermost_names
from kerasdebug.capture.intercept import intercept
from kerasdebug.capture.subject import (
    attributes_restored,
    layers_of,
    live_values,
    members_of,
    settings_of,
    stateless,
)
from kerasdebug.capture.updates import Journal, Updates
from kerasdebug.capture.watcher import Watcher
from kerasdebug.internals.keras import has_strategy, tracks_each_output_loss


@dataclass(frozen=True)
class StepRecord:
    """What one step computes on one batch.

    Attributes:
        calls: Its rows.
        values: The tensors that were asked for.
        gradients: By the variable's `id`: unscaled, and before clipping.
        losses: The batch's own, by the names of `loss_terms`.
        rates: Each optimizer's learning rate, by the order of their use.
        scales: The loss scale of each of them that skips a step when gradients overflow.
        after: What the step would leave in the variables that it changes, by `id`, if asked for.
    """

    calls: Mapping[str, Call]
    values: Mapping[Slot, Tensor]
    gradients: Mapping[int, Tensor]
    losses: Mapping[str, Tensor]
    rates: Mapping[int, Tensor]
    scales: Mapping[int, Tensor]
    after: Mapping[int, Tensor]


def loss_terms(named: Mapping[str, Any]) -> dict[str, Any]:
    """The losses among metrics or log entries, by their terms: "total" for "loss"."""
    terms = {name: name.removesuffix("_loss") for name in named if "loss" in name.lower()}
    if "loss" in terms:
        terms = {name: name if term == "total" else term for name, term in terms.items()}
        terms["loss"] = "total"
    return {term: named[name] for name, term in terms.items()}


class DryStep:
    """Compiled as training is, so that it draws the same dropout masks.

    Args:
        backend: The running backend.
        model: The model that trains.
        choose_slots: Picks the tensors that are wanted. None wants none.
        gradients: Whether gradients are wanted.
        updates: Whether the variables' next values are wanted.

    Attributes:
        optimized: For each optimizer that the step has used, its variables by `id`.
    """

    def __init__(
        self,
        backend: Backend,
        model: Any,
        choose_slots: Callable[[Mapping[str, Call]], set[Slot]] | None,
        gradients: bool,
        updates: bool = False,
    ) -> None:
        self.optimized: Mapping[Any, Mapping[int, Any]] = {}
        self._backend = backend
        self._model = model
        self._choose_slots = choose_slots
        self._wants_updates = updates
        self._wants_gradients = gradients
        self._journal = Journal(backend)
        self._runs = CompiledRuns(backend)

    def run(self, batch: Any, state: Mapping[int, Tensor]) -> StepRecord:
        backend, model = self._backend, self._model
        layers = tuple(layers_of(model))
        with backend.isolated(layers), self._journal.undone():
            if backend.is_stateful and has_custom_step(model):
                self._journal.keep(model.weights)  # It may write to them behind Keras's back.
            execution = backend.training_execution(model)
            template, tensors = Template.split(batch)

            def step(inputs: Tensors, state: Tensors) -> Result:
                return self._step(
                    template.fill([*map(backend.as_in_training, inputs.values())]), state
                )

            parts = (dict(enumerate(tensors)), state)
            # Torch's compiler takes a minute, and draws other masks whatever is done here.
            if execution in ("eager", "compiled"):
                calls, results = step(*parts)
            else:
                depends_on = (repr(template), settings_of(layers), _built_scalers(layers))
                calls, results = self._runs.call(step, parts, execution, depends_on)
            values, gradients, losses, rates, scales, after = results
            if self._wants_updates:
                after = {**after, **self._journal.current()}
        return StepRecord(calls, values, gradients, losses, rates, scales, after)

    def _step(self, batch: Any, state: Tensors) -> Result:
        backend, model = self._backend, self._model
        layers = tuple(layers_of(model))
        # From zero, the running means in the logs are this batch's own values.
        zeroed = [(v, keras.ops.zeros(v.shape, v.dtype)) for v in model.metrics_variables]
        if state:
            state = {**state, **{id(variable): zeros for variable, zeros in zeroed}}
        known = live_values(backend, model, state)
        plan = Plan(None if self._choose_slots else frozenset())
        watcher = Watcher(backend, members_of(layers), plan)
        terms: dict[Any, Tensor] = {}
        logs: Any = {}
        after: dict[int, Tensor] = {}
        name_of = outermost_names(model)

        def name_outermost(layer: Any) -> str:
            updates.catch_up()
            return name_of(layer)

        with contextlib.ExitStack() as undo:
            undo.enter_context(attributes_restored(layers))
            # JAX recomputes exactly. The others may draw again, which changes the real gradients.
            if not backend.is_stateful:
                undo.enter_context(backend.without_remat())
            for owner, name in backend.gradient_functions:
                undo.enter_context(intercept(owner, name, watcher.on_hidden))
            scope = undo.enter_context(stateless(backend, [*known, *zeroed]))
            # One replica's update, without the others' gradients, would not be the real one.
            updates = Updates(backend, None if has_strategy(model) else self._journal, scope)
            watch = functools.partial(watcher.watching, name_outermost)
            undo.enter_context(updates.caught())
            split_loss = functools.partial(_split_loss, terms, backend.replicas())
            undo.enter_context(intercept(type(model), "compute_loss", split_loss))
            undo.enter_context(backend.differentiating(model, [watcher.values, terms], watch))
            undo.enter_context(watch())
            with contextlib.suppress(StopStep):
                logs, after = backend.step_with_state(model, batch, state)
            if self._wants_updates and backend.is_stateful:
                now = ((v, old, scope.get_current_value(v)) for v, old in known if not v.trainable)
                after = {id(v): backend.dense(new) for v, old, new in now if new is not old}
                updates.catch_up()

        self.optimized = updates.optimized
        named = loss_terms(logs) if isinstance(logs, dict) else {}
        losses = {
            term: keras.ops.mean(backend.dense(keras.ops.convert_to_tensor(value)))
            for term, value in {**terms, **named}.items()
        }
        slots = self._choose_slots(watcher.calls) if self._choose_slots else set()
        values = {slot: x for slot, x in watcher.values.items() if slot in slots}
        gradients = updates.gradients if self._wants_gradients else {}
        after = after if self._wants_updates else {}
        return watcher.calls, [values, gradients, losses, updates.rates, updates.scales, after]


def _built_scalers(layers: tuple[Any, ...]) -> tuple[bool, ...]:
    """Until it is built, a loss scale is a constant, which a trace would keep for good."""
    return tuple(x.built for x in held_by(layers, (keras.optimizers.LossScaleOptimizer,)))


def _split_loss(
    terms: dict[Any, Tensor],
    replicas: int,
    original: Callable[..., Any],
    model: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Note the parts of the loss that Keras doesn't track."""
    total = original(model, *args, **kwargs)
    extras = [keras.ops.sum(keras.ops.cast(loss, "float32")) for loss in model.losses]
    if extras and not terms:
        # Keras lists the layers' own losses first.
        regularized = sum(v.regularizer is not None for v in model.trainable_weights)
        split = max(len(extras) - regularized, 0)
        for name, part in (("add_loss", extras[:split]), ("regularizers", extras[split:])):
            if part:
                terms[name] = sum(part[1:], part[0])
        if not tracks_each_output_loss(model):
            terms["output"] = keras.ops.cast(total, "float32") * replicas - sum(
                extras[1:], extras[0]
            )
    return total
