"""A second Keras model as one side, matched with the first by structure."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import ROOT, Call, Plan, Pull, Trace
from kerasdebug.capture.structure import structure_of
from kerasdebug.capture.subject import Subject, layers_of
from kerasdebug.capture.wiring import links_of, untangled
from kerasdebug.diff.judging.causes import sides
from kerasdebug.diff.judging.limits import QUANTIZED
from kerasdebug.diff.quantization import Quantization
from kerasdebug.diff.records import Side
from kerasdebug.errors import UsageError, brief
from kerasdebug.targets.local import LocalTarget
from kerasdebug.targets.protocol import TargetWrapper
from kerasdebug.targets.row_pairs import Observed, pair_rows, rename_calls, rename_slots, rewiring
from kerasdebug.targets.settings import describe_difference, unlike_settings
from kerasdebug.text import count


class SecondModel(TargetWrapper):
    """Runs another model on the first one's inputs, under the first one's row names.

    `first` gives what `observe` finds for the first model, which may be in another process.
    """

    _place: LocalTarget

    def __init__(
        self,
        backend: Backend,
        model: Any,
        place: LocalTarget,
        first: Callable[[Subject], Observed],
        shares_weights: bool,
    ) -> None:
        self._backend = backend
        self._model = model
        self._place = place
        self._first = first
        self._shares_weights = shares_weights
        self._theirs: dict[str, str] = {}  # Its row names, by the first model's.
        self._calls: dict[str, Call] = {}  # Its calls, likewise.
        self._rewired: dict[str, str] = {}  # How the rows that are fed by others differ.
        self._quantized: dict[str, Quantization] = {}  # Where the two are quantized differently.

    @functools.cached_property
    def side(self) -> Side:
        side = self._place.side
        label = f"second model {self._model.name!r}"
        label += " with the first one's weights" if self._shares_weights else ""
        modes = Counter(getattr(x, "quantization_mode", None) for x in layers_of(self._model))
        quantized = [
            f"{count(number, 'layer')} in {mode}" for mode, number in modes.items() if mode
        ]
        return replace(side, detail=", ".join(filter(None, (label, side.detail, *quantized))))

    def in_float32(self) -> "SecondModel":
        place = self._place.in_float32()
        if place is self._place:
            return self
        wide = SecondModel(self._backend, self._model, place, self._first, self._shares_weights)
        wide._theirs, wide._calls, wide._quantized = self._theirs, self._calls, self._quantized
        wide._rewired = self._rewired
        return wide

    def require_really_ran(self, trace: Trace, role: str) -> None:
        self._place.require_really_ran(trace, role)

    def run(self, subject: Subject, plan: Plan) -> Trace:
        row = self._calls.get(subject.entries[0].name) if subject.is_narrowed else None
        ours = transplant(self._backend, subject, self._model, self._shares_weights, row)
        if not self._theirs:
            self._match(subject, ours)
        theirs = self._theirs
        first_names = {second: first for first, second in theirs.items()}
        record = plan.record and frozenset(rename_slots(dict.fromkeys(plan.record), theirs))
        renamed = Plan(record, rename_slots(plan.feeds, theirs), rename_calls(plan.guide, theirs))
        if pull := plan.pull:
            seeds, shapes = rename_slots(pull.seeds, theirs), rename_slots(pull.shapes, theirs)
            cut_at = frozenset(theirs[name] for name in pull.cut_at if name in theirs)
            renamed = replace(renamed, pull=Pull(seeds, shapes, cut_at, pull.crosses_feeds))
        trace = self._place.run(replace(ours, draw_names=first_names), renamed)
        calls = rename_calls(trace.calls, first_names)
        for call in (call for call in trace.calls.values() if call.global_draws):
            # A sublayer without a counterpart has no name to share its random numbers by.
            while call.name not in first_names and call.parent is not None:
                call = trace.calls[call.parent]
                if call.name in first_names:
                    calls[first_names[call.name]].unshared_draws = True
        for name in self._quantized.keys() & calls.keys():
            calls[name].quantized = dict.fromkeys(calls[name].slots("out"), self._quantized[name])
        return Trace(calls, rename_slots(trace.values, first_names))

    def different_float_setting(
        self, subject: Subject, row: str, operation: object
    ) -> tuple[str, Any, Any] | None:
        for setting in unlike_settings(operation, self._calls[row].operation):
            if any(isinstance(x, float) for x in keras.tree.flatten(setting[1])):
                return setting
        return None

    def explain(self, subject: Subject, row: str, operation: Any) -> str | None:
        if row in self._rewired:
            return self._rewired[row]
        other = self._calls[row].operation
        if type(other) is not type(operation):
            return sides("class", type(operation).__name__, type(other).__name__)
        if found := describe_difference(operation, other):
            return found
        if not self._shares_weights and row not in self._quantized:
            pairs = zip(
                getattr(operation, "weights", ()), getattr(other, "weights", ()), strict=False
            )
            for first, second in pairs:
                expected = self._backend.to_numpy(subject.weights[id(first)])
                if not np.array_equal(expected, self._backend.to_numpy(self._backend.read(second))):
                    return f"its {first.name} differs between the two models"
        # What a layer works out from a setting, and the sublayers that have no row, such as a cell.
        layers = zip(layers_of(operation), layers_of(other), strict=False)
        for first, second in [(operation, other)] if self._calls[row].children else layers:
            owner = "" if first is operation else f"sublayer {first.name}'s "
            if found := describe_difference(first, second, owner, all_attributes=True):
                return found
        return None

    def _match(self, subject: Subject, ours: Subject) -> None:
        first, first_graph = self._first(subject)
        try:
            second, second_graph = observe(self._backend, self._place, ours)
        except Exception as error:
            raise UsageError(
                f"The second model, {self._model.name!r}, doesn't run on the first one's inputs "
                f"({brief(error)})."
            ) from error
        self._theirs = names = pair_rows((first, first_graph), (second, second_graph))
        self._calls = {name: second[other] for name, other in names.items()}
        renamed = rename_calls(second, {other: name for name, other in names.items()})
        for name, call in self._calls.items():
            if rewired := rewiring(first[name], renamed[name]):
                self._rewired[name] = rewired
            modes = [_quantization(each.operation) for each in (first[name], call)]
            if modes[0] != modes[1]:
                self._quantized[name] = Quantization(
                    max(filter(None, modes), key=lambda m: QUANTIZED[m].step)
                )


def observe(backend: Backend, place: LocalTarget, subject: Subject) -> Observed:
    """Run a model, to find what it is matched by."""
    run = functools.partial(place.in_eager().run, subject)
    trace = untangled(backend, run, run(Plan()))
    links, _ = links_of(backend, run, trace)
    return trace.calls, structure_of(trace, links, root=False)


def transplant(
    backend: Backend, subject: Subject, model: Any, shares_weights: bool, row: Call | None = None
) -> Subject:
    """The same call on another model or on its `row`, with its own weights or the subject's."""
    if row is None and [entry.name for entry in subject.entries] != [ROOT]:
        raise UsageError(
            f"The train_step of {subject.model.name!r} doesn't make exactly one call of the "
            "model, so a second model can't take its place. Use kerasdebug.compare on each part."
        )
    (entry,) = subject.entries
    args, kwargs = entry.arguments.fill([subject.inputs[slot] for slot in entry.input_slots])
    state = dict(subject.weights)
    if shares_weights:
        first, second = subject.model.weights, model.weights
        if [tuple(w.shape) for w in first] != [tuple(w.shape) for w in second]:
            raise UsageError(
                f"The second model, {model.name!r}, can't follow the training: its weights don't "
                f"have the shapes of those of {subject.model.name!r}. Give it the same layers."
            )
        for ours, theirs in zip(first, second, strict=True):
            state[id(theirs)] = keras.ops.cast(subject.weights[id(ours)], theirs.dtype)
    moved = Subject.of(backend, model, {ROOT: (model, args, kwargs)}, state)
    if row is not None:
        inputs = rename_slots(subject.inputs, {entry.name: row.name})
        moved = moved.narrowed(row, inputs, {})
    # The first model's values go along, since on JAX its variables are empty during `fit`.
    return replace(
        moved,
        draw_seed=subject.draw_seed,
        weights={**subject.weights, **moved.weights},
        variables={**subject.variables, **moved.variables},
    )


def _quantization(operation: Any) -> str | None:
    """The format that `model.quantize` gave a layer. GPTQ and its like count as four bits."""
    mode = getattr(operation, "quantization_mode", None)
    return mode if mode is None or mode in QUANTIZED else "int4"
