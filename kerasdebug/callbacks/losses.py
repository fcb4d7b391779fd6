"""Recovers each batch's own loss from the running means that Keras keeps."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.dry_step import loss_terms
from kerasdebug.distributed.team import Team
from kerasdebug.stats.averages import MovingAverage, RunningMean

# Steps that a worker holds for the chief. Any before them count as their mean.
_MAX_HELD = 2000


class LossTracker:
    """Feeds moving averages from the totals and counts of a model's loss metrics.

    The logs hold only their quotient, which doesn't tell how large the batch was. Each worker
    knows only its own, and holds them until they are settled.
    """

    def __init__(
        self, backend: Backend, team: Team, model: Any, averages: Mapping[str, MovingAverage]
    ) -> None:
        self._backend, self._team, self._model = backend, team, model
        self._averages = averages
        self._held: dict[tuple[int, int], list[float]] = {}
        self._steps, self._epoch = itertools.count(), 0
        self._means: dict[str, RunningMean] = {}
        self._means_epoch: int | None = None
        self._metrics: dict[str, Any] | None = None

    def start_epoch(self) -> None:
        """Keras has just reset its metrics."""
        self._epoch, self._metrics = self._epoch + 1, None

    def note_step(self) -> None:
        key = (self._epoch, next(self._steps))
        if self._metrics is None:  # Some are made only in the first step.
            means = {x.name: x for x in self._model.metrics if type(x) is keras.metrics.Mean}
            self._metrics = loss_terms(means)
        variables = [v for metric in self._metrics.values() for v in (metric.total, metric.count)]
        self._held[key] = self._backend.metric_values(self._model, variables)
        if len(self._held) > _MAX_HELD:
            del self._held[next(iter(self._held))]

    def settle(self) -> dict[str, float]:
        """Add the noted steps to the averages, and give the last one's terms.

        A group counts as its mean. Call it inside `Team.together`.
        """
        held, self._held = self._held, {}
        everyone, found = self._team.gather(held), {}
        for key in held:
            if all(key in theirs for theirs in everyone):
                parts = zip(*(theirs[key] for theirs in everyone), strict=True)
                found = self._advance(key[0], [*map(sum, parts)])
        return found

    def _advance(self, epoch: int, numbers: list[float]) -> dict[str, float]:
        if epoch != self._means_epoch:
            self._means, self._means_epoch = defaultdict(RunningMean), epoch
        found = {}
        for term, total, count in zip(
            self._metrics or (), numbers[::2], numbers[1::2], strict=True
        ):
            if (value := self._means[term].advance(total, count)) is not None:
                self._averages[term].add(value)
                found[term] = value
        return found
