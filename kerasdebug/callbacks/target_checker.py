"""The checks of one target during one `fit`, on each device of this worker."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kerasdebug.capture import entries
from kerasdebug.capture.backend import load_backend
from kerasdebug.capture.calls import Tensor
from kerasdebug.capture.objective import objective_of_batch
from kerasdebug.checker.checker import Checker
from kerasdebug.checker.oom_retry import OutOfMemoryRetry, first_examples
from kerasdebug.checker.options import Options
from kerasdebug.checker.sides import ReferenceFailed, SideSpec, places_of
from kerasdebug.diff.records import LayerDiff
from kerasdebug.diff.report import Report
from kerasdebug.distributed.engine import Engine
from kerasdebug.errors import UsageError
from kerasdebug.targets.request import Request, training_defaults
from kerasdebug.targets.second_model import transplant

_SUBSTITUTED = "Training runs in float32: this is what mixed_float16 would do to it."


@dataclass(frozen=True)
class CheckSettings:
    """What a `DiffCallback`'s arguments say of every check.

    Attributes:
        is_bare: Whether neither a target nor a reference was given.
        has_data: Whether the batch is the user's own.
    """

    targets: tuple[Request, ...]
    reference: Request
    options: Options
    training: bool
    max_examples: int | None
    is_bare: bool
    has_data: bool

    def __deepcopy__(self, memo: dict[int, Any]) -> "CheckSettings":
        # A second model is never changed, and copying it would need every layer's config.
        return self


class DeviceChecker:
    """One target on one device.

    Attributes:
        device: The one whose share it checks, or None for the whole batch.
        batch: The last one that it was given.
        is_substitute: Whether training turned out to be the reference, so that another target
            took its place.
    """

    def __init__(
        self,
        recipe: CheckSettings,
        engine: Engine,
        model: Any,
        target: Request,
        device: str | None = None,
    ) -> None:
        self.device = device
        self.batch: Any = None
        self.failures_in_a_row = 0
        self.is_substitute = False
        self._recipe, self._engine, self._model = recipe, engine, model
        defaults = training_defaults(load_backend(), model)
        defaults = replace(defaults, device=device or defaults.device)
        self._places = places_of(load_backend(), recipe.reference, target, defaults, model)
        self._training, self._gradients = recipe.options.modes(
            recipe.training, not target.is_runtime
        )
        self._checker: Checker | None = None
        self.fitting = OutOfMemoryRetry()

    @property
    def is_the_reference(self) -> bool:
        return self._places[1].is_same_as(self._places[0], self._model)

    @property
    def place(self) -> str:
        """Where the target runs, among this worker's devices and engines."""
        setup = self._places[1].setup
        return setup.engine or setup.device

    def check(self, batch: Any, state: Mapping[int, Tensor]) -> Report:
        with self._engine.apart(self.device):
            batch = first_examples(batch, self._recipe.max_examples)
            report = self.fitting.check(functools.partial(self._check, state), batch)
        if self.is_substitute:
            report = replace(report, note=f"{report.note} {_SUBSTITUTED}".strip())
        return report

    def _check(self, state: Mapping[int, Tensor], batch: Any) -> Report:
        recipe, backend, model = self._recipe, load_backend(), self._model
        subject = entries.subject_of_batch(backend, model, batch, self._training, state)
        if recipe.reference.model is not None:
            subject = transplant(backend, subject, recipe.reference.model, True)
        objective = objective_of_batch(backend, model, batch, state) if self._gradients else None
        if self._checker is None:
            reference, target = self._places
            if recipe.is_bare and self.is_the_reference:
                target = SideSpec(replace(target.setup, precision="mixed_float16"))
                self.is_substitute = True
            self._checker = Checker(backend, subject, (reference, target), recipe.options, True)
        try:
            return self._checker.check(subject, objective)
        except ReferenceFailed as error:
            if not recipe.has_data:
                raise
            raise UsageError(f"data= doesn't fit. {error}") from error

    def close(self) -> None:
        if self._checker:
            self._checker.sides.close()


class TargetChecker:
    """A target that names no device has a track on each device that trains.

    Each checks its own share, so the reference does no more arithmetic than for one device.
    """

    def __init__(self, recipe: CheckSettings, engine: Engine, model: Any, target: Request) -> None:
        track = functools.partial(DeviceChecker, recipe, engine, model, target)
        is_open = not (target.words.device or target.words.backend or target.is_runtime)
        # TensorFlow lets a strategy name devices that aren't there.
        exist = set(engine.devices) <= set(load_backend().devices())
        devices = engine.devices if is_open and exist and len(engine.devices) > 1 else []
        self.tracks = [x for x in map(track, devices) if not x.is_the_reference] or [track()]
        self._everywhere: set[str] = set()
        self._cleared_on: dict[tuple[str, str], str] = {}

    def check(self, track: DeviceChecker, state: Mapping[int, Tensor]) -> Report:
        """A fault may come from a device or from its share, so a second device is asked once."""
        report = track.check(track.batch, state)
        if len(self.tracks) == 1 or not report.faults:
            return report
        names = {fault.name for fault in report.faults} - self._everywhere
        new = {name for name in names if (track.place, name) not in self._cleared_on}
        if new:
            suspects = {place for place, _ in self._cleared_on}
            others = (x for x in self.tracks if x is not track)
            second = min(others, key=lambda x: (x.place in suspects, x.failures_in_a_row))
            self._ask(second, track, new, state)
        layers = [self._blamed(x, track) if x.name in names else x for x in report.layers]
        return replace(report, layers=layers)

    def _ask(
        self,
        second: DeviceChecker,
        track: DeviceChecker,
        names: set[str],
        state: Mapping[int, Tensor],
    ) -> None:
        try:
            opinion = second.check(track.batch, state)
        except Exception:  # Its own check will tell of that, and the first one's fault stands.
            return
        self._everywhere |= names & {fault.name for fault in opinion.faults}
        cleared = names & {layer.name for layer in opinion.layers if layer.verdict == "ok"}
        self._cleared_on |= {(track.place, name): second.place for name in cleared}

    def _blamed(self, layer: LayerDiff, track: DeviceChecker) -> LayerDiff:
        if other := self._cleared_on.get((track.place, layer.name)):
            cause = (
                f"{other} gets the same examples right, so suspect {track.place} itself, and "
                f"train without it. There, {layer.cause}"
            )
        elif layer.name in self._everywhere:
            cause = f"{layer.cause} A second device does the same with these examples."
        else:
            return layer
        metrics = replace(getattr(layer, layer.phase), cause=cause)
        return replace(layer, **{str(layer.phase): metrics})
