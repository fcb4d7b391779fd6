"""Notices a run's first NaN at any step, and says where it began."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from kerasdebug.capture.backend import Backend, Glimpse
from kerasdebug.capture.calls import Tensor
from kerasdebug.distributed.engine import Engine
from kerasdebug.errors import brief
from kerasdebug.nans.data import PARTS, bad_data, is_outlier, mended
from kerasdebug.nans.origin import NanOrigin, bad_weight
from kerasdebug.nans.recent_steps import RecentSteps, SavedCall, value_of
from kerasdebug.nans.replay import LEAST_LOSS_SCALE, FirstBadStep, TrainingReplay, peak_of
from kerasdebug.stats.findings import Finding
from kerasdebug.summaries.models import optimizers_of

_BLOWN_UP = 1e3
# A loss that grows so many times in a replay without the outlier has another cause.
_RISEN = 10
_IN_DATA = ("nan_input", "nan_labels")
_LOWER_RATE = "Divide the learning rate by 10 or 100, clip the gradients, and scale the inputs."
_EMPTY_SHARE = (
    "A short last batch may leave a replica no example, which BatchNormalization turns into NaN: "
    "batch with drop_remainder=True."
)
# What each reason to look shows for certain. The others may turn out to be harmless.
_HARM = {"loss": "The loss turned NaN or Inf", "weights": "A weight holds NaN or Inf"}


class NanDetector:
    """Follows one `fit` until it has found a NaN.

    Attributes:
        tape: What it keeps for a replay.
        is_done: Whether it has found one, and so keeps nothing more.
    """

    def __init__(self, backend: Backend, engine: Engine, model: Any, max_bytes: int | None) -> None:
        self.tape = RecentSteps(backend, model, max_bytes)
        self.is_done = False
        self._backend, self._engine, self._model = backend, engine, model
        self._reasons: set[str] = set()
        self._harmless: set[str] = set()
        # The parts of a batch with NaN or Inf: at the last look, and those that do no harm.
        self._missing: set[str] = set()
        self._handled: set[str] = set()
        self._losses: list[tuple[int, float]] = []  # The first and the latest finite one.
        self._first_peak: float | None = None
        self._least_scale = LEAST_LOSS_SCALE
        self._at_start: Finding | None = None
        self._rates: dict[int, Any] = {}

    @property
    def is_alarmed(self) -> bool:
        return bool(self._reasons)

    def suspect(self, reason: str) -> None:
        """Have the next `investigate` look into the "loss", "weights", "gradients" or "input"."""
        if reason not in self._harmless and not self.is_done:
            self._reasons.add(reason)

    def before_step(self, step: int, batch: Any, state: Mapping[int, Tensor]) -> None:
        """Take a checkpoint, unless the old one is about to be needed."""
        if self._first_peak is None:
            self._first_peak = peak_of(self._model, state)
            if spoilt := self.tape.spoilt(state):
                layer, tag = bad_weight(self._model, spoilt[0])
                evidence = f"The NaN began in a weight: {tag} holds NaN or Inf before any training."
                advice = "Check its initializer, or the checkpoint that it was loaded from."
                if step:
                    evidence = f"The NaN began before this fit: {tag} already holds NaN or Inf."
                    advice = "Build the model anew, or load weights from before the NaN."
                self._at_start = Finding("nan_weight", layer, step, evidence, advice)
        self.check_scale(state)
        if self._at_start or (not self._reasons and not self.tape.renew(step, batch, state)):
            self.suspect("weights")
        if not self._reasons:
            self._handled |= self._missing  # The weights have come through them.
            self._missing = {part for part in PARTS if bad_data(batch, part)}
            if "input" in self._missing:
                self.suspect("input")

    def check_scale(self, state: Mapping[int, Tensor]) -> None:
        for optimizer in optimizers_of(self._model):
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) and optimizer.built:
                scale = float(value_of(optimizer.dynamic_scale, state))
                if scale < self._least_scale:
                    # A huge loss may need so small a scale. Look again only if it falls on.
                    self._least_scale = scale * LEAST_LOSS_SCALE
                    self._reasons.add("scale")

    def note_rates(self, state: Mapping[int, Tensor]) -> None:
        """Keep the learning rates with the next step, since a callback may have set them."""
        variables = (v for x in optimizers_of(self._model) for v in getattr(x, "variables", ()))
        rates = (v for v in variables if v.name == "learning_rate")
        self._rates = {id(v): np.array(value_of(v, state)) for v in rates}

    def after_step(self, step: int, glimpse: Glimpse, batches: Sequence[Any], loss: float) -> None:
        """Runs at every step."""
        rates, self._rates = self._rates, {}
        unpack = functools.partial(self._backend.batches_in, self._model, glimpse.items)
        kept = SavedCall(step, batches.__iter__ if batches else unpack, glimpse.chance, rates)
        self.tape.add(kept if batches or glimpse.items else None)
        if math.isfinite(loss):
            self._losses[1:] = [(step, loss)]
        else:
            self.suspect("loss")

    def investigate(self, step: int, state: Mapping[int, Tensor]) -> Finding | None:
        """Look into the suspicions after this step. `state` is as the step left it."""
        reasons, self._reasons = self._reasons, set()
        self.is_done = True  # Also if this fails: it would only fail again.
        finding = self._at_start or self._find(step, state, reasons)
        if finding is None:
            self._harmless |= reasons
            self.is_done = False
        else:
            self.end()
        return finding

    def end(self) -> None:
        """Let go of the batches and the checkpoint."""
        self.is_done, self.tape.checkpoint = True, {}
        self.tape.calls.clear()

    def _find(self, step: int, state: Mapping[int, Tensor], reasons: set[str]) -> Finding | None:
        tape, verdict, failure = self.tape, None, ""
        spoilt = tape.spoilt(state)
        can_replay = bool(tape.calls) and (bool(tape.checkpoint) or not spoilt)
        try:
            if can_replay:
                replay = TrainingReplay(self._backend, self._engine, self._model, tape, state)
                verdict = replay.run()
                if verdict and (outlier := self._outlier(replay, verdict)):
                    return outlier
        except Exception as error:
            failure = f"The replay failed ({brief(error)})."
        if verdict is not None:
            return self._told(verdict)
        harm = next((text for reason, text in _HARM.items() if reason in reasons), None)
        is_replayed = can_replay and tape.is_whole and not failure
        if harm is None and (is_replayed or "scale" not in reasons):
            return None
        # A whole replay that stayed finite has cleared the data.
        for at, batch in () if is_replayed else tape.batches():
            for part in PARTS:
                if part not in self._handled and (origin := bad_data(batch, part)):
                    return _finding(origin, at)
        kind, harm = ("nan", harm) if harm else ("loss_scale", "Loss scaling skips without end")
        if blown_up := self._blow_up(None):
            return Finding("nan_update", None, step, f"{blown_up} {harm} here.", _LOWER_RATE)
        layer, tag = bad_weight(self._model, spoilt[-1]) if spoilt else (None, "")
        known = f"{harm} at this step. " + (
            f"The last weight that holds any is {tag}." if spoilt else "The weights are finite."
        )
        if is_replayed or failure:
            advice = failure or (
                "A replay of the last steps stayed finite, so look at what it can't repeat: a "
                "callback that sets weights or rates, the backend's own random numbers, hardware."
            )
            if not failure and self._backend.replicas() > 1:
                advice = f"{_EMPTY_SHARE} {advice}"
        else:
            advice = (
                "Too little was kept to say where it began. Train again with "
                f"SummaryCallback(replay_bytes={math.ceil(tape.needed_bytes / 1e6)}e6)."
            )
        return Finding(kind, layer, step, known, advice)

    def _outlier(self, replay: TrainingReplay, verdict: FirstBadStep) -> Finding | None:
        """A huge value in the data, if the same steps go well without it."""
        if verdict.origin.kind in _IN_DATA or not verdict.is_exact:
            return None
        for part in PARTS:
            earlier = (x for x in self.tape.batches() if x[0] <= verdict.step)
            found = [(at, x) for at, batch in earlier if (x := bad_data(batch, part, is_outlier))]
            if found and not replay.run(functools.partial(mended, part=part, flaw=is_outlier)):
                if replay.losses[-1] > _RISEN * max(replay.losses[0], 1):
                    return None
                at, origin = found[-1]
                proof = f"Step {verdict.step} overflows, and stays finite in a replay without it."
                return _finding(replace(origin, evidence=f"{origin.evidence} {proof}"), at)
        return None

    def _told(self, verdict: FirstBadStep) -> Finding:
        origin = verdict.origin
        if origin.kind not in _IN_DATA and (why := self._blow_up(verdict.peak)):
            last = origin.evidence.replace("The NaN began in", "The overflow came in", 1)
            origin = NanOrigin("nan_update", origin.layer, f"{why} {last}", _LOWER_RATE)
        elif not verdict.is_exact and origin.kind not in _IN_DATA:
            at = f"step {self.tape.start}" if self.tape.checkpoint else "after the step"
            note = f"This batch was replayed with the weights from {at}."
            origin = replace(origin, evidence=f"{origin.evidence} {note}")
        return _finding(origin, verdict.step)

    def _blow_up(self, peak: float | None) -> str | None:
        """Where numbers have grown for steps, the place of the overflow is only the last straw."""
        facts = []
        if len(self._losses) == 2:
            (start, first), (end, last) = self._losses
            if abs(last) > 10 * _BLOWN_UP * max(abs(first), 1):
                facts.append(f"the loss from {first:.3g} at step {start} to {last:.3g} at {end}")
        if peak is not None and peak > _BLOWN_UP * max(self._first_peak or 0, 1):
            facts.append(f"the largest weight from {self._first_peak:.3g} to {peak:.3g}")
        return (
            f"The NaN began in the updates, which drove {' and '.join(facts)}." if facts else None
        )


def _finding(origin: NanOrigin, step: int) -> Finding:
    return Finding(origin.kind, origin.layer, step, origin.evidence, origin.advice)
