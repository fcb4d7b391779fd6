"""Sets up the two sides of a comparison, and makes sure that they are what was asked for."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import ROOT, Call, Plan, Trace
from kerasdebug.capture.entries import unfit_inputs
from kerasdebug.capture.subject import Subject, layers_of, members_of
from kerasdebug.checker.options import LayerFilter
from kerasdebug.checker.products import ProductFinder
from kerasdebug.diff.judging.questions import SelfCheck
from kerasdebug.errors import UsageError, brief
from kerasdebug.other_libraries import other_library_of
from kerasdebug.targets.again import SecondRun
from kerasdebug.targets.local import PLAIN, LocalTarget, Setup, computing_layers
from kerasdebug.targets.protocol import Target, ends_the_check
from kerasdebug.targets.request import REFERENCE_DEFAULTS, Request
from kerasdebug.targets.second_model import SecondModel, observe
from kerasdebug.targets.single import OneAtATime
from kerasdebug.targets.words import BACKENDS, Words
from kerasdebug.targets.worker.draws import with_portable_draws


@dataclass(frozen=True)
class SideSpec:
    """One side before it has run. `Request` describes the other attributes.

    Attributes:
        recorded: For a reference that is a recording, that side itself.
        exports_again: For a runtime word, whether a fault is tried again on a float32 export.
    """

    setup: Setup
    model: Any = None
    self_check: SelfCheck | None = None
    original: Any = None
    recorded: Target | None = None
    exports_again: bool = True

    def model_or(self, first: Any) -> Any:
        """Return its own model, or else the first one."""
        return first if self.model is None else self.model

    def is_same_as(self, other: "SideSpec", model: Any) -> bool:
        """Return whether both would run `model` in just the same way."""
        is_other_model = self.model_or(model) is not other.model_or(model)
        if is_other_model or (self.self_check, self.recorded) != (other.self_check, other.recorded):
            return False
        layers = computing_layers(self.model_or(model))
        mine, others = (
            (setup.engine, setup.device, setup.execution, setup.policies(layers))
            for setup in (self.setup, other.setup)
        )
        return mine == others


@dataclass(frozen=True)
class Sides:
    """Both sides, and the reference in eager float32, on which rounding is studied.

    Attributes:
        overrides_dtypes: Whether a precision word puts every layer of a side in 16 bits.
        products: Knows which rows multiply matrices, from one check to the next.
    """

    reference: Target
    target: Target
    probe: Target
    overrides_dtypes: bool = False
    products: ProductFinder = field(default_factory=ProductFinder)

    def close(self) -> None:
        self.reference.close()
        self.target.close()


def places_of(
    backend: Backend, reference: Request, target: Request, target_defaults: Words, model: Any
) -> tuple[SideSpec, SideSpec]:
    """Return how the reference and the target run.

    If the reference is a model of its own, then `model` is the target.
    """
    if reference.is_runtime:
        raise UsageError(
            f"{_runtime_name(reference)} can't be the reference, since its layers can't be run one "
            "by one. Make it the target."
        )
    if word := reference.words.self_check:
        raise UsageError(f"{word!r} can't be the reference. Pass target={word!r} by itself.")
    if word := target.words.self_check:
        if reference.model is not None or reference.words != Words():
            raise UsageError(
                f"target={word!r} compares the model with itself, so leave reference= out. Words "
                f"that are joined to it, as in '{word}+cpu+float32', apply to both sides."
            )
        setup = target.setup(backend, replace(target_defaults, execution="eager"))
        return SideSpec(setup), SideSpec(setup, self_check=word)
    second = target.model if target.model is not None or reference.model is None else model
    return (
        SideSpec(reference.setup(backend, REFERENCE_DEFAULTS)),
        SideSpec(target.setup(backend, target_defaults), second, original=target.original),
    )


def open_sides(
    backend: Backend,
    subject: Subject,
    places: tuple[SideSpec, SideSpec],
    keep_float32: LayerFilter | None,
    shares_weights: bool,
) -> Sides:
    """Return the sides, ready to run. `places` has the reference's first, then the target's."""
    model = subject.model
    reference, target = places
    home = PLAIN if reference.setup.engine else reference.setup
    if keep_float32:
        first = LocalTarget(backend, model, home).in_eager()
        kept = kept_layers(run_reference(first, subject).calls, keep_float32, model)
        reference, target = (replace(p, setup=replace(p.setup, kept=kept)) for p in places)
    has_worker = any(p.setup.engine in BACKENDS or p.self_check == "reloaded" for p in places)
    if has_worker or reference.recorded:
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
        first_side: Target = reference.recorded or local
        if reference.setup.engine:
            first_side = _elsewhere(backend, subject, reference, probe)
            undo.callback(first_side.close)
        second_side: Target = (place := LocalTarget(backend, other, target.setup))
        if target.original is not None:
            second_side = _original(backend, model, target.original, probe)
        elif target.setup.engine:
            second_side = _elsewhere(backend, subject, target, probe)
            undo.callback(second_side.close)
        elif target.self_check:
            second_side = _itself(backend, subject, target.self_check, local)
            undo.callback(second_side.close)
        elif other is not model:
            first_model = functools.partial(observe, backend, local)
            second_side = SecondModel(backend, other, place, first_model, shares_weights)
        # Only a worker knows its default device, and whether it has the one that was asked for.
        if (
            first_side.side == second_side.side
            if has_worker
            else reference.is_same_as(target, model)
        ):
            raise SameSides(
                f"The target and the reference are both {first_side.side}, so there is nothing to "
                "compare. Choose another device, execution or precision, such as "
                "target='mixed_float16'."
            )
        undo.pop_all()
    words = (place.setup.precision or "" for place in places)
    return Sides(first_side, second_side, probe, any(word.endswith("float16") for word in words))


def _runtime_name(request: Request) -> str:
    library = other_library_of(request.original)
    return f"A {library} model" if library else "A runtime"


def _original(backend: Backend, model: Any, original: Any, probe: LocalTarget) -> Target:
    """The model of another library that `model` was ported from."""
    if other_library_of(original) == "Keras 2":
        from kerasdebug.targets.recorded.keras2_target import Keras2Target

        return Keras2Target(backend, original, probe)
    from kerasdebug.targets.pytorch.target import ModuleTarget

    return ModuleTarget(backend, model, original, probe)


def _itself(backend: Backend, subject: Subject, word: SelfCheck, place: LocalTarget) -> Target:
    """The model in the reference's own place, but for what the word names."""
    if word == "reloaded":
        from kerasdebug.targets.worker.reloaded import ReloadedTarget

        return ReloadedTarget(backend, subject, place)
    return (OneAtATime if word == "single" else SecondRun)(backend, place)


