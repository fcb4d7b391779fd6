"""Recovers each batch's own loss from the running means that Keras keeps."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.dry_step import loss_terms
from kerasdebug.stats.averages import MovingAverage, RunningMean


class LossTracker:
    """Feeds moving averages from the totals and counts of a model's loss metrics.

    The logs hold only their quotient, which doesn't tell how large the batch was.
    """

    def __init__(self, backend: Backend, model: Any, averages: Mapping[str, MovingAverage]) -> None:
        self._backend = backend
        self._model = model
        self._averages = averages
        self.start_epoch()

    def start_epoch(self) -> None:
        """Keras has just reset its metrics."""
        self._means: dict[str, RunningMean] = defaultdict(RunningMean)
        self._metrics: dict[str, Any] | None = None

    def take_step(self) -> dict[str, float]:
        """Add the last step to the averages, and give its terms. A group counts as its mean."""
        if self._metrics is None:  # Some are made only in the first step.
            means = {x.name: x for x in self._model.metrics if type(x) is keras.metrics.Mean}
            self._metrics = loss_terms(means)
        variables = [v for metric in self._metrics.values() for v in (metric.total, metric.count)]
        numbers = self._backend.metric_values(self._model, variables)
        found = {}
        for term, total, count in zip(self._metrics, numbers[::2], numbers[1::2], strict=True):
            if (value := self._means[term].advance(total, count)) is not None:
                self._averages[term].add(value)
                found[term] = value
        return found
