"""A device, an execution mode and a precision of the running backend."""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Plan, Tensor, Trace
from kerasdebug.capture.compiled import CompiledRuns, Result, Tensors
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
from kerasdebug.targets.hardware import processor_name
from kerasdebug.targets.precision import Recast, own_policy
from kerasdebug.version import __version__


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


class LocalTarget:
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
        details = [*others, *(["TF32"] if self.float32_format == "tf32" else [])]
        return Side(
            words=f"{backend.name}+{setup.device.removesuffix(':0')}+{setup.execution}+{precision}",
            detail=", ".join(details),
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

        def place(values: Tensors) -> dict[Any, Tensor]:
            return {key: backend.place(value, device) for key, value in values.items()}

        def watch(weights: Tensors, inputs: Tensors, feeds: Tensors) -> Result:
            watcher = Watcher(backend, subject.members, replace(plan, feeds=feeds))
            with (
                attributes_restored(subject.layers),
                recast.applied(subject.layers),
                stateless(backend, [(subject.variables[k], v) for k, v in weights.items()]),
            ):
                for entry in subject.entries:
                    watcher.run(entry, inputs)
            return watcher.calls, [watcher.values]

        with backend.on_device(device), backend.isolated(subject.layers):
            weights = place(subject.weights)
            for key in recast.variable_dtypes.keys() & weights.keys():
                weights[key] = keras.ops.cast(weights[key], recast.variable_dtypes[key])
            parts = (weights, place(subject.inputs), place(plan.feeds))
            if self.is_eager:
                calls, (values,) = watch(*parts)
            else:
                entries = tuple((entry.name, repr(entry.arguments)) for entry in subject.entries)
                depends_on = (entries, settings_of(subject.layers), plan.record)
                calls, (values,) = self._runs.call(watch, parts, self.setup.execution, depends_on)
        return Trace(calls, values)

    def _recast_for(self, subject: Subject) -> Recast:
        if self._recast is None:
            whole = replace(subject, layers=tuple(layers_of(self._model)))
            self._recast = Recast(self._backend, whole, self.setup.policies(whole.layers))
        return self._recast


def computing_layers(model: Any) -> list[Any]:
    """The layers whose policy matters: all but those that only wire others together."""
    wiring = (keras.layers.InputLayer, keras.Function, keras.Sequential)
    return [layer for layer in layers_of(model) if not isinstance(layer, wiring)]
