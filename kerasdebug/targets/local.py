"""A device, an execution mode and a precision of the running backend."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import keras

from kerasdebug.capture.backend import Backend, Mark, is_cpu
from kerasdebug.capture.calls import Call, Plan, StepOperation, Tensor, Trace
from kerasdebug.capture.compiled import CompiledRuns, Result, Tensors
from kerasdebug.capture.placement import Placement
from kerasdebug.capture.subject import (
    EntryCall,
    Subject,
    attributes_restored,
    layers_of,
    settings_of,
    stateless,
)
from kerasdebug.capture.taps import GradientTaps
from kerasdebug.capture.watcher import Watcher
from kerasdebug.diff.judging.arithmetic import PRODUCTS, Arithmetic, Product
from kerasdebug.diff.judging.limits import FORMATS
from kerasdebug.diff.records import Side
from kerasdebug.errors import UsageError
from kerasdebug.targets.hardware import processor_name
from kerasdebug.targets.precision import Recast, own_policy, variable_dtypes
from kerasdebug.targets.protocol import Target
from kerasdebug.text import count
from kerasdebug.version import __version__


@dataclass(frozen=True)
class Setup:
    """How a model runs.

    Attributes:
        device: As the backend lists it. Empty for another engine's default.
        execution: An execution word of the backend.
        precision: The policy of every layer, or None to leave each its own.
        kept: The `id` of each layer that runs in float32 regardless.
        engine: Another backend, a runtime word or a model file. Empty for the running backend.
        exact_products: Whether TF32 and its like are turned off, whatever the user has set.
    """

    device: str
    execution: str
    precision: str | None
    kept: frozenset[int] = frozenset()
    engine: str = ""
    exact_products: bool = False

    def policies(self, layers: Any) -> dict[int, str]:
        """The policy of each float layer, by `id`."""
        own = {id(layer): own_policy(layer) for layer in layers}
        return {
            key: "float32" if key in self.kept else self.precision or policy
            for key, policy in own.items()
            if policy
        }

    def in_float32(self, layers: Any, arithmetic: Arithmetic) -> "Setup":
        """The same without 16-bit layers or rounded products, given its own `arithmetic`."""
        exact = self if arithmetic.is_exact else replace(self, exact_products=True)
        if any(name.endswith("float16") for name in self.policies(layers).values()):
            return replace(exact, precision="float32", kept=frozenset())
        return exact


# The default reference, on which rounding is studied too.
PLAIN = Setup("cpu:0", "eager", "float32")


class LocalTarget(Target):
    """Runs the user's own model object, with borrowed policies and weights passed in."""

    def __init__(self, backend: Backend, model: Any, setup: Setup) -> None:
        self.setup = setup
        self._backend = backend
        self._model = model
        self._recast: Recast | None = None
        self._runs = CompiledRuns(backend)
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
        return Side(
            words=f"{backend.name}+{setup.device.removesuffix(':0')}+{setup.execution}+{precision}",
            detail=", ".join([*others, *self.arithmetic.labels]),
            hardware=backend.hardware(setup.device) or processor_name(),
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
    def arithmetic(self) -> Arithmetic:
        is_exact = self.setup.exact_products
        return Arithmetic() if is_exact else self._backend.arithmetic(self.setup.device)

    def variable_dtypes(self) -> dict[int, str]:
        layers = layers_of(self._model)
        return variable_dtypes(layers, self.setup.policies(layers))

    def in_float32(self) -> "LocalTarget":
        return self._variant(self.setup.in_float32(layers_of(self._model), self.arithmetic))

    def in_eager(self) -> "LocalTarget":
        return self._variant(replace(self.setup, execution="eager"))

    def _variant(self, setup: Setup) -> "LocalTarget":
        if setup not in self._variants:
            self._variants[setup] = LocalTarget(self._backend, self._model, setup)
        return self._variants[setup]

    def require_really_ran(self, trace: Trace, role: str) -> None:
        backend, setup = self._backend, self.setup
        if trace.devices and setup.device not in trace.devices:
            raise UsageError(
                f"The {role} didn't run on {setup.device}: {backend.name} put every layer on "
                f"{min(trace.devices)}."
            )
        if setup.precision is None:
            return
        wanted = setup.precision.removeprefix("mixed_")
        asked = [call for call in trace.calls.values() if call.compute_dtype == wanted]
        ran = [call for call in asked if not call.error and _float_outputs(call)]
        # A layer without weights may only hand on what Keras cast for it.
        telling = [call for call in ran if call.operation.weights and not call.is_graph] or ran
        if telling and not any(wanted in _float_outputs(call) for call in telling):
            remedy = " If they are meant to, leave the precision word out."
            switch = (
                " JAX and torch compute in float64 only after "
                "keras.config.set_x64_mode('explicit_x64'), in the Keras versions that have it."
            )
            raise UsageError(
                f"The {role} didn't run in {wanted}: its layers gave "
                f"{_float_outputs(telling[0])[0]}."
                + (switch if wanted == "float64" and backend.name != "tensorflow" else remedy)
            )

    def first_nonfinite_op(self, subject: Subject, plan: Plan) -> str | None:
        eager = self.in_eager()
        eager._recast_for(subject)  # Rebuilding layers may overflow too.
        return self._backend.first_nonfinite_op(lambda: eager.run(subject, plan))

    def products_in(self, subject: Subject, plan: Plan) -> frozenset[Product]:
        eager = self.in_eager()
        eager._recast_for(subject)
        try:
            return frozenset(self._backend.products_in(lambda: eager.run(subject, plan)))
        except Exception:  # It may not run alone, or JAX may be unable to trace it.
            return PRODUCTS

    def run(self, subject: Subject, plan: Plan) -> Trace:
        backend, device = self._backend, self.setup.device
        recast, pull = self._recast_for(subject), plan.pull
        if pull:
            plan = replace(plan, record=frozenset())
        placement = Placement(backend, device, self.is_eager)
        eager_placement = placement if self.is_eager and backend.accelerator else None
        saves_memory = self.is_eager and not is_cpu(device)

        def place(values: Tensors) -> Tensors:
            on_demand = placement.on_demand(values)
            return on_demand if saves_memory else dict(on_demand)

        def weight(key: int) -> Tensor | None:
            if key not in subject.weights:
                return None
            value, dtype = (
                backend.place(subject.weights[key], device),
                recast.variable_dtypes.get(key),
            )
            return keras.ops.cast(value, dtype) if dtype else value

        def watch(weights: Tensors, inputs: Tensors, feeds: Tensors, seeds: Tensors) -> Result:
            watchers = []

            def run(mark: Mark | None) -> list[tuple[Tensor, Tensor]]:
                values = [(subject.variables[key], value) for key, value in weights.items()]
                with (
                    attributes_restored(subject.layers),
                    recast.applied(subject.layers),
                    backend.without_remat(),
                    backend.confined(device, self.setup.execution, subject.layers),
                    stateless(backend, values, weight) as scope,
                ):
                    taps = None
                    if pull and mark:
                        taps = GradientTaps(backend, replace(pull, seeds=seeds), mark, scope)
                    fed = replace(plan, feeds=feeds)
                    watcher = Watcher(
                        backend, subject.members, fed, taps, subject.generators_of, eager_placement
                    )
                    watchers.append(watcher)
                    for entry in subject.entries:
                        watcher.run(entry, inputs)
                return taps.ends if taps else []

            if pull:
                gradients = backend.pull_back(run, pull.shapes)
                return watchers[0].calls, [gradients]
            run(None)
            return watchers[0].calls, [watchers[0].values]

        with self._running(subject):
            # One row's pass must not cost as much as the model is large. But a trace would keep
            # for good any value that it is not given.
            keys = subject.own_weights() if self.is_eager else subject.weights
            weights = {} if saves_memory else {key: weight(key) for key in keys}
            seeds = place(pull.seeds if pull else {})
            parts = (weights, place(subject.inputs), place(plan.feeds), seeds)
            if self.is_eager:
                calls, (values,) = watch(*parts)
            else:
                entries = tuple(map(_signature, subject.entries))
                pulled = pull and (frozenset(pull.shapes), pull.cut_at, pull.crosses_feeds)
                settings = settings_of(subject.layers)
                watched = plan.is_watched, plan.record, pulled, plan.source_files is None
                depends_on = (entries, settings, subject.draw_seed, watched)
                calls, (values,) = self._runs.call(watch, parts, self.setup.execution, depends_on)
        if pull or not eager_placement:
            values = placement.all_finished(values)
        return Trace(calls, values, devices=placement.seen)

    @contextlib.contextmanager
    def _running(self, subject: Subject) -> Iterator[None]:
        backend, setup = self._backend, self.setup
        # A switch that is meant for training must not round the reference.
        is_plain_float32 = is_cpu(setup.device) and setup.precision == "float32"
        is_exact = setup.exact_products or is_plain_float32
        with (
            backend.on_device(setup.device),
            backend.exact_products(setup.device) if is_exact else contextlib.nullcontext(),
            backend.isolated(subject.layers),
        ):
            yield

    def _recast_for(self, subject: Subject) -> Recast:
        if self._recast is None:
            whole = replace(subject, layers=tuple(layers_of(self._model)))
            self._recast = Recast(self._backend, whole, self.setup.policies(whole.layers))
        return self._recast


def _signature(entry: EntryCall) -> tuple[str, ...]:
    """What a compiled pass depends on in an entry, besides its tensors' shapes and dtypes."""
    settings = entry.operation.settings if isinstance(entry.operation, StepOperation) else ""
    return entry.name, repr(entry.arguments), repr(entry.dtypes), settings


def _float_outputs(call: Call) -> list[str]:
    return [call.dtypes[slot] for slot in call.slots("out") if call.dtypes[slot] in FORMATS]


def computing_layers(model: Any) -> list[Any]:
    """The layers whose policy matters: all but those that only wire others together."""
    wiring = (keras.layers.InputLayer, keras.Function, keras.Sequential)
    return [layer for layer in layers_of(model) if not isinstance(layer, wiring)]
