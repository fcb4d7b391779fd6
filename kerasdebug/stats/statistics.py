"""A tensor's statistics, in a form that merges by addition.

Histogram bins are as wide as a power of two, and start at a multiple of their width. So a value's
bin is found without rounding, and any two histograms fit one grid.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from kerasdebug.arrays import Array

MAX_BINS = 64


@dataclass(frozen=True)
class Grid:
    """Bin `i` holds the values `x` with `floor(x / 2**exponent) == first + i`."""

    exponent: int
    first: int
    size: int

    @staticmethod
    def covering(low: float, high: float, dtype: type = np.float32) -> "Grid":
        """The finest grid for a range, with no bin narrower than the dtype's spacing there."""
        info: np.finfo[np.floating] = np.finfo(dtype)
        spacing = math.frexp(max(abs(low), abs(high)))[1] - int(info.nmant) - 1
        half_span = high / 2 - low / 2
        exponent = max(
            spacing, int(info.minexp), math.frexp(half_span)[1] - 6 if half_span else spacing
        )
        return Grid.at_least(exponent, low, high)

    @staticmethod
    def at_least(exponent: int, low: float, high: float) -> "Grid":
        while (size := _bin(high, exponent) - _bin(low, exponent) + 1) > MAX_BINS:
            exponent += 1
        return Grid(exponent, _bin(low, exponent), size)


@dataclass(frozen=True, eq=False)
class Statistics:
    """Counts and moments. All but `nans` and `infs` speak of the finite values alone.

    Attributes:
        finite: How many values are finite.
        zeros: How many are exactly zero.
        spread: Their standard deviation.
        counts: How many lie in each bin of `grid`.
    """

    finite: int = 0
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    low: float = math.nan
    high: float = math.nan
    mean: float = math.nan
    spread: float = math.nan
    grid: Grid = Grid(0, 0, 0)
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @staticmethod
    def from_moments(
        grid: Grid,
        counts: Array,
        ends: tuple[float, float],
        moments: tuple[float, float, float],
        zeros: int,
    ) -> "Statistics":
        """For finite values. `moments` are in bins: a centre, then the mean offset and square."""
        (low, high), (centre, offset, square) = ends, moments
        mean = min(max(math.ldexp(centre + offset, grid.exponent), low), high)
        spread = math.ldexp(math.sqrt(max(square - offset**2, 0)), grid.exponent)
        return Statistics(int(counts.sum()), zeros, 0, 0, low, high, mean, spread, grid, counts)

    @property
    def size(self) -> int:
        return self.finite + self.nans + self.infs

    def __add__(self, other: "Statistics") -> "Statistics":
        parts = [part for part in (self, other) if part.finite]
        nans, infs = self.nans + other.nans, self.infs + other.infs
        if not parts:
            return Statistics(nans=nans, infs=infs)
        finite = self.finite + other.finite
        low, high = min(part.low for part in parts), max(part.high for part in parts)
        exponents = [part.grid.exponent for part in parts]
        grid = Grid.at_least(
            max(*exponents, Grid.covering(low, high, np.float64).exponent), low, high
        )
        counts = np.zeros(grid.size, np.int64)
        for part in parts:
            shift = grid.exponent - part.grid.exponent
            bins = [((part.grid.first + i) >> shift) - grid.first for i in range(part.grid.size)]
            np.add.at(counts, bins, part.counts)
        mean = math.fsum(part.mean * (part.finite / finite) for part in parts)
        distances = (
            math.sqrt(part.finite / finite) * math.hypot(part.spread, part.mean - mean)
            for part in parts
        )
        spread = math.hypot(*distances)
        zeros = self.zeros + other.zeros
        return Statistics(finite, zeros, nans, infs, low, high, mean, spread, grid, counts)

    def buckets(self) -> Array:
        """Rows of left edge, right edge and count, from the finite minimum to the maximum."""
        if not self.finite:
            return np.zeros((0, 3))
        grid, counts = self.grid, self.counts.astype(np.float64)
        inner = np.ldexp(grid.first + np.arange(1.0, grid.size), grid.exponent)
        if inner.size and inner[-1] == self.high:
            # As in numpy.histogram, the last bucket includes its right edge.
            inner, counts = inner[:-1], np.append(counts[:-2], counts[-2:].sum())
        edges = np.concatenate([[self.low], inner, [self.high]])
        return np.stack([edges[:-1], edges[1:], counts], axis=1)


def _bin(value: float, exponent: int) -> int:
    # In whole numbers, since scaling a tiny negative float can round it to zero.
    numerator, denominator = value.as_integer_ratio()
    return (numerator << max(-exponent, 0)) // (denominator << max(exponent, 0))
