"""Checks a step's loss terms and metrics, with both sides given the reference's predictions."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import ROOT, Slot, StepOperation, Tensor, Trace
from kerasdebug.capture.entries import as_tensors
from kerasdebug.capture.objective import Objective
from kerasdebug.capture.step.losses import BatchMetrics, Compiled, OutputLoss, OwnLoss, Regularizer
from kerasdebug.capture.subject import attributes_restored, is_keras_code, layers_of, stateless
from kerasdebug.checker.backward.flow import Flow
from kerasdebug.checker.backward.runner import BackwardRunner
from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.passes import Passes, as_rerun
from kerasdebug.checker.step.names import row_name, unique
from kerasdebug.checker.step.passes import (
    Operand,
    StepCalls,
    StepPasses,
    as_operands,
    weight_dtypes,
)
from kerasdebug.checker.step.results import JudgedRow, judged, rows_of
from kerasdebug.checker.step.rows import LossGradients, RowSpec, StepRow
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.internals import keras as private


class LossChecker:
    """Checks the losses and metrics of one compiled model, check after check.

    Each method raises `RerunFailed` if its part doesn't run on the reference.
    """

    def __init__(self, model: Any, limits: Limits) -> None:
        self._model, self._limits = model, limits
        self._backward = {kind: BackwardRunner(limits) for kind in ("loss", "regularizer")}
        self._terms: dict[str, str] | None = None
        self._loss: OutputLoss | OwnLoss | None = None
        self._metrics: BatchMetrics | None = None
        self._regularizers: dict[int, Regularizer] = {}

    def operations(self) -> list[StepOperation]:
        """Return the operations of the next check. A callback may have changed their settings."""
        model = self._model
        loss = Compiled.of(private.compiled_loss_arguments(model))
        metrics = Compiled.of(private.compiled_metrics_arguments(model))
        if is_keras_code(model.compute_loss):
            self._loss = OutputLoss(loss) if loss else None
        else:
            self._loss = OwnLoss(model, loss)
        self._metrics = BatchMetrics(metrics) if metrics else None
        weights = (x for x in model.trainable_weights if x.regularizer is not None)
        self._regularizers = {id(x): Regularizer(x.regularizer, id(x)) for x in weights}
        return [x for x in (self._loss, self._metrics, *self._regularizers.values()) if x]

    def output_losses(
        self, passes: Passes, batch: Any, objective: Objective | None
    ) -> list[JudgedRow]:
        """Return a row for each output's loss, or one for the model's own `compute_loss`."""
        if self._loss is None:
            return []
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(as_tensors(self._model, batch))
        root = passes.plain.calls[ROOT]
        activations = [root.activations.get(slot) for slot in root.slots("out")]
        outputs = [
            _prediction(passes, slot, slot in root.activations) for slot in root.slots("out")
        ]
        common = {"outputs": root.result.fill(outputs), "activations": activations}
        if isinstance(self._loss, OwnLoss):
            added = sum(slot.role == "loss" for slot in passes.plain.values)
            given = {
                "given": as_operands((y, sample_weight, x)),
                "extras": added + len(self._regularizers),
            }
            classes = {"loss:compute_loss": type(self._model).__name__}
            calls = dict.fromkeys(classes, (self._loss, common | given))
        else:
            classes = self._terms = self._terms or self._find_terms(passes, y, sample_weight)
            common["given"] = as_operands((y, sample_weight))
            calls = {name: (self._loss, {**common, "term": at}) for at, name in enumerate(classes)}
        return self._check(passes, calls, "loss", classes, objective)[0]

    def regularizers(
        self, passes: Passes, weights: Mapping[str, Any], objective: Objective | None
    ) -> tuple[list[JudgedRow], dict[int, Array]]:
        """Return a row for each of these weights' regularizers, and their gradients by `id`."""
        named = {
            row_name("regularizer", name): x
            for name, x in weights.items()
            if id(x) in self._regularizers
        }
        if not named:
            return [], {}
        dtypes, values = weight_dtypes(passes, named.values()), passes.subject.weights
        calls = {
            name: (self._regularizers[id(x)], {"weight": Operand(values[id(x)], dtypes[id(x)])})
            for name, x in named.items()
        }
        classes = {name: _class_name(x.regularizer) for name, x in named.items()}
        rows, flow = self._check(passes, calls, "regularizer", classes, objective)
        slots = {id(x): Slot(name, "in", 0) for name, x in named.items()}
        return rows, {
            key: flow.unscaled(s) for key, s in slots.items() if flow and s in flow.gradients
        }

    def metrics(self, passes: Passes, batch: Any) -> list[JudgedRow]:
        """Return a row for each of `compile`'s metrics."""
        if self._metrics is None:
            return []
        _, y, sample_weight = keras.utils.unpack_x_y_sample_weight(as_tensors(self._model, batch))
        root = passes.plain.calls[ROOT]
        slots = root.slots("out")
        arguments = {
            "outputs": root.result.fill([_prediction(passes, slot, False) for slot in slots]),
            "logits": [
                _prediction(passes, s, True) if s in root.activations else None for s in slots
            ],
            "given": as_operands((y, sample_weight)),
        }
        shortcuts = _activation(passes)
        if any(slot.mask in passes.plain.values for slot in slots):
            shortcuts.append("mask")
        operation = self._metrics

        def rows_for(only: int | None) -> list[StepRow]:
            step = StepPasses.of(passes, {"metrics": (operation, {**arguments, "only": only})})
            specs = [
                RowSpec(f"metric:{name}", "metric", "Metric", _described(x), shortcuts=shortcuts)
                for name, x in step.results_of("metrics").items()
            ]
            return rows_of(step, {"metrics": specs})

        rows = rows_for(None)
        if len(rows) > 1 and rows[0].error:  # One metric that raises must not cost the others.
            rows = [row for position in range(len(rows)) for row in rows_for(position)]
        return judged(rows, self._limits)

    def _find_terms(self, passes: Passes, y: Any, sample_weight: Any) -> dict[str, str]:
        """Return the class of each term's loss, by the name of its row."""
        assert isinstance(self._loss, OutputLoss)
        backend, root, layers = (
            passes.backend,
            passes.plain.calls[ROOT],
            tuple(layers_of(self._model)),
        )
        outputs = [keras.ops.convert_to_tensor(passes.plain.values[s]) for s in root.slots("out")]
        with (
            as_rerun(),
            backend.isolated(layers),
            attributes_restored(layers),
            stateless(backend, [], passes.subject.weights.get),
        ):
            terms = self._loss.terms(y, root.result.fill(outputs), sample_weight)
        classes: dict[str, str] = {}
        for output, loss in terms:
            name = output if len(terms) > 1 else loss.name
            classes[unique(f"loss:{name}", classes)] = _class_name(getattr(loss, "fn", None), loss)
        return classes

    def _check(
        self,
        passes: Passes,
        calls: StepCalls,
        kind: Any,
        classes: Mapping[str, str],
        objective: Objective | None,
    ) -> tuple[list[JudgedRow], Flow | None]:
        step = StepPasses.of(passes, calls)
        shortcuts = _activation(passes) if kind == "loss" else []
        specs = {
            name: [
                RowSpec(name, kind, classes[name], _described(step.results_of(name)), {}, shortcuts)
            ]
            for name in calls
        }
        terms = rows_of(step, specs)
        rows = judged(terms, self._limits)
        if objective is None or terms[0].error:
            return rows, None
        by_name = {term.name: term for term in terms}
        outcomes = {each.call_name: each.outcome for each in rows}
        from_one = replace(objective, loss_gradient=_ones, reaches_inputs=True)
        row_of = functools.partial(LossGradients, by_name)
        gradients, flow = self._backward[kind].check(step, outcomes, from_one, None, row_of)

        def with_gradient(row: JudgedRow) -> JudgedRow:
            found = gradients.get(row.call_name)
            fault = FaultyCall.of(step, row.call_name, row.outcome, found)
            return replace(row, gradient=found and replace(found, evidence=None), fault=fault)

        return [*map(with_gradient, rows)], flow


