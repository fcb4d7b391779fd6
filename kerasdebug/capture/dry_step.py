"""Runs a model's own `train_step` without training, to see its activations and gradients."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras

from kerasdebug.capture.backend import Backend, FlatFunction, StopStep, dtype_of
from kerasdebug.capture.calls import Call, Plan, Slot, Template, Tensor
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

_KEPT_TRACES = 8
_PARTS = ("activations", "gradients", "losses", "rates")


@dataclass
class StepRecord:
    """What one step computes on one batch.

    Attributes:
        calls: Its rows.
        activations: The outputs of the rows that were asked for.
        gradients: By the variable's `id`: unscaled, and before clipping.
        losses: The batch's own, by the names of `loss_term`.
        rates: Each optimizer's learning rate, by the order of their use.
    """

    calls: Mapping[str, Call] = field(default_factory=dict)
    activations: dict[Slot, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    losses: dict[str, Tensor] = field(default_factory=dict)
    rates: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class _Compiled:
    function: FlatFunction | None = None
    calls: Mapping[str, Call] = field(default_factory=dict)
    keys: list[tuple[str, Any]] = field(default_factory=list)


def loss_term(name: str) -> str | None:
    """The term that a metric or a log entry is, if it is a loss: "total" for "loss"."""
    if "loss" not in name.lower():
        return None
    return "total" if name == "loss" else name.removesuffix("_loss")


class DryStep:
    """Compiled as training is, so that it draws the same dropout masks.

    Args:
        backend: The running backend.
        model: The model that trains.
        choose_rows: Picks the rows whose outputs are wanted. None wants no activations.
        gradients: Whether gradients are wanted.
    """

    def __init__(
        self,
        backend: Backend,
        model: Any,
        choose_rows: Callable[[Mapping[str, Call]], set[str]] | None,
        gradients: bool,
    ) -> None:
        self._backend = backend
        self._model = model
        self._choose_rows = choose_rows
        self._wants_gradients = gradients
        self._journal = Journal(backend)
        self._traces: dict[Any, _Compiled] = {}

    def run(self, batch: Any, state: Mapping[int, Tensor]) -> StepRecord:
        backend, model = self._backend, self._model
        layers = tuple(layers_of(model))
        with backend.isolated(layers), self._journal.undone():
            if backend.is_stateful and has_custom_step(model):
                self._journal.keep(model.weights)  # It may write to them behind Keras's back.
            execution = backend.training_execution(model)
            # Torch's compiler takes a minute, and draws other masks whatever is done here.
            if execution in ("eager", "compiled"):
                return self._step(batch, state)
            return self._compiled(batch, state, execution, settings_of(layers))

    def _compiled(
        self, batch: Any, state: Mapping[int, Tensor], execution: str, settings: Any
    ) -> StepRecord:
        template, tensors = Template.split(batch)
        key = (repr(template), tuple((tuple(x.shape), dtype_of(x)) for x in tensors), settings)
        compiled = self._traces.pop(key, None)
        if compiled is None:
            compiled = _Compiled()
            flat = functools.partial(self._flat_step, compiled, template, list(state))
            compiled.function = self._backend.compile(flat, execution)
        assert compiled.function is not None
        outputs = compiled.function([*state.values(), *tensors])
        self._traces[key] = compiled
        if len(self._traces) > _KEPT_TRACES:
            del self._traces[next(iter(self._traces))]
        record = StepRecord(compiled.calls)
        for (part, name), output in zip(compiled.keys, outputs, strict=True):
            getattr(record, part)[name] = output
        return record

    def _flat_step(
        self, compiled: _Compiled, template: Template, keys: list[int], tensors: list[Tensor]
    ) -> list[Tensor]:
        state = dict(zip(keys, tensors, strict=False))
        record = self._step(template.fill(tensors[len(keys) :]), state)
        compiled.calls = record.calls
        compiled.keys = [(part, name) for part in _PARTS for name in getattr(record, part)]
        return [getattr(record, part)[name] for part, name in compiled.keys]

    def _step(self, batch: Any, state: Mapping[int, Tensor]) -> StepRecord:
        backend, model = self._backend, self._model
        layers = tuple(layers_of(model))
        # From zero, the running means in the logs are this batch's own values.
        zeroed = [(v, keras.ops.zeros(v.shape, v.dtype)) for v in model.metrics_variables]
        if state:
            state = {**state, **{id(variable): zeros for variable, zeros in zeroed}}
        known = live_values(backend, model, state)
        plan = Plan(None if self._choose_rows else frozenset())
        watcher, terms, logs = Watcher(backend, members_of(layers), plan), {}, {}
        name_of = outermost_names(model)

        def name_outermost(layer: Any) -> str:
            updates.catch_up()
            return name_of(layer)

        with contextlib.ExitStack() as undo:
            undo.enter_context(attributes_restored(layers))
            scope = undo.enter_context(stateless(backend, [*known, *zeroed]))
            # Outside of their strategy, optimizers can't update mirrored weights.
            is_distributed = getattr(model, "_distribute_strategy", None) is not None
            updates = Updates(backend, None if is_distributed else self._journal, scope)
            watch = functools.partial(watcher.watching, name_outermost)
            undo.enter_context(updates.caught())
            undo.enter_context(
                intercept(type(model), "compute_loss", functools.partial(_split_loss, terms))
            )
            undo.enter_context(backend.differentiating(model, [watcher.values, terms], watch))
            undo.enter_context(watch())
            with contextlib.suppress(StopStep):
                logs = backend.call_train_step(model, batch, state)

        named = {loss_term(name): x for name, x in logs.items()} if isinstance(logs, dict) else {}
        losses = {
            term: keras.ops.mean(backend.dense(keras.ops.convert_to_tensor(value)))
            for term, value in {**terms, **named}.items()
            if term is not None
        }
        rows = self._choose_rows(watcher.calls) if self._choose_rows else set()
        return StepRecord(
            watcher.calls,
            {s: x for s, x in watcher.values.items() if s.role == "out" and s.row in rows},
            updates.gradients if self._wants_gradients else {},
            losses,
            updates.rates,
        )


def _split_loss(
    terms: dict[Any, Tensor], original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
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
        if not any(
            loss_term(metric.name) for metric in getattr(model._compile_loss, "metrics", ())
        ):
            terms["output"] = keras.ops.cast(total, "float32") - sum(extras[1:], extras[0])
    return total
