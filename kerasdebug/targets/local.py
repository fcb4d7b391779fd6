"""A device, an execution mode and a precision of the running backend."""

import contextlib
import functools
import platform
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from kerasdebug.capture.backend import Backend, FlatFunction, dtype_of
from kerasdebug.capture.calls import Call, Plan, Slot, Tensor, Trace
from kerasdebug.capture.subject import (
    Subject,
    attributes_restored,
    layers_of,
    settings_of,
    stateless,
)
from kerasdebug.capture.watcher import Watcher
from kerasdebug.diff.records import Side
from kerasdebug.diff.render import count
from kerasdebug.targets.precision import Recast, own_policy
from kerasdebug.version import __version__

# Each batch shape needs up to four: the own, carried and untouched passes, and a reference's.
_KEPT_TRACES = 32


@dataclass(frozen=True)
class Setup:
    """How a model runs.

    Attributes:
        device: As the backend lists it.
        execution: An execution word of the backend.
        precision: The policy of every layer, or None to leave each its own.
        kept: The `id` of each layer that runs in float32 regardless.
    """

    device: str
    execution: str
    precision: str | None
    kept: frozenset[int] = frozenset()

    def policies(self, layers: Any) -> dict[int, str]:
        """The policy of each float layer, by `id`."""
        own = {id(layer): own_policy(layer) for layer in layers}
        return {
            key: "float32" if key in self.kept else self.precision or policy
            for key, policy in own.items()
            if policy
        }


@dataclass
class _Compiled:
    """A compiled pass, with what its watcher saw while it was traced."""

    function: FlatFunction | None = None
    calls: Mapping[str, Call] = field(default_factory=dict)
    positions: dict[Slot, int] = field(default_factory=dict)


