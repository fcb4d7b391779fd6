"""A model's losses and metrics, as operations on its predictions and the labels."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from kerasdebug.capture.backend import is_dense_float, load_backend
from kerasdebug.capture.calls import StepOperation, Template, Tensor
from kerasdebug.capture.intercept import borrow
from kerasdebug.capture.step.blueprints import blueprint_of, construct, settings_in
from kerasdebug.capture.subject import layers_of
from kerasdebug.internals import keras as private

# For each of the model's outputs: "softmax" or "sigmoid" with its axis, if it comes from one.
Activations = Sequence[tuple[str, int] | None]
_WITH_LOGITS = ("softmax", "sigmoid")


@dataclass(frozen=True)
class Compiled:
    """The losses or the metrics that `compile` was given.

    Attributes:
        kind: The class in which Keras holds them.
        arguments: Its arguments, with a blueprint in place of each metric.
        output_names: The model's.
    """

    kind: type
    arguments: Any
    output_names: Any

    @staticmethod
    def of(held: tuple[type, tuple[Any, ...], Any] | None) -> "Compiled | None":
        """Return the description of what a model holds, or None if it holds nothing."""
        return held and Compiled(held[0], blueprint_of(held[1]), blueprint_of(held[2]))

    @contextlib.contextmanager
    def fresh(self) -> Iterator[Any]:
        """Make a new object, whose variables have values only in the open stateless scope."""
        arguments, variables = construct(self.arguments)
        made = self.kind(*arguments, output_names=self.output_names)
        try:
            yield made
        finally:
            # A metric may add variables at its first update.
            metrics = (x for x in keras.tree.flatten(arguments) if hasattr(x, "variables"))
            added = (v for owner in (made, *metrics) for v in owner.variables)
            private.forget_uninitialized([*variables, *added])


class OutputLoss(StepOperation):
    """One term of the loss that `compile` was given, with its loss weight."""

    def __init__(self, compiled: Compiled) -> None:
        super().__init__()
        self.compiled, self.settings = compiled, settings_in(compiled.arguments)

    def terms(self, y: Any, predictions: Any, sample_weight: Any) -> list[tuple[str, Any]]:
        """Return the name and the `Loss` of each term. Call it inside a stateless scope."""
        with self.compiled.fresh() as loss:
            loss(y, predictions, sample_weight)
            return private.loss_terms_of(loss)

    def parts(self) -> list[Any]:
        losses = keras.tree.flatten(self.compiled.arguments[0])
        return [keras.losses.get(loss) for loss in losses if loss is not None]

    def part_behind(self, arguments: Mapping[str, Any], result: str | None) -> Any:
        y, sample_weight = arguments["given"]
        return self.terms(y, arguments["outputs"], sample_weight)[arguments["term"]][1]

    def call(
        self,
        outputs: Any,
        given: Any,
        activations: Activations,
        term: int,
        without: str | None = None,
    ) -> Tensor:
        """`outputs` holds the logits of each output that has an activation."""
        y, sample_weight = _constant(given)
        with self.compiled.fresh() as loss:
            private.keep_one_term(loss, term)
            return loss(y, _activated(outputs, activations, without), sample_weight)


class OwnLoss(StepOperation):
    """A model's own `compute_loss`, less the added losses and regularizers, which have rows."""

    def __init__(self, model: Any, compiled: Compiled | None) -> None:
        super().__init__()
        self.model, self.compiled, self.layers = model, compiled, layers_of(model)
        self.settings = settings_in(compiled and compiled.arguments)

    def parts(self) -> list[Any]:
        return [self.model.compute_loss]

    def call(
        self,
        outputs: Any,
        given: Any,
        activations: Activations,
        extras: int,
        without: str | None = None,
    ) -> Tensor:
        """`extras` is the length of `model.losses` in training."""
        y, sample_weight, x = _constant(given)
        with self.compiled.fresh() if self.compiled else contextlib.nullcontext() as loss:
            zeros = [keras.ops.zeros(()) for _ in range(extras)]
            with borrow(
                [(self.model, {private.COMPILED_LOSS: loss, private.LOSSES_OVERRIDE: zeros})]
            ):
                predictions = _activated(outputs, activations, without)
                return private.training_loss(self.model, x, y, predictions, sample_weight)