def _elsewhere(backend: Backend, subject: Subject, place: SideSpec, probe: LocalTarget) -> Target:
    """A side outside the running backend. `probe` shows it the model's rows."""
    setup = place.setup
    if setup.engine in BACKENDS:
        from kerasdebug.targets.worker.target import WorkerTarget

        return WorkerTarget(backend, subject, setup, probe)
    from kerasdebug.targets.runtimes.target import RuntimeTarget

    # What is exported on a GPU may hold cuDNN's operations, which no runtime has.
    on_cpu = probe if probe.is_on_cpu else LocalTarget(backend, subject.model, PLAIN)
    return RuntimeTarget(
        backend, subject.model, setup.engine, on_cpu, setup.kept, place.exports_again
    )


class SameSides(UsageError):
    """The target would run the model just as the reference does."""


class ReferenceFailed(UsageError):
    """The model doesn't run on the reference. During `fit`, that need not be the user's doing."""


class TargetFailed(Exception):
    """The model as a whole doesn't run on the target."""


def run_reference(reference: Target, subject: Subject) -> Trace:
    """Return a whole pass. Inputs that the model doesn't take are the user's to mend."""
    try:
        return reference.run(subject, Plan())
    except Exception as error:
        if not _is_the_models(error, reference, subject):
            raise
        raise ReferenceFailed(unfit_inputs(subject, error, f" on {reference.side}")) from error


@contextlib.contextmanager
def running_on(target: Target, subject: Subject) -> Iterator[None]:
    """Raise `TargetFailed` for an error that the model itself causes in a pass on the target."""
    try:
        yield
    except Exception as error:
        if not _is_the_models(error, target, subject):
            raise
        raise TargetFailed(f"The model doesn't run on {target.side} ({brief(error)}).") from error


def _is_the_models(error: Exception, side: Target, subject: Subject) -> bool:
    """If the model runs when nothing watches it, the error is a bug in kerasdebug."""
    if isinstance(error, UsageError) or ends_the_check(error):
        return False
    if not isinstance(side, LocalTarget):
        return True
    try:
        side.run(subject, Plan(frozenset(), is_watched=False))
    except Exception:
        return True
    return False


def kept_layers(calls: Mapping[str, Call], keep: LayerFilter, model: Any) -> frozenset[int]:
    """Return the `id` of each layer and plain operation that `keep` leaves in float32."""
    keep.require_matches(calls, model.name)
    kept = set()
    for name in keep.select(calls, model.name):
        call = calls[name]
        inside = () if name == ROOT else members_of(tuple(layers_of(call.operation)))
        kept |= {id(model if name == ROOT else call.operation), *inside}
        # A Sequential around it would round its inputs first.
        while call.parent is not None and (call := calls[call.parent]).is_graph:
            kept.add(id(call.operation))
    return frozenset(kept)
