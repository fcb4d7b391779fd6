"""Answers the judge's questions about a loss term, a metric, an update or a layer's state."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Slot, Tensor, Trace
from kerasdebug.checker.backward.edges import Edges
from kerasdebug.checker.backward.flow import Flow
from kerasdebug.checker.backward.rows import LayerGradients
from kerasdebug.checker.layer_rows import LayerRow
from kerasdebug.checker.passes import Passes, as_rerun
from kerasdebug.checker.replay import Operands
from kerasdebug.checker.step.passes import StepPasses
from kerasdebug.diff.judging.limits import HALF_SPACING, NumberFormat, coarsest
from kerasdebug.diff.judging.outcomes import Outcome
from kerasdebug.diff.judging.questions import (
    Arrays,
    HalfValues,
    RerunFailed,
    Row,
    Shortcut,
    StepKind,
    StoredVariable,
    TensorPair,
)
from kerasdebug.diff.measure import rms_of
from kerasdebug.diff.records import Verdict
from kerasdebug.diff.rounding import rounded

_BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "torch"}


@dataclass(frozen=True)
class RowSpec:
    """Which tensors of a call make up one row.

    Attributes:
        name: The row's name.
        kind: What sort of row it is.
        class_name: That of the loss, metric, optimizer or layer, for the report.
        tensors: What a sentence calls each of its tensors. The one to show comes first.
        old: For each tensor that is a variable's new value, the old one.
        shortcuts: The names of the shortcuts that a backend could take for it.
        settings: For an update, the optimizer's settings that are floats.
        total_loss: For a loss that a layer adds, the size of the whole loss.
    """

    name: str
    kind: StepKind
    class_name: str
    tensors: Mapping[Slot, str]
    old: Mapping[Slot, Tensor] = field(default_factory=dict)
    shortcuts: Sequence[str] = ()
    settings: Mapping[str, float] = field(default_factory=dict)
    total_loss: float = 0.0


@dataclass(frozen=True)
class BothSides:
    """One tensor as each side gave it.

    Attributes:
        reference: The reference's values.
        target: The target's values.
        dtypes: Its dtypes on the reference and on the target.
        old: If it is a variable's new value, the old one.
    """

    reference: Array
    target: Array
    dtypes: tuple[str, str]
    old: Array | None = None

    def pair(self) -> TensorPair:
        """Return what is compared: the values, or a float variable's change."""
        if self.old is None or not all(dtype in HALF_SPACING for dtype in self.dtypes):
            return TensorPair(self.reference, self.target)
        dtype = max(self.dtypes, key=HALF_SPACING.__getitem__)
        variable = StoredVariable(rounded(self.old, self.dtypes[:1]), dtype)
        changes = self.change(self.reference, 0), self.change(self.target, 1)
        return TensorPair(*changes, variable=variable)

    def change(self, new: Array, side: int) -> Array:
        """Return the change from the old value as the reference (0) or the target (1) stores it."""
        assert self.old is not None
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(new - rounded(self.old, [self.dtypes[side]]))


