"""Rows' values as counts, which add up over replicas and workers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kerasdebug.arrays import Array
from kerasdebug.stats.statistics import Statistics
from kerasdebug.stats.units import Units
from kerasdebug.summaries.tensors import as_array, statistics_of


@dataclass(frozen=True, eq=False)
class Tally:
    """One row's values.

    Attributes:
        silent: For each unit, whether it was 0 throughout. None where too few can be to matter.
    """

    statistics: Statistics = field(default_factory=Statistics)
    silent: Array | None = None

    def __add__(self, other: "Tally") -> "Tally":
        if not self.statistics.size or not other.statistics.size:
            return self if self.statistics.size else other
        ours, theirs = self.silent, other.silent
        silent = (
            None if ours is None or theirs is None or ours.shape != theirs.shape else ours & theirs
        )
        return Tally(self.statistics + other.statistics, silent)


def tallies_of(
    tensors: Iterable[tuple[str, Any]], units: Mapping[str, Units] | None = None
) -> dict[str, Tally]:
    """Tensors that share a name count together."""
    pairs = list(tensors)
    found: dict[str, Tally] = defaultdict(Tally)
    for (name, tensor), each in zip(pairs, statistics_of([x for _, x in pairs]), strict=True):
        kind = (units or {}).get(name, Units())
        silent = kind.silent_units(as_array(tensor)) if kind.may_be_dead(each) else None
        found[name] += Tally(each, silent)
    return dict(found)
