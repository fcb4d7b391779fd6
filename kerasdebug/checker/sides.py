"""Sets up the two sides of a comparison, and makes sure that they are what was asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kerasdebug.capture.backend import Backend, dtype_of
from kerasdebug.capture.calls import ROOT, Call, Plan, Trace
from kerasdebug.capture.entries import unfit_inputs
from kerasdebug.capture.subject import Subject, layers_of
from kerasdebug.checker.options import LayerFilter
from kerasdebug.diff.limits import FORMATS
from kerasdebug.errors import UsageError
from kerasdebug.targets.local import LocalTarget, Setup, computing_layers
from kerasdebug.targets.protocol import Target
from kerasdebug.targets.request import REFERENCE_DEFAULTS, Request
from kerasdebug.targets.second_model import SecondModel
from kerasdebug.targets.words import Words


@dataclass(frozen=True)
class Place:
    """One side before it has run: how, and which model if not the first."""

    setup: Setup
    model: Any = None

    def model_or(self, first: Any) -> Any:
        return first if self.model is None else self.model

    def is_same_as(self, other: "Place", model: Any) -> bool:
        """Whether both would run `model` in just the same way."""
        if self.model_or(model) is not other.model_or(model):
            return False
        layers = computing_layers(self.model_or(model))
        ours, theirs = (
            (setup.device, setup.execution, setup.policies(layers))
            for setup in (self.setup, other.setup)
        )
        return ours == theirs


@dataclass(frozen=True)
class Sides:
    """Both sides, and the reference in eager float32, on which rounding is studied."""

    reference: LocalTarget
    target: Target
    probe: LocalTarget


def places_of(
    backend: Backend, reference: Request, target: Request, target_defaults: Words, model: Any
) -> tuple[Place, Place]:
    """Where the reference and the target run. Beside another reference, `model` is the second."""
    second = target.model if target.model is not None or reference.model is None else model
    return (
        Place(reference.setup(backend, REFERENCE_DEFAULTS)),
        Place(target.setup(backend, target_defaults), second),
    )


def open_sides(
    backend: Backend,
    subject: Subject,
    places: tuple[Place, Place],
    keep_float32: LayerFilter | None,
    shares_weights: bool,
) -> Sides:
    """Set up the reference and the target, given in that order."""
    model = subject.model
    reference, target = places
    if keep_float32:
        first = LocalTarget(backend, model, reference.setup).in_eager()
        kept = _kept_layers(run_reference(first, subject).calls, keep_float32, model)
        reference, target = (replace(p, setup=replace(p.setup, kept=kept)) for p in places)
    ours = LocalTarget(backend, model, reference.setup)
    if reference.is_same_as(target, model):
        raise UsageError(
            f"The target and the reference are both {ours.side}, so there is nothing to compare. "
            "Choose another device, execution or precision, such as target='mixed_float16'."
        )
    other = target.model_or(model)
    local = LocalTarget(backend, other, target.setup)
    theirs = local if other is model else SecondModel(backend, other, local, ours, shares_weights)
    return Sides(ours, theirs, ours.in_float32().in_eager())


def run_reference(reference: Target, subject: Subject) -> Trace:
    """Record a whole pass. Inputs that the model doesn't take are the user's to mend."""
    try:
        return reference.run(subject, Plan())
    except UsageError:
        raise
    except Exception as error:
        raise ReferenceFailed(unfit_inputs(subject, error, f" on {reference.side}")) from error


class ReferenceFailed(UsageError):
    """The model doesn't run on the reference. During `fit`, that need not be the user's doing."""


def require_really_ran(backend: Backend, setup: Setup, trace: Trace, side: str) -> None:
    """A side whose device or dtype was ignored would show no difference, and prove nothing."""
    values = [value for slot, value in trace.values.items() if slot.role == "out"]
    floats = [value for value in values if dtype_of(value) in FORMATS]
    if floats and all(backend.device_of(value) != setup.device for value in floats):
        raise UsageError(
            f"The {side} didn't run on {setup.device}: {backend.name} put every layer on "
            f"{backend.device_of(floats[0])}."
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
            " JAX and torch compute in float64 only after keras.config.set_x64_mode('explicit_x64')"
            ", in the Keras versions that have it."
        )
        raise UsageError(
            f"The {side} didn't run in {wanted}: its layers gave {_float_outputs(telling[0])[0]}."
            + (switch if wanted == "float64" and backend.name != "tensorflow" else remedy)
        )


def _float_outputs(call: Call) -> list[str]:
    return [call.dtypes[slot] for slot in call.slots("out") if call.dtypes[slot] in FORMATS]


def _kept_layers(calls: Mapping[str, Call], keep: LayerFilter, model: Any) -> frozenset[int]:
    keep.require_matches(calls, model.name)
    kept = set()
    for name in keep.select(calls, model.name):
        call = calls[name]
        kept |= {id(model)} if name == ROOT else set(map(id, layers_of(call.operation)))
        # A Sequential around it would round its inputs first.
        while call.parent is not None and (call := calls[call.parent]).is_graph:
            kept.add(id(call.operation))
    return frozenset(kept)
