"""The numbers that are stored for one step, which is all that the health rules see."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kerasdebug.stats.statistics import Statistics


class Numbers(NamedTuple):
    """A tensor's stored statistics. The last four speak of its finite values."""

    size: float
    zeros: float
    nans: float
    infs: float
    low: float
    high: float
    mean: float
    spread: float

    @staticmethod
    def of(found: Statistics) -> "Numbers":
        counts = found.size, found.zeros, found.nans, found.infs
        return Numbers(*counts, found.low, found.high, found.mean, found.spread)

    @property
    def is_finite(self) -> bool:
        return not (self.nans or self.infs)

    @property
    def is_zero(self) -> bool:
        return self.zeros == self.size

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.spread) if self.size else 0.0

    @property
    def norm(self) -> float:
        return self.rms * math.sqrt(self.size)

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))


@dataclass
class Snapshot:
    """One step. A part that wasn't logged is empty.

    Attributes:
        activations: By row, in the order of execution.
        inputs: What the first layers with a kernel are given, by row.
        gradients: By the weight's tag.
        others: Every other histogram, weights included, by tag.
        scalars: By tag.
        measures: By measure and then by row or weight. docs/findings.md lists them.
    """

    step: int
    wall_time: float
    activations: dict[str, Numbers] = field(default_factory=dict)
    inputs: dict[str, Numbers] = field(default_factory=dict)
    gradients: dict[str, Numbers] = field(default_factory=dict)
    others: dict[str, Numbers] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    measures: dict[str, dict[str, float]] = field(default_factory=dict)

    def add_tensor(self, tag: str, numbers: Numbers) -> None:
        name, _, ending = tag.rpartition("/")
        parts = {
            "activations": self.activations,
            "layer_inputs": self.inputs,
            "gradients": self.gradients,
        }
        if name and ending in parts:
            parts[ending][name] = numbers
        else:
            self.others[tag] = numbers

    def add_measures(self, measures: Mapping[str, Mapping[str, float]]) -> None:
        for name, values in measures.items():
            self.measures.setdefault(name, {}).update(values)

    def measure(self, name: str) -> Mapping[str, float]:
        return self.measures.get(name, {})

    @property
    def has_parts(self) -> bool:
        """Whether it holds more than losses, scalars and a user's own histograms."""
        measures = self.measures.keys() - {"least_loss", "median_loss"}
        return bool(self.activations or self.gradients or measures)

    @property
    def weights(self) -> dict[str, Numbers]:
        """A user's own histograms are no weights: they have neither a gradient nor a drift."""
        known = self.measure("drift")
        return {tag: x for tag, x in self.others.items() if tag in known or tag in self.gradients}

    def losses(self, form: str) -> dict[str, float]:
        """Each term's "raw" or "average" value."""
        tags = (tag for tag in self.scalars if tag.startswith("loss/") and tag.endswith(f"_{form}"))
        return {tag[len("loss/") : -len(form) - 1]: self.scalars[tag] for tag in tags}

    @property
    def loss(self) -> float | None:
        """The average of the loss that should fall."""
        return main_term(self.losses("average"))


def main_term(terms: Mapping[str, float]) -> float | None:
    """The total, or the only term. A GAN has neither."""
    return next(iter(terms.values())) if len(terms) == 1 else terms.get("total")


def layer_of(weight: str) -> str:
    """The layer in a weight's tag."""
    return weight.rpartition("/")[0] or weight