class SharedCall:
    """One call whose results belong to several rows. It is run again only once for all of them.

    Attributes:
        wanted: The tensors that any of these rows may ask about.
        error: What the call raised on the target, if anything.
    """

    def __init__(self, passes: Passes, name: str, error: str | None = None) -> None:
        self.passes, self.name, self.error = passes, name, error
        self.wanted: set[Slot] = set()
        self._without: dict[str, SharedCall | None] = {}

    @functools.cached_property
    def whole(self) -> LayerRow:
        """Runs the call by itself."""
        return LayerRow(self.passes, self.name)

    @functools.cached_property
    def is_fed_nan(self) -> bool:
        """Whether any of its operands holds NaN or Inf."""
        return self.whole.replay.exact.has_nonfinite

    @functools.cached_property
    def rounded(self) -> Mapping[Slot, tuple[Array | None, Array]]:
        """`Row.rounded` for the wanted tensors."""
        return self.whole.rounded(sorted(self.wanted))

    @functools.cached_property
    def sensitivity(self) -> Arrays:
        """`Row.sensitivity` for the wanted tensors."""
        return self.whole.sensitivity(sorted(self.wanted))

    @functools.cached_property
    def knowing_nothing(self) -> Operands | None:
        """Its operands with the predictions of a model that knows nothing, if it takes any."""
        assert isinstance(self.passes, StepPasses)
        exact, values = self.whole.replay.exact, self.passes.undecided
        even = {s: np.full_like(x, values[s]) for s, x in exact.tensors.items() if s in values}
        return replace(exact, tensors={**exact.tensors, **even}) if even else None

    @functools.cached_property
    def usual_sizes(self) -> Mapping[Slot, float]:
        """The size of each wanted tensor for predictions that know nothing."""
        if self.knowing_nothing is None:
            return {}
        with as_rerun():
            found = self.whole.replay.run(self.passes.probe, self.knowing_nothing, [*self.wanted])
        return {slot: rms_of(values) for slot, values in found.items()}

    @functools.cached_property
    def in_float32(self) -> "SharedCall | None":
        """The same call with both sides in float32, or None if they would then be the same."""
        return self._like(wide) if (wide := self.passes.in_float32()) else None

    def without(self, shortcut: str) -> "SharedCall | None":
        """Return the same call with neither side able to take a shortcut, if it can be run so."""
        assert isinstance(self.passes, StepPasses)
        if shortcut not in self._without:
            self._without[shortcut] = None
            with contextlib.suppress(RerunFailed), as_rerun():
                passes = self.passes.without(shortcut)
                _ = passes.own
                self._without[shortcut] = self._like(passes)
        return self._without[shortcut]

    def _like(self, passes: Passes) -> "SharedCall":
        other = SharedCall(passes, self.name)
        other.wanted = self.wanted
        return other


