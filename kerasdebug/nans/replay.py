"""Trains the steps on a tape again, without a trace on the model, until one goes wrong."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Call, Slot, Tensor
from kerasdebug.capture.dry_step import DryStep, StepRecord
from kerasdebug.capture.subject import layers_of
from kerasdebug.capture.updates import Journal
from kerasdebug.distributed.engine import Engine
from kerasdebug.nans.data import mended
from kerasdebug.nans.diagnosis import StepDiagnosis
from kerasdebug.nans.origin import NanOrigin, bad_weight
from kerasdebug.nans.recent_steps import RecentSteps, value_of
from kerasdebug.summaries.models import optimizers_of
from kerasdebug.summaries.tensors import as_array

# Keras starts at 2^15 and halves at each overflow. What overflows down here is no matter of scale.
LEAST_LOSS_SCALE = 2.0**-8


@dataclass(frozen=True)
class FirstBadStep:
    """The first step that went wrong in a replay.

    Attributes:
        peak: The largest magnitude among the weights that it started from.
        is_exact: Whether those were the real step's weights.
    """

    step: int
    origin: NanOrigin
    peak: float
    is_exact: bool


class TrainingReplay:
    """Starts from the tape's checkpoint, or else from the weights as they are now.

    Attributes:
        losses: The largest term at each step of the last run.
    """

    def __init__(
        self,
        backend: Backend,
        engine: Engine,
        model: Any,
        tape: RecentSteps,
        now: Mapping[int, Tensor],
    ) -> None:
        self._backend, self._engine, self._model, self._tape = backend, engine, model, tape
        self.losses: list[float] = []
        self._variables = {id(v): v for v in tape.variables()}
        self._state = (
            {}
            if backend.is_stateful
            else {k: v.value for k, v in self._variables.items() if k not in now} | dict(now)
        )
        # One replica's update, without the others' gradients, would not be the real one.
        is_distributed = getattr(model, "_distribute_strategy", None) is not None
        self._advances = tape.is_whole and not is_distributed
        self._dry_step = DryStep(backend, model, _all_slots, True, updates=not is_distributed)

    def run(self, change: Callable[[Any], Any] = lambda batch: batch) -> FirstBadStep | None:
        """Train on each batch as `change` leaves it."""
        journal = Journal(self._backend)
        with journal.undone():
            if self._backend.is_stateful:
                journal.keep(self._variables.values())
            self._set(self._starting_values())
            return self._search(change)

    def _search(self, change: Callable[[Any], Any]) -> FirstBadStep | None:
        skipping_since, self.losses = None, []
        for step, batch, chance in self._steps():
            scene = self._scene(batch := change(batch), chance)
            record, origin = scene.record, scene.before_backward()
            terms = (abs(float(as_array(x))) for x in record.losses.values())
            self.losses.append(max(terms, default=0.0))
            if origin is not None and origin.kind == "nan_labels":
                # A loss may leave out missing labels. They are to blame if all is well without.
                other = self._scene(mended(batch, "labels"), chance)
                if other.bad_terms or other.bad_gradients:
                    scene, origin = other, other.before_backward()
            scale = min((float(as_array(x)) for x in record.scales.values()), default=None)
            if origin is None and scene.bad_gradients:
                skipping_since = step if skipping_since is None else skipping_since
                if scale is None:
                    origin = scene.in_backward()
                elif scale < LEAST_LOSS_SCALE:
                    origin, step = _endless(scene.in_backward(), scale), skipping_since
            elif origin is None:
                skipping_since, origin = None, self._in_update(record)
            if origin is not None:
                peak = peak_of(self._model, self._state)
                return FirstBadStep(step, origin, peak, self._advances or step == self._tape.start)
            if self._advances:
                self._set(record.after)
        return None

    def _steps(self) -> Iterator[tuple[int, Any, Any]]:
        for kept in self._tape.calls:
            self._set(kept.rates)
            for step, batch in enumerate(kept.batches(), kept.step):
                with self._backend.isolated(layers_of(self._model)):
                    yield step, batch, kept.chance

    def _scene(self, batch: Any, chance: Any) -> StepDiagnosis:
        self._backend.set_chance(chance)
        record = self._dry_step.run(batch, self._state)
        return StepDiagnosis(self._backend, self._engine, self._model, batch, self._state, record)

    def _in_update(self, record: StepRecord) -> NanOrigin | None:
        spoilt = self._tape.spoilt({**self._state, **record.after})
        if not spoilt:
            return None
        layer, tag = bad_weight(self._model, spoilt[0])
        if spoilt[0].trainable:
            rates = " and ".join(f"{float(as_array(x)):.3g}" for x in record.rates.values())
            evidence = (
                f"The NaN began in the update, which turns {tag} into NaN or Inf from finite "
                f"gradients, at a learning rate of {rates}."
            )
            advice = (
                "Check the learning rate, its schedule, the optimizer's epsilon and constraints."
            )
            return NanOrigin("nan_update", layer, evidence, advice)
        evidence = (
            f"The NaN began in the update that {layer} makes to {tag}, which turns NaN or Inf."
        )
        return NanOrigin("nan_update", layer, evidence, "Check the size of that layer's inputs.")

    def _starting_values(self) -> Mapping[int, Any]:
        values = self._tape.checkpoint
        for optimizer in optimizers_of(self._model) if values and self._backend.is_stateful else ():
            # The first step may have built it. A twin knows what its slots started from.
            if any(id(v) not in values for v in optimizer.variables):
                twin = type(optimizer).from_config(optimizer.get_config())
                twin.build(getattr(optimizer, "inner_optimizer", optimizer)._trainable_variables)
                pairs = zip(optimizer.variables, twin.variables, strict=True)
                values = {id(v): as_array(fresh) for v, fresh in pairs} | values
        return values

    def _set(self, values: Mapping[int, Any]) -> None:
        for key in values.keys() & self._variables.keys():
            variable = self._variables[key]
            value = keras.ops.convert_to_tensor(values[key], variable.dtype)
            if self._backend.is_stateful:
                variable.assign(value)
            else:
                self._state[key] = value


def peak_of(model: Any, state: Mapping[int, Tensor]) -> float:
    """The largest magnitude among the trainable weights."""
    weights = (value_of(v, state) for v in model.trainable_weights)
    return max((float(np.abs(x).max(initial=0)) for x in weights), default=0.0)


def _all_slots(calls: Mapping[str, Call]) -> set[Slot]:
    return {slot for call in calls.values() for slot in call.dtypes if slot.role != "draw"}


def _endless(origin: NanOrigin, scale: float) -> NanOrigin:
    evidence = f"Loss scaling skips step after step, even at a scale of {scale:.2g}."
    return replace(origin, kind="loss_scale", evidence=f"{evidence} {origin.evidence}")