class LocalTarget:
    """Runs the user's own model object, with borrowed policies and weights passed in."""

    def __init__(self, backend: Backend, model: Any, setup: Setup) -> None:
        self.setup = setup
        self._backend = backend
        self._model = model
        self._recast: Recast | None = None
        self._traces: dict[Any, _Compiled] = {}
        self._variants: dict[Setup, LocalTarget] = {setup: self}

    @functools.cached_property
    def side(self) -> Side:
        backend, setup = self._backend, self.setup
        tally = Counter(setup.policies(computing_layers(self._model)).values())
        # One 16-bit layer says more about a model than any number of float32 ones.
        ranked = sorted(tally, key=lambda name: (name == "float32", -tally[name]))
        precision = setup.precision or (ranked[0] if ranked else "float32")
        others = [
            f"{count(tally[name], 'layer')} in {name}" for name in ranked if name != precision
        ]
        details = [*others, *(["TF32"] if self.float32_format == "tf32" else [])]
        return Side(
            words=f"{backend.name}+{setup.device.removesuffix(':0')}+{setup.execution}+{precision}",
            detail=", ".join(details),
            hardware=backend.hardware(setup.device) or _processor(),
            versions={
                backend.name: backend.version(),
                "keras": keras.__version__,
                "kerasdebug": __version__,
            },
        )

    @property
    def is_eager(self) -> bool:
        return self.setup.execution == "eager"

    @functools.cached_property
    def float32_format(self) -> str:
        return "tf32" if self._backend.uses_tf32(self.setup.device) else "float32"

    def in_float32(self) -> "LocalTarget":
        policies = self.setup.policies(layers_of(self._model)).values()
        if not any(name.endswith("float16") for name in policies):
            return self
        return self._variant(replace(self.setup, precision="float32", kept=frozenset()))

    def in_eager(self) -> "LocalTarget":
        return self._variant(replace(self.setup, execution="eager"))

    def _variant(self, setup: Setup) -> "LocalTarget":
        if setup not in self._variants:
            self._variants[setup] = LocalTarget(self._backend, self._model, setup)
        return self._variants[setup]

    def explain(self, subject: Subject, row: str, operation: object) -> str | None:
        return None

    def first_nonfinite_op(self, subject: Subject, plan: Plan) -> str | None:
        eager = self.in_eager()
        eager._recast_for(subject)  # Rebuilding layers may overflow too.
        return self._backend.first_nonfinite_op(lambda: eager.run(subject, plan))

    def run(self, subject: Subject, plan: Plan) -> Trace:
        backend, device = self._backend, self.setup.device
        recast = self._recast_for(subject)

        def place(values: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
            return {key: backend.place(value, device) for key, value in values.items()}

        with backend.on_device(device), backend.isolated(subject.layers):
            weights, inputs, feeds = map(place, (subject.weights, subject.inputs, plan.feeds))
            for key in recast.variable_dtypes.keys() & weights.keys():
                weights[key] = keras.ops.cast(weights[key], recast.variable_dtypes[key])
            subject = replace(subject, weights=weights, inputs=inputs)
            plan = replace(plan, feeds=feeds)
            return self._watch(subject, plan) if self.is_eager else self._compiled(subject, plan)

    def _recast_for(self, subject: Subject) -> Recast:
        if self._recast is None:
            whole = replace(subject, layers=tuple(layers_of(self._model)))
            self._recast = Recast(self._backend, whole, self.setup.policies(whole.layers))
        return self._recast

    def _watch(self, subject: Subject, plan: Plan) -> Trace:
        watcher = Watcher(self._backend, subject.members, plan)
        with self._borrowed(subject):
            for entry in subject.entries:
                watcher.run(entry, subject.inputs)
        return Trace(watcher.calls, watcher.values)

    @contextlib.contextmanager
    def _borrowed(self, subject: Subject) -> Iterator[None]:
        values = [(subject.variables[key], value) for key, value in subject.weights.items()]
        with (
            attributes_restored(subject.layers),
            self._recast_for(subject).applied(subject.layers),
            stateless(self._backend, values),
        ):
            yield

    def _compiled(self, subject: Subject, plan: Plan) -> Trace:
        parts = (subject.weights, subject.inputs, plan.feeds)
        key = (
            tuple((entry.name, repr(entry.arguments)) for entry in subject.entries),
            tuple((k, tuple(v.shape), dtype_of(v)) for part in parts for k, v in part.items()),
            settings_of(subject.layers),
            plan.record,
        )
        compiled = self._traces.pop(key, None) or self._compile(subject, plan)
        assert compiled.function is not None
        outputs = compiled.function([value for part in parts for value in part.values()])
        self._traces[key] = compiled
        if len(self._traces) > _KEPT_TRACES:
            del self._traces[next(iter(self._traces))]
        return Trace(compiled.calls, {slot: outputs[at] for slot, at in compiled.positions.items()})

    def _compile(self, subject: Subject, plan: Plan) -> _Compiled:
        keys: list[list[Any]] = [
            list(part) for part in (subject.weights, subject.inputs, plan.feeds)
        ]
        # The function outlives this check, and must not keep its tensors alive.
        subject, plan = replace(subject, weights={}, inputs={}), replace(plan, feeds={})
        compiled = _Compiled()

        def flat_pass(tensors: list[Tensor]) -> list[Tensor]:
            rest = iter(tensors)
            weights, inputs, feeds = ({key: next(rest) for key in part} for part in keys)
            filled = replace(subject, weights=weights, inputs=inputs)
            trace = self._watch(filled, replace(plan, feeds=feeds))
            distinct = {id(value): value for value in trace.values.values()}
            order = {key: position for position, key in enumerate(distinct)}
            compiled.calls = trace.calls
            compiled.positions = {slot: order[id(value)] for slot, value in trace.values.items()}
            return list(distinct.values())

        compiled.function = self._backend.compile(flat_pass, self.setup.execution)
        return compiled


def computing_layers(model: Any) -> list[Any]:
    """The layers whose policy matters: all but those that only wire others together."""
    wiring = (keras.layers.InputLayer, keras.Function, keras.Sequential)
    return [layer for layer in layers_of(model) if not isinstance(layer, wiring)]


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as facts:
        for line in facts:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