class Regularizer(StepOperation):
    """The penalty on the weight whose `id` is `weight_id`."""

    def __init__(self, regularizer: Any, weight_id: int) -> None:
        super().__init__()
        self.weight_id = weight_id
        self.regularizer = regularizer
        self.settings = settings_in(getattr(regularizer, "__dict__", None))

    def parts(self) -> list[Any]:
        return [self.regularizer]

    def call(self, weight: Tensor) -> Tensor:
        return keras.ops.sum(self.regularizer(weight))


class BatchMetrics(StepOperation):
    """The results of `compile`'s metrics on one batch alone, by their names in the logs."""

    def __init__(self, compiled: Compiled) -> None:
        super().__init__()
        self.compiled, self.settings = compiled, settings_in(compiled.arguments)

    def parts(self) -> list[Any]:
        return list(keras.tree.flatten(self.compiled.arguments))

    def part_behind(self, arguments: Mapping[str, Any], result: str | None) -> Any:
        (y, sample_weight), outputs = arguments["given"], arguments["outputs"]
        with self.compiled.fresh() as metrics:
            metrics.build(y, outputs)
            metrics.reset_state()
            metrics.update_state(y, outputs, sample_weight)
            # Keras makes up the names, so each metric hands in itself in place of its results.
            for metric in metrics.metrics:
                found = metric.result()
                itself = dict.fromkeys(found, metric) if isinstance(found, dict) else metric
                metric.result = lambda itself=itself: itself
            return metrics.result()[result]

    def call(
        self,
        outputs: Any,
        given: Any,
        logits: Sequence[Tensor | None],
        only: int | None,
        without: str | None = None,
    ) -> dict[str, Any]:
        """Return every metric's results, or those of the metric at the position `only`.

        The outputs are not computed again from their logits, which could flip a near tie.
        """
        backend, (y, sample_weight) = load_backend(), given
        template, tensors = Template.split(outputs)
        keeps_mask = backend.gives_metrics_the_mask and without != "mask"
        predictions = [_copy(tensor, keeps_mask) for tensor in tensors]
        for tensor, source in zip(predictions, logits, strict=True):
            if source is not None and without not in _WITH_LOGITS:
                private.attach_logits(tensor, source)
        with self.compiled.fresh() as metrics:
            metrics.build(y, template.fill(predictions))
            metrics.reset_state()
            for position, metric in enumerate(metrics.metrics):
                if only not in (None, position):
                    metric.update_state = metric.result = lambda *_, **__: None
            metrics.update_state(y, template.fill(predictions), sample_weight)
            results = {name: x for name, x in metrics.result().items() if x is not None}
            return dict(keras.tree.map_structure(backend.as_tensor, results))


def _activated(outputs: Any, activations: Activations, without: str | None) -> Any:
    """Apply the activations here, so that each backend leaves on them what it does in training.

    If `without` names an activation, the probabilities are copied, and so lose their logits.
    """
    backend, (template, tensors) = load_backend(), Template.split(outputs)
    for position, (tensor, activation) in enumerate(zip(tensors, activations, strict=True)):
        if activation is None:
            tensors[position] = _copy(tensor)
            continue
        name, axis = activation
        is_softmax = name == "softmax"
        made = (
            keras.activations.softmax(tensor, axis)
            if is_softmax
            else keras.activations.sigmoid(tensor)
        )
        backend.set_mask(made, backend.get_mask(tensor))
        tensors[position] = _copy(made) if without in _WITH_LOGITS else made
    return template.fill(tensors)


def _copy(tensor: Tensor, keeps_mask: bool = True) -> Tensor:
    """Return a new tensor, without any logits that were left on it."""
    if not is_dense_float(tensor):
        return tensor
    backend, made = load_backend(), tensor * 1
    if keeps_mask:
        backend.set_mask(made, backend.get_mask(tensor))
    return made


def _constant(nest: Any) -> Any:
    """Training takes no gradient at the labels, and the backends differ in what it would be."""
    template, tensors = Template.split(nest)
    return template.fill([keras.ops.stop_gradient(x) if is_dense_float(x) else x for x in tensors])