def _prediction(passes: Passes, slot: Slot, as_logits: bool) -> Operand:
    """Return one of the reference's outputs, or its logits, in the dtypes that the sides give."""
    values, root = passes.plain.values, passes.plain.calls[ROOT]
    dtypes = root.dtypes[slot], passes.own.calls[ROOT].dtypes.get(slot, root.dtypes[slot])
    value, undecided = values[slot._replace(role="logits") if as_logits else slot], 0.0
    if slot in root.activations and not as_logits:
        name, axis = root.activations[slot]
        undecided = 1 / value.shape[axis] if name == "softmax" else 0.5
    return Operand(value, dtypes, values.get(slot.mask), undecided)


def _activation(passes: Passes) -> list[str]:
    """Return the name of the first activation that leaves logits on an output, if there is one."""
    return [name for name, _ in passes.plain.calls[ROOT].activations.values()][:1]


def _described(result: Any) -> dict[Slot, str]:
    """A metric may give a dict or a list of tensors."""
    if isinstance(result, Slot):
        return {result: "its value"}
    parts = result.values() if isinstance(result, dict) else result
    return {slot: words for part in parts for slot, words in _described(part).items()}


def _class_name(function: Any, wrapper: Any = None) -> str:
    """Keras wraps a loss that was given as a function or a string."""
    if wrapper is not None and type(wrapper).__name__ != "LossFunctionWrapper":
        return type(wrapper).__name__
    return str(getattr(function, "__name__", type(function).__name__))


def _ones(trace: Trace) -> dict[Slot, Tensor]:
    outputs = (slot for call in trace.calls.values() for slot in call.slots("out"))
    return {slot: np.ones(tuple(trace.values[slot].shape), np.float32) for slot in outputs}