class StepRow(Row):
    """A row of the training step. A variable is compared by its change, not by its new value.

    Args:
        call: The call that computes it.
        spec: Its tensors.
        layer: The outcome of that call's own row, if the call is a layer's.
    """

    def __init__(self, call: SharedCall, spec: RowSpec, layer: Outcome | None = None) -> None:
        self.name, self.kind, self.spec, self.call_name = spec.name, spec.kind, spec, call.name
        self.error, self._layer = call.error, layer
        self._call, self._passes = call, call.passes
        self.self_check = call.passes.target.self_check
        if self.error:
            return
        traces = self._passes.expected, self._passes.own
        if call.whole.error or call.whole.obstacle:
            self.obstacle = (layer is None and call.whole.obstacle) or "its layer is unchecked."
        elif any(self._recorded(trace, key) is None for key in spec.tensors for trace in traces):
            self.obstacle = "one side doesn't compute it, or does so inside a compiled loop."
            if self.kind == "update" and self._passes.reference.is_recorded:
                self.obstacle = (
                    "the recorded optimizer keeps other state. It is of another class, or only one "
                    "of the two scales the loss."
                )
        self.is_random = call.whole.is_random

    @property
    def passes(self) -> Passes:
        """Those that ran it."""
        return self._passes

    def layer_verdict(self) -> Verdict | None:
        return self._layer.verdict if self._layer else None

    @functools.cached_property
    def number_format(self) -> NumberFormat:
        passes = self._passes
        if self.kind not in ("update", "state"):
            return passes.number_format(self._call.name)
        # One optimizer may update weights of several dtypes.
        dtypes = [x for key in self.tensors() for x in self.dtypes(key)]
        if self.kind == "state":
            dtypes.append(passes.declared_format(self._call.name).name)
        sides = (passes.reference, passes.target) if "float32" in dtypes else ()
        return passes.real_format(self._call.name, coarsest(dtypes), sides)

    def dtypes(self, key: Slot) -> tuple[str, str]:
        """Return a tensor's dtypes on the reference and on the target."""
        calls = self._passes.expected.calls[key.row], self._passes.own.calls[key.row]
        first, second = ((x.writes if key.role == "state" else x.dtypes).get(key) for x in calls)
        return str(first or second), str(second or first)

    def tensors(self) -> list[Slot]:
        return list(self.spec.tensors)

    def describe(self, key: Slot) -> str:
        return self.spec.tensors[key]

    def both_sides(self, key: Slot) -> BothSides:
        """Return a tensor as arrays, which outlive the passes and the next training step."""
        passes, to_numpy = self._passes, self._passes.backend.to_numpy
        passes.memory.trim()
        reference, target = (self._recorded(trace, key) for trace in (passes.expected, passes.own))
        old = to_numpy(self.spec.old[key]) if key in self.spec.old else None
        return BothSides(to_numpy(reference), to_numpy(target), self.dtypes(key), old)

    def pair(self, key: Slot) -> TensorPair:
        return self.both_sides(key).pair()

    def is_fed_nan(self) -> bool:
        return self._layer is None and self._call.is_fed_nan

    def nan_weight(self) -> str | None:
        return self._passes.nan_weight if self._call.is_fed_nan else None

    def known_difference(self) -> str | None:
        return self._call.whole.known_difference()

    def expect_questions(self, keys: Sequence[Slot]) -> None:
        self._call.wanted.update(keys)

    def rerun(self, key: Slot) -> Array | None:
        # An update or a metric starts from a fresh copy, so only a loss can keep state of its own.
        return self._call.whole.rerun(key) if self.kind == "loss" else None

    def rounded(self, keys: Sequence[Slot]) -> dict[Slot, tuple[Array | None, Array]]:
        found = {key: self._call.rounded[key] for key in keys if key in self._call.rounded}
        for key, (before, after) in found.items():
            if key in self.spec.old and after.dtype.kind == "f":
                change = self.both_sides(key).change
                found[key] = None if before is None else change(before, 0), change(after, 1)
        return found

    def sensitivity(self, keys: Sequence[Slot], by_scale: bool = False) -> Arrays:
        return {key: self._call.sensitivity[key] for key in keys if key in self._call.sensitivity}

    def usual_size(self, key: Slot) -> float:
        if self.kind in ("loss", "metric"):
            return self._call.usual_sizes.get(key, 0.0)
        # A divergence is a small difference of large terms, of which 16 bits keep little.
        return self.spec.total_loss if self.number_format.is_narrow else 0.0

    def in_float32(self) -> list["StepRow"]:
        return [StepRow(wide, self.spec)] if (wide := self._call.in_float32) else []

    def settings(self) -> Mapping[str, float]:
        return self.spec.settings

    def shortcuts(self) -> Iterator[Shortcut]:
        sides = self._passes.reference.side, self._passes.target.side
        reference, target = (side.words.split("+") for side in sides)
        # A side's words go from its backend to its precision.
        names = _BACKENDS[reference[0]], _BACKENDS[target[0]]
        if reference[0] == target[0]:
            names = f"{names[0]} in {reference[-1]}", f"{names[1]} in {target[-1]}"
        for name in self.spec.shortcuts:
            if plain := self._call.without(name):
                yield Shortcut(name, StepRow(plain, replace(self.spec, shortcuts=())), names)

    def half_values(self, key: Slot) -> HalfValues:
        new = self._passes.backend.to_numpy(self._recorded(self._passes.expected, key))
        return HalfValues(outputs=[new] if self.kind == "state" else ())

    def first_nonfinite_op(self, key: Slot) -> str | None:
        is_own_call = self.kind in ("loss", "regularizer")
        return self._call.whole.first_nonfinite_op(key) if is_own_call else None

    def _recorded(self, trace: Trace, key: Slot) -> Tensor:
        """A side's value, or None. A variable that the side doesn't write keeps its old one."""
        is_unwritten = key.role == "state" and key not in trace.calls[key.row].writes
        return self.spec.old[key] if is_unwritten else trace.values.get(key)


class LossGradients(LayerGradients):
    """A loss term's gradient at the predictions or logits, or a regularizer's at its weight."""

    def __init__(
        self, rows: Mapping[str, StepRow], passes: Passes, name: str, edges: Edges, flow: Flow
    ) -> None:
        super().__init__(passes, name, edges, flow)
        self.forward, self._call = rows[name], SharedCall(passes, name)

    def output_pair(self, key: Slot) -> None:
        return None  # A loss of nearly 1 is no saturated activation.

    def usual_size(self, key: Slot) -> float:
        if (operands := self._call.knowing_nothing) is None:
            return 0.0
        found = self.gradients_of(self._passes.probe, operands, self.upstream)
        return rms_of(found[key]) if key in found else 0.0
