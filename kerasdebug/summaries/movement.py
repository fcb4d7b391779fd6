"""Measures how far weights move, on a fixed sample of each."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.summaries.tensors import values_at

_SAMPLE = 2048


class Movement:
    """Remembers each weight as it was last logged."""

    def __init__(self) -> None:
        self._samples: dict[str, tuple[int, Array]] = {}

    def log(self, weights: Iterable[tuple[str, Any]], step: int) -> dict[str, dict[str, float]]:
        """The change since each was last logged, and over how many steps: both 0 at first."""
        drift: dict[str, float] = {}
        steps: dict[str, float] = {}
        for tag, weight in weights:
            sample = _sample(weight)
            then, old = self._samples.get(tag, (step, sample))
            is_comparable = then < step and old.shape == sample.shape
            drift[tag], steps[tag] = (_rms(sample, old), step - then) if is_comparable else (0, 0)
            self._samples[tag] = step, sample
        return {"drift": drift, "drift_steps": steps}

    def since_logged(self, weights: Iterable[tuple[str, Any]]) -> dict[str, float]:
        known = ((tag, weight) for tag, weight in weights if tag in self._samples)
        return {tag: _rms(_sample(weight), self._samples[tag][1]) for tag, weight in known}


def _sample(weight: Any) -> Array:
    return values_at(weight, _places(math.prod(weight.shape))).astype(np.float64)


@functools.lru_cache(maxsize=256)
def _places(size: int) -> Array:
    # At random, since a stride could stay in one column.
    if size <= _SAMPLE:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).integers(size, size=_SAMPLE))


def _rms(new: Array, old: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.mean(np.square(new - old)))) if new.size else 0.0
