"""Writes the tags that `SummaryCallback` and `SummaryWriter` share."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kerasdebug.errors import UsageError
from kerasdebug.events import summaries
from kerasdebug.events.summary_log import SummaryLog
from kerasdebug.stats.averages import MovingAverage
from kerasdebug.stats.pictures import as_pixels
from kerasdebug.stats.statistics import Statistics
from kerasdebug.summaries.tensors import as_array, statistics_of


def checked_decay(decay: float) -> float:
    if not isinstance(decay, numbers.Real) or not 0 <= decay < 1:
        raise UsageError(f"loss_decay={decay!r} must be at least 0 and below 1, such as 0.9.")
    return float(decay)


class Recorder:
    """Reduces tensors at once, and leaves encoding and writing to the background."""

    def __init__(self, log_dir: Path, loss_decay: float) -> None:
        self.log = SummaryLog(log_dir)
        self.averages: dict[str, MovingAverage] = defaultdict(lambda: MovingAverage(loss_decay))

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        items = list(values.items())
        self.log.add(step, lambda: (summaries.scalar(*item) for item in items))

    def losses(self, raw: Mapping[str, float], step: int) -> None:
        """Write these terms, and their averages as they stand."""
        values = {f"loss/{term}_raw": value for term, value in raw.items()}
        averages = {f"loss/{term}_average": self.averages[term].value for term in raw}
        self.scalars(values | {t: x for t, x in averages.items() if not math.isnan(x)}, step)

    def histograms(self, tensors: Iterable[tuple[str, Any]], step: int) -> dict[str, Statistics]:
        """Write a histogram per tag. Tensors that share a tag count together."""
        pairs = list(tensors)
        found: dict[str, Statistics] = {}
        for (tag, _), part in zip(pairs, statistics_of([x for _, x in pairs]), strict=True):
            found[tag] = found[tag] + part if tag in found else part
        self.log.add(
            step, lambda: (v for item in found.items() for v in summaries.histogram(*item))
        )
        return found

    def activations(self, outputs: Iterable[tuple[str, Any]], step: int) -> None:
        found = self.histograms(((f"{row}/activations", x) for row, x in outputs), step)
        shares = {
            tag.removesuffix("activations") + "sparsity": each.zeros / each.size
            for tag, each in found.items()
            if each.size
        }
        self.scalars(shares, step)

    def images(self, tag: str, batch: Any, step: int) -> None:
        array = as_array(batch)
        try:
            pixels = np.array(as_pixels(array))  # A copy, since it is encoded later.
        except ValueError as error:
            raise UsageError(f"The batch for {tag!r}, of shape {array.shape}, {error}.") from None
        self.log.add(step, lambda: [summaries.images(tag, pixels)])
