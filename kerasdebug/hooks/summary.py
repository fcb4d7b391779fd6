"""`SummaryHook`: activations, gradients, weights and losses for TensorBoard's dashboards."""

import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from kerasdebug.callbacks import terminal
from kerasdebug.callbacks.schedule import Schedule
from kerasdebug.errors import UsageError
from kerasdebug.hooks.base import WatchingHook
from kerasdebug.sessions.graphs import Tensor
from kerasdebug.sessions.places import place_in
from kerasdebug.sessions.queues import Queues
from kerasdebug.sessions.runs import Capture, Run, Values
from kerasdebug.sessions.summaries import Choices, Summaries, graph_bytes
from kerasdebug.stats.findings import Finding
from kerasdebug.stats.health.rules import FIRST_NAN
from kerasdebug.summaries.recorder import Recorder, checked_decay
from kerasdebug.targets.words import Words

_EVERY_STEPS = 100


class SummaryHook(WatchingHook[Summaries]):
    """Logs activations, weights, gradients, losses, the learning rate, images, queues and graph.

    Example:
        with tf.compat.v1.train.MonitoredTrainingSession(hooks=[SummaryHook("logs")]) as session:
            session.run(train_op)  # tensorboard --logdir logs

    The values are those of the real batch, from before its update. Tensors that are not given
    are found in the graph, and an empty list logs none. What the health rules find in them is
    printed once, and `kerasdebug.findings` gives it again.

    Args:
        log_dir: Where the summaries go, under `summaries/`.
        every_steps: Log every so many steps. With neither this nor `every_secs`, it is 100.
        every_secs: Log every so many seconds.
        activations: A list of tensors, or a dict of them by name.
        loss: The loss, or a list of losses.
        grads_and_vars: Pairs of a gradient and its variable.
        images: How many input images to log, or a tensor of images, of which 3 are. These are
            training data: 0 logs none.
        loss_decay: How much of the moving average is kept at each batch.
        save_summaries_steps: Another name for `every_steps`.
        save_summaries_secs: Another name for `every_secs`.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        activations: Any = None,
        loss: Any = None,
        grads_and_vars: Any = None,
        images: Any = 3,
        loss_decay: float = 0.9,
        save_summaries_steps: int | None = None,
        save_summaries_secs: float | None = None,
    ) -> None:
        cadences = (every_steps, every_secs, save_summaries_steps, save_summaries_secs)
        if (given := sum(cadence is not None for cadence in cadences)) > 1:
            raise UsageError(
                "Give only one of every_steps, every_secs, save_summaries_steps and "
                "save_summaries_secs."
            )
        steps = save_summaries_steps if every_steps is None else every_steps
        secs = save_summaries_secs if every_secs is None else every_secs
        self._choices = Choices.parse(activations, loss, grads_and_vars, images)
        self._loss_decay = checked_decay(loss_decay)
        schedule = Schedule(steps if given else _EVERY_STEPS, secs)
        super().__init__(log_dir, schedule, self._choices.tensors)

    def _begin(self) -> None:
        self._recorder = Recorder(self._folder, self._loss_decay)
        self._queues = Queues(self._graph)

    def _plan(self, run: Run, session: Any) -> Summaries:
        plan = Summaries(run, self._choices, place_in(session, Words()))
        for gap in plan.gaps:
            self._warn_once(gap, gap)
        return plan

    def _capture(self, plan: Summaries) -> Capture:
        return plan.capture

    def _always(self, plan: Summaries) -> dict[str, Tensor]:
        return plan.running_losses

    def _take(self, values: Values) -> None:
        for term, value in values.items():
            self._recorder.averages[term].add(loss := float(np.sum(value)))
            if not math.isfinite(loss):
                # The step that a run gives races with its update.
                evidence = f"The loss term {term!r} turned {loss} at this step or the one before."
                finding = Finding("nan", None, self._seen_step, evidence, FIRST_NAN.advice)
                _say(self._recorder.report(finding, self._seen_step))

    def _before_look(self, plan: Summaries, session: Any, step: int) -> None:
        with self._guard("weights", f"The weights and queues at step {step} could not be logged"):
            plan.log_weights(self._recorder, session, step)
            self._recorder.scalars(self._queues.read(session), step)

    def _look(self, plan: Summaries, sources: Values, step: int) -> None:
        if not self._has_looked:
            with self._guard("graph", "The graph could not be logged"):
                self._recorder.log.add_graph(step, graph_bytes(self._graph))
        plan.log_step(self._recorder, sources, step)

    def _after_look(self, plan: Summaries, session: Any, step: int) -> None:
        with self._guard("health", f"The health of step {step} could not be judged"):
            plan.log_update(self._recorder, session, step)
            _say(self._recorder.conclude(step))
        self._mention_failure()

    def _finish(self, session: Any) -> None:
        self._recorder.log.jobs.wait()
        self._mention_failure()

    def _mention_failure(self) -> None:
        with self._guard("store", f"Summaries could not be stored in {self._folder}"):
            if error := self._recorder.log.jobs.take_error():
                raise error


def _say(findings: Iterable[Finding]) -> None:
    for finding in findings:
        terminal.say(str(finding))
