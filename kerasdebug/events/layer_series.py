"""Each layer's sparsity, activation size and gradient size over a run, in bounded memory."""

import bisect
import math
from dataclasses import dataclass

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.stats.snapshot import Numbers, Snapshot, layer_of

MEASURES = ("sparsity", "activation", "gradient")
MAX_COLUMNS = 1024


@dataclass(frozen=True, eq=False)
class Table:
    """A column is one logged step, or several in a row once there are over `MAX_COLUMNS`.

    Attributes:
        layers: In the order of execution.
        first_steps: Each column's first logged step.
        last_steps: Its last one.
        counts: How many logged steps it holds.
        losses: Their greatest loss, in float32. NaN was not logged, and Inf was NaN or Inf.
        lows: `MEASURES` × columns × layers, in float32: the least value in each column. Sparsity
            is the share of zeros, and a size is a root mean square, of all the layer's own weights'
            gradients together. NaN was not logged, and Inf is a tensor that held NaN or Inf.
        highs: The greatest, likewise.
    """

    layers: list[str]
    first_steps: list[int]
    last_steps: list[int]
    counts: list[int]
    losses: Array
    lows: Array
    highs: Array


@dataclass(frozen=True, eq=False)
class _Column:
    first: int
    last: int
    count: int
    loss: float
    lows: Array  # Measures × the layers that were known by then.
    highs: Array

    def __add__(self, other: "_Column") -> "_Column":
        width = max(self.lows.shape[1], other.lows.shape[1])
        lows = np.fmin(_widened(self.lows, width), _widened(other.lows, width))
        highs = np.fmax(_widened(self.highs, width), _widened(other.highs, width))
        loss = float(np.fmax(self.loss, other.loss))
        return _Column(self.first, other.last, self.count + other.count, loss, lows, highs)


class LayerSeries:
    """When it is full, neighbouring columns are merged, and keep their extremes."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}
        self._order: list[str] = []
        self._columns: list[_Column] = []
        self._per_column = 1

    def add(self, snapshot: Snapshot) -> None:
        """A step that is not after the last one replaces those that it goes back on."""
        if (column := self._column(snapshot)) is None:
            return
        columns = self._columns = self._before(column.first)
        if len(columns) == MAX_COLUMNS and columns[-1].count >= self._per_column:
            columns[:] = [a + b for a, b in zip(columns[::2], columns[1::2], strict=True)]
            self._per_column *= 2
        if columns and columns[-1].count < self._per_column:
            column = columns.pop() + column
        columns.append(column)

    def table(self, unfinished: Snapshot | None = None) -> Table:
        """All columns, and one more for a step of which more may yet be written."""
        columns = self._columns
        if unfinished is not None and (last := self._column(unfinished)) is not None:
            columns = [*self._before(last.first), last]
        order = [self._places[name] for name in self._order]
        lows, highs = np.full((2, len(MEASURES), len(columns), len(order)), np.nan, np.float32)
        for at, column in enumerate(columns):
            width = column.lows.shape[1]
            lows[:, at, :width], highs[:, at, :width] = column.lows, column.highs
        steps = [x.first for x in columns], [x.last for x in columns], [x.count for x in columns]
        losses = np.array([x.loss for x in columns], np.float32)
        return Table(list(self._order), *steps, losses, lows[..., order], highs[..., order])

    def _before(self, step: int) -> list[_Column]:
        if not self._columns or self._columns[-1].last < step:
            return self._columns
        return self._columns[: bisect.bisect_left(self._columns, step, key=lambda x: x.last)]

    def _column(self, snapshot: Snapshot) -> _Column | None:
        gradients: dict[str, list[Numbers]] = {}
        for tag, numbers in snapshot.gradients.items():
            gradients.setdefault(layer_of(tag), []).append(numbers)
        if not gradients and not snapshot.activations:
            return None
        self._learn(list(snapshot.activations))
        self._learn(list(gradients))
        values = np.full((len(MEASURES), len(self._places)), np.nan)
        for row, x in snapshot.activations.items():
            values[:2, self._places[row]] = x.zeros / x.size if x.size else np.nan, _size([x])
        for layer, parts in gradients.items():
            values[2, self._places[layer]] = _size(parts)
        values = np.where(np.isinf(values), values, np.minimum(values, np.finfo(np.float32).max))
        narrow = values.astype(np.float32)
        return _Column(snapshot.step, snapshot.step, 1, _loss(snapshot), narrow, narrow)

    def _learn(self, names: list[str]) -> None:
        """Put each new layer behind the one that comes before it here."""
        if all(name in self._places for name in names):
            return
        at = 0 if any(name in self._places for name in names) else len(self._order)
        for name in names:
            if name in self._places:
                at = self._order.index(name) + 1
            else:
                self._places[name] = len(self._places)
                self._order.insert(at, name)
                at += 1


def _loss(snapshot: Snapshot) -> float:
    """The batch's total, or its only term."""
    terms = snapshot.losses("raw")
    loss = next(iter(terms.values())) if len(terms) == 1 else terms.get("total")
    return math.nan if loss is None else loss if math.isfinite(loss) else math.inf


def _size(parts: list[Numbers]) -> float:
    if not all(x.is_finite for x in parts):
        return math.inf
    size = sum(x.size for x in parts)
    return math.hypot(*(x.norm for x in parts)) / math.sqrt(size) if size else math.nan


def _widened(values: Array, width: int) -> Array:
    missing = width - values.shape[1]
    return np.pad(values, ((0, 0), (0, missing)), constant_values=np.nan) if missing else values
