"""Follows one pass through a model, recording and replacing tensors as a plan says."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import keras

from kerasdebug.capture.backend import Backend, dtype_of, shape_of
from kerasdebug.capture.calls import ROOT, Call, Plan, Role, Slot, StepOperation, Template, Tensor
from kerasdebug.capture.generators import GENERATORS, StandIns, copies, redirected
from kerasdebug.capture.intercept import intercept_all, via_stateless_call
from kerasdebug.capture.placement import Placement
from kerasdebug.capture.statements.watcher import StatementWatcher
from kerasdebug.capture.subject import EntryCall, is_keras_code, writable_variables
from kerasdebug.capture.taps import GradientTaps
from kerasdebug.errors import brief, is_out_of_memory
from kerasdebug.internals.keras import call_context

Function = Callable[..., Any]

# The layers that these call are judged as part of them. An RNN's run once per time step.
_OPAQUE = (keras.layers.RNN, keras.layers.TimeDistributed, StepOperation)


@dataclass
class _Frame:
    call: Call
    # Tensors that the call has been given, by identity. Holding them keeps the identities unique.
    known: dict[Any, tuple[Slot, Tensor]] = field(default_factory=dict)
    labels: Counter[str] = field(default_factory=Counter)
    draws: int = 0
    generators: StandIns | None = None


class Watcher:
    """Watches one pass. It runs in Python, so for a compiled pass it runs once, while tracing.

    `generators_of(row name)` stands in for NumPy's and Python's global generators in that row.
    Without it, the whole pass draws from copies of them, and so draws what training would.
    An eager pass may be given a `placement`, which is handed each value as soon as it is recorded.
    """

    def __init__(
        self,
        backend: Backend,
        members: frozenset[int],
        plan: Plan,
        taps: GradientTaps | None = None,
        generators_of: Callable[[str], StandIns] | None = None,
        placement: Placement | None = None,
    ) -> None:
        self.calls: dict[str, Call] = {}
        self.values: dict[Slot, Tensor] = {}
        self._backend = backend
        self._members = members
        self._plan = plan
        self._taps = taps
        self._placement = placement
        self._fallback = placement and placement.fallback
        self._generators_of = generators_of
        self._copied_generators = copies()
        self._frames: list[_Frame] = []
        self._name_outermost: Callable[[Any], str] = lambda operation: ROOT
        self._scope: Any = None
        self._is_hiding = not plan.is_watched
        self._is_in_dropout = False
        # By the identity of each result: the result, its logits, and the function with its axis.
        self._activated: dict[Any, tuple[Tensor, Tensor, tuple[str, int]]] = {}

    def run(self, entry: EntryCall, inputs: Mapping[Slot, Tensor]) -> None:
        """Call an entry on its inputs."""
        tensors = [self._fed(slot, inputs, entry.dtypes.get(slot)) for slot in entry.input_slots]
        args, kwargs = entry.arguments.fill(tensors)
        noting = self._backend.noting_accelerator_use if self._fallback else contextlib.nullcontext
        with self.watching(lambda operation: entry.name), noting(self._on_accelerator_use):
            entry.operation(*args, **kwargs)

    @contextlib.contextmanager
    def watching(self, name_outermost: Callable[[Any], str]) -> Iterator[None]:
        """Watch the calls made in the current scope, naming those that no row encloses."""
        outer = self._name_outermost, self._scope
        self._name_outermost, self._scope = name_outermost, self._backend.current_scope()
        try:
            with interceptions(self._backend, self), redirected(self._generator, True):
                yield
        finally:
            self._name_outermost, self._scope = outer

    def on_layer(self, original: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_hidden():
            return original(layer, *args, **kwargs)
        call = self._begin(layer)
        if call.name in self._plan.skipped:
            known = self._plan.guide[call.name]
            return known.result.fill([self._fed(s, self._plan.feeds) for s in known.slots("out")])
        call.arguments, given = Template.split((args, kwargs))
        inputs = self._exchange_inputs(call, given)
        frame = _Frame(call)
        self._remember(frame, call.slots("in"), inputs)
        self._frames.append(frame)
        try:
            with self._taps.weights_of(call) if self._taps else contextlib.nullcontext():
                result = self._call(original, call, inputs)
        except Exception as error:
            outputs = self._stand_in(call, error)
        else:
            outputs = self._exchange_outputs(frame, result)
        finally:
            self._frames.pop()
        for tensor, marked in zip(given, inputs, strict=True) if self._taps else ():
            # MultiHeadAttention takes the mask off its query, which later layers then get bare.
            if self._backend.get_mask(marked) is None:
                self._backend.set_mask(tensor, None)
        # The same seed gives both sides the same numbers only if they ask for them in one way.
        if guide := self._plan.guide.get(call.name):
            call.unshared_draws |= call.global_draws != guide.global_draws
        self.calls[call.name] = call
        if self._frames:
            self._remember(self._frames[-1], call.slots("out"), outputs)
        return call.result.fill(outputs)

    def _call(self, original: Function, call: Call, inputs: list[Tensor]) -> Any:
        """Return a row's result. One that raises on the CPU is tried on the accelerator."""
        args, kwargs = call.arguments.fill(inputs)
        try:
            with self._statements_of(call):
                return original(call.operation, *args, **kwargs)
        except Exception as error:
            if not (self._placement and self._fallback) or self._has_stand_in(call):
                raise
            failure = error
        with contextlib.suppress(Exception):  # If it fails there too, the first error says why.
            result = self.on_hidden(self._placement.run_on_fallback, original, call, inputs)
            call.left_the_cpu = (
                f"it runs only on {self._fallback} (the CPU says: {brief(failure)})."
            )
            self._forget_sublayers(call)
            return result
        raise failure

    def _statements_of(self, call: Call) -> AbstractContextManager[None]:
        if (files := self._plan.source_files) is None or call.parent is not None:
            return contextlib.nullcontext()

        def is_visible() -> bool:
            is_hidden = self._is_hiding or self._backend.current_scope() != self._scope
            return len(self._frames) == 1 and not is_hidden

        def exchange(slot: Slot, tensor: Tensor) -> Tensor:
            fed, leaving = self._plan.feeds.get(slot), tensor
            if fed is not None and shape_of(fed) == shape_of(tensor):
                leaving = self._fed(slot, self._plan.feeds, dtype_of(tensor))
                self._backend.set_mask(leaving, self._backend.get_mask(tensor))
            if self._taps:
                return self._taps.at(slot, tensor, leaving)
            self._record(slot, tensor)
            return leaving

        return StatementWatcher(self._backend, call, files, exchange, is_visible).watching()

    def _forget_sublayers(self, call: Call) -> None:
        for child in filter(None, [self.calls.pop(name, None) for name in call.children]):
            self._forget_sublayers(child)
        self.values = {s: x for s, x in self.values.items() if s.row not in call.children}
        call.children = []
        self._frames[-1].known = {}

    def _on_accelerator_use(self) -> None:
        if self._frames:
            cause = f"a part of it ran on {self._fallback}, though it was meant for the CPU."
            self._frames[-1].call.left_the_cpu = cause

    def on_stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        return via_stateless_call(self.on_layer)(*args, **kwargs)

    def on_operation(self, original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Layers pass through here a second time, and keras.ops makes throwaway operations.
        is_row = id(op) in self._members or isinstance(op, StepOperation)
        if isinstance(op, keras.layers.Layer) or not is_row:
            return original(op, *args, **kwargs)
        return self.on_layer(original, op, *args, **kwargs)

    def on_add_loss(self, original: Function, layer: Any, loss: Any) -> Any:
        if self._frames and not self._is_hidden():
            call = self._frames[-1].call
            for tensor in Template.split(loss)[1]:
                slot = self._note(call, "loss", len(call.slots("loss")), tensor, None)
                if self._plan.record is None or slot in self._plan.record:
                    self._record(slot, tensor)
                if self._taps:
                    self._taps.seed(slot, tensor)
        return original(layer, loss)

    def on_assign(self, original: Function, variable: Any, value: Any) -> Any:
        """Note what a row writes to one of its variables, such as a moving mean."""
        written = original(variable, value)
        if variable.name == "seed_generator_state":  # The sides share their draws instead.
            return written
        for call in (frame.call for frame in reversed(self._frames)):
            held = [*map(id, writable_variables(call.operation))]
            if id(variable) in held:
                slot = Slot(call.name, "state", held.index(id(variable)))
                call.writes[slot] = str(variable.dtype)
                self.values.pop(slot, None)
                is_wanted = self._plan.record is None or slot in self._plan.record
                # No tensor can leave a compiled loop or branch.
                if is_wanted and self._backend.current_scope() == self._scope:
                    new = self._backend.as_tensor(value)
                    self._record(slot, keras.ops.cast(new, variable.dtype))
                break
        return written

    def on_activation(self, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Remember the logits of a softmax or a sigmoid, in case the model returns its result."""
        result = original(*args, **kwargs)
        if self._plan.record is None and args:
            axis = kwargs.get("axis", kwargs.get("dim", args[1] if len(args) > 1 else None))
            function = name, axis if isinstance(axis, int) else -1
            self._activated[self._backend.identity(result)] = result, args[0], function
        return result

    on_softmax = functools.partialmethod(on_activation, "softmax")
    on_sigmoid = functools.partialmethod(on_activation, "sigmoid")

    def _generator(self, module: ModuleType, function: str) -> Any:
        """Return the generator for a draw from NumPy or Python, and note the draw on its row."""
        if not self._frames or self._generators_of is None:
            return self._copied_generators(module)
        frame = self._frames[-1]
        frame.call.global_draws.add(f"{module.__name__}.{function}")
        # A compiled loop draws once for all its steps, and a compiled branch even if not taken.
        frame.call.unshared_draws |= self._is_hidden()
        frame.generators = frame.generators or self._generators_of(frame.call.name)
        return frame.generators(module)

    def on_hidden(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run a function whose layer calls are no rows.

        No tensor can leave a compiled loop or branch. And the calls that Keras makes to infer a
        shape, or to recompute a value for a gradient, are not part of the pass.
        """
        outer, self._is_hiding = self._is_hiding, True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_hiding = outer

    def on_draw(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self._shared_draw(original, lambda: self._backend.draw(original, args, kwargs))

    def on_dropout(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Split a backend's dropout into a draw and its use: its mask depends on the dtype."""
        x, rate, apply_to = self._backend.split_dropout(original, args, kwargs)
        # Torch's calls itself again for each `TorchFunctionMode`, and one side may have more.
        if self._is_in_dropout or (isinstance(rate, int | float) and rate in (0, 1)):
            return apply_to(x)
        self._is_in_dropout = True
        try:
            keep = self._shared_draw(original, lambda: apply_to(keras.ops.ones_like(x)) != 0)
        finally:
            self._is_in_dropout = False
        scaled = keras.ops.cast(keras.ops.divide(x, 1.0 - rate), dtype_of(x))
        return keras.ops.where(keep, scaled, keras.ops.zeros_like(x))

    def _shared_draw(self, function: Function, draw: Callable[[], Tensor]) -> Tensor:
        value = draw()
        if not self._frames:
            return value
        frame = self._frames[-1]
        if name := self._backend.stateful_name(function):
            frame.call.stateful_draws.add(name)
        if self._is_hiding or self._backend.current_scope() != self._scope:
            frame.call.unshared_draws = True
            return value
        slot = Slot(frame.call.name, "draw", frame.draws)
        frame.draws += 1
        frame.call.dtypes[slot] = dtype_of(value)
        if self._plan.record is None:
            self._record(slot, value)
        fed = self._plan.feeds.get(slot)
        if fed is None or shape_of(fed) != shape_of(value):
            frame.call.unshared_draws |= bool(self._plan.guide)
            return value
        return self._backend.snapshot(keras.ops.cast(fed, dtype_of(value)))

    def _is_hidden(self) -> bool:
        is_inside_opaque = self._frames and isinstance(self._frames[-1].call.operation, _OPAQUE)
        if self._is_hiding or is_inside_opaque:
            return True
        return bool(self._backend.current_scope() != self._scope)

    def _begin(self, operation: Any) -> Call:
        parent = self._frames[-1] if self._frames else None
        if parent is None:
            name = self._name_outermost(operation)
        else:
            # A layer made inside `call` gets a new automatic name in every pass.
            label = operation.name if id(operation) in self._members else _label(operation)
            parent.labels[label] += 1
            label += f"#{parent.labels[label]}" if parent.labels[label] > 1 else ""
            name = label if parent.call.name == ROOT else f"{parent.call.name}/{label}"
            parent.call.children.append(name)
        compute_dtype = getattr(operation, "compute_dtype", None)
        autocasts = getattr(operation, "autocast", False) and not isinstance(
            operation, keras.Function
        )
        return Call(
            name=name,
            parent=None if parent is None else parent.call.name,
            operation=operation,
            arguments=Template(None),
            is_graph=_is_graph(operation),
            compute_dtype=compute_dtype,
            autocast_dtype=operation.input_dtype if autocasts else None,
            context={} if parent is None else _handed_down(operation),
        )

    def _exchange_inputs(self, call: Call, given: list[Tensor]) -> list[Tensor]:
        tensors = list(given)
        parent = self._frames[-1] if self._frames else None
        guide = self._plan.guide.get(call.name)
        for position, tensor in enumerate(tensors):
            slot = self._note(call, "in", position, tensor, parent)
            source = call.sources.get(slot)
            passed_on = source is not None and guide and guide.sources.get(slot) == source
            if not passed_on:
                tensors[position] = self._exchange(slot, tensor, source)
            if self._taps:
                tensors[position] = self._taps.at(slot, tensor, tensors[position])
        return tensors

    def _exchange_outputs(self, frame: _Frame, result: Any) -> list[Tensor]:
        call = frame.call
        call.result, tensors = Template.split(result)
        if call.parent is None:
            call.gives_mask = any(self._backend.get_mask(x) is not None for x in tensors)
        for position, tensor in enumerate(tensors):
            slot = self._note(call, "out", position, tensor, frame)
            if (
                self._placement
                and slot not in call.sources
                and self._placement.is_misplaced(tensor)
            ):
                self._on_accelerator_use()
            if call.parent is None and (
                made := self._activated.get(self._backend.identity(tensor))
            ):
                _, logits, call.activations[slot] = made
                self._record(slot._replace(role="logits"), logits)
            tensors[position] = self._exchange(slot, tensor, call.sources.get(slot))
            if self._plan.perturb and slot not in call.sources:
                tensors[position] = self._plan.perturb(tensor)
                self._backend.set_mask(tensors[position], self._backend.get_mask(tensor))
            if self._taps:
                tensors[position] = self._taps.at(slot, tensor, tensors[position])
        return tensors

    def _has_stand_in(self, call: Call) -> bool:
        guide = self._plan.guide.get(call.name)
        slots = guide.slots("out") if guide else []
        return bool(slots) and all(slot in self._plan.feeds for slot in slots)

    def _stand_in(self, call: Call, error: Exception) -> list[Tensor]:
        """Hand on the reference's outputs for a layer that raised, so that the rest is checked."""
        if not self._has_stand_in(call) or is_out_of_memory(error):
            raise error
        guide = self._plan.guide[call.name]
        call.error, call.result, tensors = brief(error), guide.result, []
        for slot in guide.slots("out"):
            is_float = keras.backend.is_float_dtype(guide.dtypes[slot])
            call.dtypes[slot] = (is_float and call.compute_dtype) or guide.dtypes[slot]
            fed = self._fed(slot, self._plan.feeds, call.dtypes[slot])
            # The parent still answers for the gradient that it hands to this output.
            tensors.append(self._taps.at(slot, fed, fed) if self._taps else fed)
        return tensors

    def _note(self, call: Call, role: Role, at: int, tensor: Tensor, frame: _Frame | None) -> Slot:
        slot = Slot(call.name, role, at)
        call.dtypes[slot] = dtype_of(tensor)
        call.shapes[slot] = shape_of(tensor)
        if frame and (origin := frame.known.get(self._backend.identity(tensor))):
            call.sources[slot] = origin[0]
        return slot

    def _remember(self, frame: _Frame, slots: list[Slot], tensors: list[Tensor]) -> None:
        for slot, tensor in zip(slots, tensors, strict=True):
            frame.known[self._backend.identity(tensor)] = (slot, tensor)

    def _exchange(self, slot: Slot, tensor: Tensor, source: Slot | None) -> Tensor:
        """Record a tensor, and return what goes on in its place."""
        record, feeds = self._plan.record, self._plan.feeds
        if record is None or slot in record:
            if source and source in self.values and source not in feeds and not self._plan.perturb:
                self.values[slot] = self.values[source]
            else:
                self._record(slot, tensor)
            if (mask := self._backend.get_mask(tensor)) is not None:
                self._record(slot.mask, mask)
        return self._fed(slot, feeds, dtype_of(tensor)) if slot in feeds else tensor

    def _record(self, slot: Slot, tensor: Tensor) -> None:
        value = self._backend.snapshot(tensor)
        self.values[slot] = self._placement.finished(slot, value) if self._placement else value

    def _fed(self, slot: Slot, feeds: Mapping[Slot, Tensor], dtype: str | None = None) -> Tensor:
        value = feeds[slot]
        same = dtype is None or dtype == dtype_of(value)
        tensor = self._backend.snapshot(value) if same else keras.ops.cast(value, dtype)
        self._backend.set_mask(tensor, feeds.get(slot.mask))
        return tensor


def interceptions(backend: Backend, watcher: Watcher | None = None) -> AbstractContextManager[None]:
    """Route calls to a watcher. Without one, this makes the passes inside it cheaper to start."""
    routes: list[tuple[Any, str, str]] = [
        (keras.layers.Layer, "__call__", "on_layer"),
        (keras.layers.Layer, "stateless_call", "on_stateless_call"),
        (keras.layers.Layer, "add_loss", "on_add_loss"),
        (keras.layers.Layer, "compute_output_spec", "on_hidden"),
        (keras.Operation, "__call__", "on_operation"),
        (keras.Variable, "assign", "on_assign"),
        (backend.activations, "softmax", "on_softmax"),
        (backend.activations, "sigmoid", "on_sigmoid"),
        *((owner, name, "on_hidden") for owner, name in backend.loop_functions),
        *((owner, name, "on_draw") for owner, name in backend.random_functions),
        *((owner, name, "on_dropout") for owner, name in backend.dropout_functions),
    ]
    if watcher is None:
        places = [*((owner, name) for owner, name, _ in routes), *GENERATORS]
        return intercept_all((owner, name, None) for owner, name in places)
    return intercept_all((owner, name, getattr(watcher, method)) for owner, name, method in routes)


def _handed_down(operation: Any) -> dict[str, Any]:
    """For a layer that another layer is calling."""
    if not isinstance(operation, keras.layers.Layer):
        return {}
    values = call_context(operation)
    return {name: value for name, value in values.items() if isinstance(value, bool | int | str)}


def _is_graph(operation: Any) -> bool:
    return is_keras_code(operation.call) and isinstance(
        operation, keras.Function | keras.Sequential
    )


def _label(operation: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(operation).__name__).lower()
