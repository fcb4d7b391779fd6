"""Finds the tensors of a converted model that resemble a given one, in any layout."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kerasdebug.arrays import Array

Shape = tuple[int, ...]

_SAMPLE = 1024
_TO_LAST, _TO_FIRST = (1, -1), (-1, 1)
# These only break ties: in favour of the same shape, and of NaN and Inf in the same places.
_RESHAPED, _NONFINITE = 1e-9, 1e-6


class View(NamedTuple):
    """A tensor, how its channel axis moves, and whether it then has the wanted shape."""

    node: int
    move: tuple[int, int] | None = None
    has_shape: bool = True


class Tensors:
    """The values of one watched run."""

    def __init__(self, values: Mapping[int, Array], is_channels_first: bool) -> None:
        self.values = values
        self._moves = (_TO_LAST, None) if is_channels_first else (None, _TO_FIRST)
        self._samples: dict[tuple[Shape, bool], tuple[list[View], Array]] = {}

    def views(self, like: Array, nodes: list[int] | None = None) -> list[View]:
        """Every way to read a tensor as one of this shape and kind, the likeliest first."""
        found = []
        for node in sorted(self.values) if nodes is None else nodes:
            value = self.values.get(node)
            if value is None or value.size != like.size or _is_float(value) != _is_float(like):
                continue
            for move in self._moves if value.ndim > 2 else (None,):
                moved = np.moveaxis(value, *move) if move else value
                has_shape = _squeezed(moved.shape) == _squeezed(like.shape)
                if has_shape or not move:
                    found.append(View(node, move, has_shape))
        return found

    def read(self, view: View, shape: Shape) -> Array:
        return arranged(self.values[view.node], view, shape)

    def distance(self, view: View, value: Array) -> float:
        theirs = self.read(view, value.shape)
        if theirs.shape != value.shape:
            return math.inf
        found = float(_distances(value.reshape(-1), theirs.reshape(1, -1))[0])
        return found if view.has_shape else found * (1 + 1e-3) + _RESHAPED

    def near(self, value: Array, limit: float) -> list[tuple[float, View]]:
        """The views within `limit`, judged by a sample. Zeros resemble nothing."""
        places = _places(value.size)
        key = value.shape, _is_float(value)
        if key not in self._samples:
            views = self.views(value)
            rows = [self.read(view, value.shape).reshape(-1)[places] for view in views]
            self._samples[key] = views, np.array(rows, np.float64).reshape(len(rows), len(places))
        views, samples = self._samples[key]
        if not np.any(value, where=np.isfinite(value)):
            return []
        distances = _distances(value.reshape(-1)[places], samples)
        return [(float(distances[at]), views[at]) for at in np.flatnonzero(distances <= limit)]


def arranged(value: Array, view: View, shape: Shape) -> Array:
    """The tensor in the Keras layer's layout. One of another size is left as it is."""
    if value.size != math.prod(shape):
        return value
    return (np.moveaxis(value, *view.move) if view.move else value).reshape(shape)


def _distances(ours: Array, theirs: Array) -> Array:
    """Each row's relative L2 distance, over the places where both sides are finite."""
    ours = ours.astype(np.float64)
    with np.errstate(all="ignore"):
        difference = theirs - ours
        errors, sizes = np.einsum("ij,ij->i", difference, difference), np.dot(ours, ours)
        extra = np.zeros(len(theirs))
        if not np.isfinite(errors).all():
            both = np.isfinite(difference)
            errors = np.sum(difference**2, axis=1, where=both)
            sizes = np.sum(np.where(both, ours**2, 0), axis=1)
            unlike = np.mean(np.isfinite(theirs) != np.isfinite(ours), axis=1)
            extra = np.where(both.any(axis=1), _NONFINITE * unlike, np.inf)
        result: Array = np.where(errors == 0, 0, np.sqrt(errors / sizes)) + extra
    return result


def _places(size: int) -> Array:
    return (
        np.arange(size) if size <= _SAMPLE else np.random.default_rng(0).integers(0, size, _SAMPLE)
    )


def _is_float(value: Array) -> bool:
    return value.dtype.kind == "f"


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
