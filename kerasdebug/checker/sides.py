"""Sets up the two sides of a comparison, and makes sure that they are what was asked for."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import ROOT, Call, Plan, Trace
from kerasdebug.capture.entries import unfit_inputs
from kerasdebug.capture.subject import Subject, layers_of
from kerasdebug.checker.options import LayerFilter
from kerasdebug.errors import UsageError
from kerasdebug.targets.local import LocalTarget, Setup, computing_layers
from kerasdebug.targets.protocol import Target, ends_the_check
from kerasdebug.targets.request import REFERENCE_DEFAULTS, Request
from kerasdebug.targets.second_model import SecondModel
from kerasdebug.targets.words import BACKENDS, Words
from kerasdebug.targets.worker.draws import with_portable_draws


@dataclass(frozen=True)
class SideSpec:
    """One side before it has run: how, and which model if not the first."""

    setup: Setup
    model: Any = None

    def model_or(self, first: Any) -> Any:
        return first if self.model is None else self.model

    def is_same_as(self, other: "SideSpec", model: Any) -> bool:
        """Whether both would run `model` in just the same way."""
        if self.model_or(model) is not other.model_or(model):
            return False
        layers = computing_layers(self.model_or(model))
        ours, theirs = (
            (setup.engine, setup.device, setup.execution, setup.policies(layers))
            for setup in (self.setup, other.setup)
        )
        return ours == theirs


@dataclass(frozen=True)
class Sides:
    """Both sides, and the reference in eager float32, on which rounding is studied."""

    reference: Target
    target: Target
    probe: LocalTarget

    def close(self) -> None:
        self.reference.close()
        self.target.close()


def places_of(
    backend: Backend, reference: Request, target: Request, target_defaults: Words, model: Any
) -> tuple[SideSpec, SideSpec]:
    """Where the reference and the target run. Beside another reference, `model` is the second."""
    if reference.is_runtime:
        raise UsageError(
            "A runtime can't be the reference, since its layers can't be run one by one. Make it "
            "the target."
        )
    second = target.model if target.model is not None or reference.model is None else model
    return (
        SideSpec(reference.setup(backend, REFERENCE_DEFAULTS)),
        SideSpec(target.setup(backend, target_defaults), second),
    )


def open_sides(
    backend: Backend,
    subject: Subject,
    places: tuple[SideSpec, SideSpec],
    keep_float32: LayerFilter | None,
    shares_weights: bool,
) -> Sides:
    """Set up the reference and the target, given in that order."""
    model = subject.model
    reference, target = places
    home = Setup("cpu:0", "eager", "float32") if reference.setup.engine else reference.setup
    if keep_float32:
        first = LocalTarget(backend, model, home).in_eager()
        kept = _kept_layers(run_reference(first, subject).calls, keep_float32, model)
        reference, target = (replace(p, setup=replace(p.setup, kept=kept)) for p in places)
    has_worker = any(place.setup.engine in BACKENDS for place in places)
    if has_worker:
        backend = with_portable_draws(backend)
    local = LocalTarget(backend, model, home if reference.setup.engine else reference.setup)
    probe = local.in_float32().in_eager()
    other = target.model_or(model)
    if target.setup.engine and other is not model:
        raise UsageError(
            f"A second model can't be compared with {target.setup.engine}. Compare each model "
            "with it by itself."
        )
    with contextlib.ExitStack() as undo:
        ours: Target = local
        if reference.setup.engine:
            ours = _elsewhere(backend, model, reference.setup, probe)
            undo.callback(ours.close)
        theirs: Target = (place := LocalTarget(backend, other, target.setup))
        if target.setup.engine:
            theirs = _elsewhere(backend, model, target.setup, probe)
            undo.callback(theirs.close)
        elif other is not model:
            theirs = SecondModel(backend, other, place, local, shares_weights)
        # Only a worker knows its default device, and whether it has the one that was asked for.
        if ours.side == theirs.side if has_worker else reference.is_same_as(target, model):
            raise UsageError(
                f"The target and the reference are both {ours.side}, so there is nothing to "
                "compare. Choose another device, execution or precision, such as "
                "target='mixed_float16'."
            )
        undo.pop_all()
    return Sides(ours, theirs, probe)


def _elsewhere(backend: Backend, model: Any, setup: Setup, probe: LocalTarget) -> Target:
    """A side outside the running backend. `probe` shows it the model's rows."""
    if setup.engine in BACKENDS:
        from kerasdebug.targets.worker.target import WorkerTarget

        return WorkerTarget(backend, model, setup, probe)
    from kerasdebug.targets.runtimes.target import RuntimeTarget

    return RuntimeTarget(backend, model, setup.engine, probe)


def run_reference(reference: Target, subject: Subject) -> Trace:
    """Record a whole pass. Inputs that the model doesn't take are the user's to mend."""
    try:
        return reference.run(subject, Plan())
    except Exception as error:
        if isinstance(error, UsageError) or ends_the_check(error):
            raise
        raise ReferenceFailed(unfit_inputs(subject, error, f" on {reference.side}")) from error


class ReferenceFailed(UsageError):
    """The model doesn't run on the reference. During `fit`, that need not be the user's doing."""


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
