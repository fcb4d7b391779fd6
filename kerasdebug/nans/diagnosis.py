"""Names the place in one step at which NaN or Inf began."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import Backend, dtype_of, is_dense, is_dense_float
from kerasdebug.capture.calls import Call, Plan, Pull, Slot, Tensor, Trace
from kerasdebug.capture.dry_step import StepRecord
from kerasdebug.capture.entries import subject_of_batch
from kerasdebug.capture.objective import objective_of_batch
from kerasdebug.capture.subject import Subject
from kerasdebug.checker.backward.edges import edges_of
from kerasdebug.distributed.engine import Engine
from kerasdebug.nans.data import bad_data, is_bad
from kerasdebug.nans.origin import (
    GUARD_DOMAIN,
    NanOrigin,
    Span,
    exceeds,
    forward_advice,
    loss_advice,
    word_for,
)
from kerasdebug.summaries.models import weights_of
from kerasdebug.summaries.roles import has_kernel
from kerasdebug.summaries.tensors import as_array
from kerasdebug.targets.local import LocalTarget, Setup

# Small enough to end any overflow, and still a number in float16.
_SMALL_GRADIENT = 2.0**-10


class StepDiagnosis:
    """One dry step with every tensor recorded. The variables must hold what it started from."""

    def __init__(
        self,
        backend: Backend,
        engine: Engine,
        model: Any,
        batch: Any,
        state: Mapping[int, Tensor],
        record: StepRecord,
    ) -> None:
        self._backend, self._model, self._batch, self._state = backend, model, batch, state
        self._engine, self.record, self._calls = engine, record, record.calls
        self._is_bad = functools.cache(lambda slot: is_bad(record.values.get(slot)))
        self.bad_terms = [term for term, loss in record.losses.items() if is_bad(loss)]
        self.bad_gradients = {key for key, x in record.gradients.items() if is_bad(x)}

    def before_backward(self) -> NanOrigin | None:
        """An origin in the data, the forward pass or the loss.

        It is traced back from where it did harm, since masks and missing values are often NaN or
        Inf on purpose.
        """
        is_harmed = bool(self.bad_terms or self.bad_gradients)
        for call in self._calls.values():
            slots = call.slots("in")[:1] if has_kernel(call) else []
            if self.bad_terms:
                slots += call.slots("loss") + (call.slots("out") if call.parent is None else [])
            for slot in filter(self._is_bad, slots):
                origin = self._trace_back(slot)
                if is_harmed or origin.kind == "nan_input":
                    return origin
        if is_harmed and (labels := bad_data(self._batch, "labels")):
            return labels
        return self._in_loss() if self.bad_terms else None

    def _trace_back(self, slot: Slot) -> NanOrigin:
        calls, order = self._calls, list(self._calls)
        while True:
            slot = Trace(calls, {}).origin(slot)
            # What a row is given was computed by its parent, from what that had seen by then.
            owner = calls[slot.row].parent if slot.role == "in" else slot.row
            earlier = [calls[name] for name in order[: order.index(slot.row)]]
            seen = [] if owner is None else calls[owner].slots("in")
            seen += [x for call in earlier if call.parent == owner for x in call.slots("out")]
            if bad := [x for x in seen if self._is_bad(x)]:
                # Beside a mask of -Inf, the NaN is what matters.
                slot = max(bad, key=lambda x: np.isnan(as_array(self.record.values[x])).any())
            elif owner is not None:
                return self._in_forward(calls[owner], slot)
            else:
                evidence = "The NaN began in what train_step itself hands to its layers."
                own = NanOrigin("nan_forward", None, evidence, GUARD_DOMAIN)
                return bad_data(self._batch, "input") or own

    def _in_forward(self, call: Call, slot: Slot) -> NanOrigin:
        name, values = (
            call.name or self._model.name,
            np.atleast_1d(as_array(self.record.values[slot])),
        )
        bad = values[~np.isfinite(values)]
        inputs = {x: self.record.values[x] for x in call.slots("in")}
        operation = None
        with contextlib.suppress(Exception):
            subject = Subject.of(self._backend, self._model, {}, self._state)
            narrowed = subject.narrowed(call, inputs, {})
            operation = self._place("eager").first_nonfinite_op(narrowed, Plan(frozenset()))
        what = "an added loss" if slot.role == "loss" else f"{bad.size:,} of {values.size:,} values"
        span = self._span(call)
        evidence = (
            f"The NaN began in the forward pass of {name}, which gives {word_for(bad[0])} in "
            f"{what} from finite inputs{_told(span)}."
            + (f" The first operation to do so is {operation}." if operation else "")
        )
        return NanOrigin("nan_forward", name, evidence, forward_advice(call, span, operation))

    def _in_loss(self) -> NanOrigin:
        term = next((x for x in self.bad_terms if x != "total"), "total")
        outermost = [call for call in self._calls.values() if call.parent is None]
        outputs = self._span(outermost[-1], "out") if outermost else None
        labels = self._labels_span()
        loss = "it" if term == "total" else f"its term {term!r}"
        value = word_for(as_array(self.record.losses[term]))
        evidence = (
            f"The NaN began in the loss: {loss} is {value}, though the labels{_told(labels)} and "
            f"the model's outputs{_told(outputs)} are finite."
        )
        return NanOrigin("nan_loss", None, evidence, loss_advice(outputs, labels))

    def in_backward(self) -> NanOrigin:
        """The row nearest the loss that is given a finite gradient and gives back none."""
        with contextlib.suppress(Exception):
            if origin := self._pull_back():
                return origin
        rows = {name: place for place, name in enumerate(self._calls)}
        weights = [x for x in weights_of(self._model) if id(x.variable) in self.bad_gradients]
        last = max(reversed(weights), key=lambda x: rows.get(x.row, -1), default=None)
        evidence = "The NaN began in the backward pass, at a finite loss."
        if last:
            evidence += f" The last weight with a NaN or Inf gradient is {last.tag}."
        advice = f"Look at that layer, its regularizer and all after it. {GUARD_DOMAIN}"
        return NanOrigin("nan_gradient", last.row or None if last else None, evidence, advice)

    def _pull_back(self) -> NanOrigin | None:
        backend, model = self._backend, self._model
        execution = backend.training_execution(model)
        place = self._place("eager" if execution == "compiled" else execution)
        batch, state = self._engine.whole(self._batch), self._engine.whole_state(self._state)
        subject = subject_of_batch(backend, model, batch, True, state)
        trace = place.run(subject, Plan())
        objective = objective_of_batch(backend, model, batch, state)
        assert objective.loss_gradient is not None
        seeds = objective.loss_gradient(trace)
        if spoilt := [slot for slot, seed in seeds.items() if is_bad(seed)]:
            call = trace.calls[trace.origin(spoilt[0]).row]
            is_steep = exceeds(1 / _SMALL_GRADIENT, self._labels_span(), self._span(call, "out"))
            if call.dtypes[call.slots("out")[0]] == "float16" and is_steep:
                return self._overflow(call, "The gradient of the loss")
            evidence = "The NaN began in the gradient of the loss, whose own value is finite."
            return NanOrigin("nan_loss", None, evidence, GUARD_DOMAIN)
        seeds |= {s: keras.ops.ones_like(x) for s, x in trace.values.items() if s.role == "loss"}
        seeds = {slot: seed * (objective.scale or 1.0) for slot, seed in seeds.items()}
        edges = edges_of(trace, objective.reaches_inputs)
        shapes = {slot: shape for row in edges.values() for slot, shape in row.wanted.items()}
        given = (slot for row in edges.values() for slot in row.given if slot.role != "loss")
        shapes |= {slot: tuple(trace.values[slot].shape) for slot in given}

        def bad_gradients(factor: float) -> set[Slot]:
            pull = Pull({slot: seed * factor for slot, seed in seeds.items()}, shapes)
            gradients = place.run(subject, Plan(pull=pull)).values
            return {slot for slot, gradient in gradients.items() if is_bad(gradient)}

        bad = bad_gradients(1.0)
        for name, row in reversed(edges.items()):
            is_clean = bad.isdisjoint(trace.calls[name].slots("out"))
            made = bad.intersection(row.wanted)
            if is_clean and any(_is_own(slot, name, trace.calls, bad) for slot in made):
                # An infinite slope stays so, however small the gradient that it multiplies.
                largest = max(map(abs, _span_of(seeds.values()) or (0,)))
                if largest and made.isdisjoint(bad_gradients(_SMALL_GRADIENT / largest)):
                    return self._overflow(self._calls[name], "Its gradient")
                evidence = (
                    f"The NaN began in the gradient of {name or model.name}, which turns a finite "
                    f"gradient into NaN or Inf. The loss and that layer's inputs"
                    f"{_told(self._span(self._calls[name]))} are finite."
                )
                advice = (
                    "The slope of a sqrt, norm or power at 0 is infinite, even in the branch that "
                    "a where drops. Add a small epsilon before it."
                )
                return NanOrigin("nan_gradient", name or model.name, evidence, advice)
        return None

    def _overflow(self, call: Call, what: str) -> NanOrigin:
        name, labels = call.name or self._model.name, self._labels_span()
        evidence = (
            f"The NaN began in the backward pass of {name}. {what} is too large for "
            f"{call.compute_dtype}, with inputs{_told(self._span(call))} and labels{_told(labels)} "
            "that are finite."
        )
        advice = "Scale the labels and the inputs to about 1"
        if call.compute_dtype == "float16":
            advice += ", or use mixed_bfloat16"
        return NanOrigin("nan_gradient", name, evidence, f"{advice}.")

    def _place(self, execution: str) -> LocalTarget:
        device = self._backend.training_device(self._model)
        return LocalTarget(self._backend, self._model, Setup(device, execution, None))

    def _span(self, call: Call, role: Any = "in") -> Span:
        """Whole numbers count only where there are no others, as in an embedding."""
        tensors = [self.record.values.get(slot) for slot in call.slots(role)]
        floats = [x for x in tensors if x is not None and is_dense_float(x)]
        return _span_of(
            floats or [x for x in tensors if x is not None and is_dense(x) and "int" in dtype_of(x)]
        )

    def _labels_span(self) -> Span:
        leaves = keras.tree.flatten(keras.utils.unpack_x_y_sample_weight(self._batch)[1])
        return _span_of(x for x in leaves if hasattr(x, "dtype") and is_dense_float(x))


def _span_of(tensors: Iterable[Any]) -> Span:
    arrays = (x[np.isfinite(x)] for x in map(as_array, tensors))
    ends = [float(end) for x in arrays if x.size for end in (x.min(), x.max())]
    return (min(ends), max(ends)) if ends else None


def _told(span: Span) -> str:
    return f" ({span[0]:.3g} to {span[1]:.3g})" if span else ""


def _is_own(slot: Slot, row: str, calls: Mapping[str, Call], bad: set[Slot]) -> bool:
    """Whether a row's bad gradient at a slot came from no sublayer that ran after that slot."""
    children = calls[row].children
    later = children if slot.row == row else children[children.index(slot.row) + 1 :]
    return not any(x in bad for child in later for x in calls[child].slots("in"))
