"""A whole timeline as rows × steps, from what the reader keeps in memory."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from kerasdebug.arrays import Array
from kerasdebug.events.format import OVERVIEW, Header, HeaderRow
from kerasdebug.events.records import BadRecord, read_record
from kerasdebug.events.timeline import Timeline, checks_of

_BLOCK = 256
_wall_times: "WeakKeyDictionary[Timeline, tuple[float, float]]" = WeakKeyDictionary()


class Overview:
    """Lines up a timeline's checks, whose rows may differ. A part is a phase, or "output".

    Attributes:
        rows: Every row that any check has: the layers in execution order, and then the others.
        layers: Those rows that are layers.
        steps: The steps that were checked.
        has_backward: Whether any check compared gradients.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._checks = checks_of(timeline)
        headers = dict.fromkeys(check.header for check in self._checks)
        by_name = {row.name: row for header in headers for row in header.rows}
        self.rows: list[HeaderRow] = sorted(
            by_name.values(), key=lambda row: (row.part != "layer", row.index)
        )
        self.layers = [row for row in self.rows if row.part == "layer"]
        self.steps = np.array(timeline.steps, np.int64)
        self.has_backward = any("backward" in check.overviews for check in self._checks)
        place_of = {row.name: place for place, row in enumerate(self.rows)}
        self._places: dict[Header, Array] = {
            header: np.array([place_of[row.name] for row in header.rows], int) for header in headers
        }

    def blocks(self, part: str, metric: str, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        """Give checks × rows of a metric, a few checks at a time, and where each block begins.

        A cell that was not measured is NaN.
        """
        line = OVERVIEW.index(metric)
        for first in range(start, stop, _BLOCK):
            checks = self._checks[first : min(first + _BLOCK, stop)]
            block = np.full((len(checks), self._width(part)), np.nan, np.float32)
            for cells, check in zip(block, checks, strict=True):
                if (table := check.overviews.get(part)) is not None:
                    cells[... if part == "output" else self._places[check.header]] = table[line]
            yield first, block

    def columns(self, low: float, high: float, count: int) -> Array:
        """Merge the checks from step `low` to `high` that share one of `count` pixels.

        Gives the bounds: the check with which each column begins, and the end of the last. The
        check before `low` is included, since its cell reaches into the range.
        """
        start = max(int(np.searchsorted(self.steps, low, "right")) - 1, 0)
        stop = int(np.searchsorted(self.steps, high, "right"))
        pixels = np.floor((self.steps[start:stop] - low) / (high - low) * count)
        firsts = np.flatnonzero(np.diff(pixels, prepend=-np.inf))
        return np.append(firsts + start, stop)

    def worst(self, part: str, metric: str, bounds: Array) -> Array:
        """Give columns × rows of each cell's largest value, so that no fault is averaged away."""
        worst = np.full((len(bounds) - 1, self._width(part)), np.nan, np.float32)
        for first, block in self.blocks(part, metric, bounds[0], bounds[-1]):
            owners = np.searchsorted(bounds, first + np.arange(len(block)), "right") - 1
            cuts = np.flatnonzero(np.diff(owners, prepend=-1))
            for owner, cells in zip(owners[cuts], np.split(block, cuts[1:]), strict=True):
                np.fmax(worst[owner], np.fmax.reduce(cells), out=worst[owner])
        return worst

    def history(self, part: str, place: int) -> Array:
        """Give checks × OVERVIEW for one row."""
        history = np.full((len(self._checks), len(OVERVIEW)), np.nan, np.float32)
        local = {key: np.flatnonzero(places == place) for key, places in self._places.items()}
        for cells, check in zip(history, self._checks, strict=True):
            found = [0] if part == "output" else local[check.header]
            if part in check.overviews and len(found):
                cells[:] = check.overviews[part][:, found[0]]
        return history

    def _width(self, part: str) -> int:
        return 1 if part == "output" else len(self.rows)


def wall_times(timeline: Timeline) -> tuple[float, float] | None:
    """When its first and its last check were written, unless their file is gone."""
    if timeline not in _wall_times:
        checks, found = checks_of(timeline), []
        try:
            for check in (checks[0], checks[-1]):
                with open(check.path, "rb") as file:
                    record = read_record(file, check.offset, check.path.stat().st_size)
                found.append(event_pb2.Event.FromString(record.payload).wall_time)
        except (OSError, BadRecord, DecodeError):
            return None
        _wall_times[timeline] = found[0], found[1]
    return _wall_times[timeline]
