"""The layers that a cure can keep in float32, and which of them feed each other."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from kerasdebug.capture.calls import ROOT, Call, Trace, is_within
from kerasdebug.capture.subject import Subject, is_keras_code
from kerasdebug.checker.options import LayerFilter
from kerasdebug.checker.sides import kept_layers
from kerasdebug.diff.records import LayerDiff
from kerasdebug.targets.precision import own_policy
from kerasdebug.targets.runtimes.points import Points, upstream


class LayerGraph:
    """Translates between the rows of a report and the names that `keep_float32=` takes.

    Args:
        subject: The model with its batch.
        trace: One plain pass of it.
        is_quantized: Whether the model is converted. Then any row can be kept, while in Keras only
            a layer with a dtype of its own can.
    """

    def __init__(self, subject: Subject, trace: Trace, is_quantized: bool) -> None:
        self.subject, self.model, self.calls = subject, subject.model, trace.calls
        self._is_quantized = is_quantized
        self._feeders: dict[str, set[str]] = defaultdict(set)
        self._readers: dict[str, set[str]] = defaultdict(set)
        points = Points(trace)
        for point, sources in points.sources.items():
            for source in (source for source in sources if source not in points.inputs):
                self._feeders[points.owner(point)].add(points.owner(source))
                self._readers[points.owner(source)].add(points.owner(point))
        entries = (self.calls[entry.name] for entry in subject.entries)
        self._last = [points.owner(trace.origin(s)) for call in entries for s in call.slots("out")]

    def ids(self, keep: Collection[str]) -> frozenset[int]:
        """Return the `id` of all that these names keep."""
        if not keep:
            return frozenset()
        return kept_layers(self.calls, LayerFilter("keep_float32", tuple(keep)), self.model)

    def outermost(self, keep: Collection[str]) -> list[Call]:
        """Return one call of each kept layer, without those that are kept as part of another."""
        ids, found = self.ids(keep), dict[int, Call]()
        kept = [x for x in self.calls.values() if id(x.operation) in ids and not x.is_graph]
        outer = [call.name for call in kept if call.children and call.name != ROOT]
        for call in kept:
            if not any(is_within(call.name, name) and name != call.name for name in outer):
                found.setdefault(id(call.operation), call)
        return list(found.values())

    def rows_behind(self, row: LayerDiff) -> list[str]:
        """Return a layer's own row, the row that holds a weight, or for a loss the last layers."""
        name = row.name if row.part == "layer" else row.name.rpartition(":")[2]
        if row.part == "layer":
            return [name if name in self.calls else ROOT]
        holders = [each for each in self.calls if each != ROOT and is_within(name, each)]
        return holders[:1] or self._last

    def not_kept(self, rows: Iterable[str], keep: Collection[str]) -> list[str]:
        """Return the names that keep these rows, less those that `keep` covers already."""
        ids = self.ids(keep)
        calls = filter(None, map(self._keepable, rows))
        names = (x.name or self.model.name for x in calls if id(x.operation) not in ids)
        # A shared layer is kept in all of its calls.
        return list(dict.fromkeys(re.sub(r"#\d+(?=/|$)", "", name) for name in names))

    def around(self, row: str, keep: Collection[str]) -> list[str]:
        """Return the nearest layers before and behind a row that are not kept yet."""
        ids = self.ids(keep)
        calls = {name: self._keepable(name) for name in self.calls}
        stops = {name for name, call in calls.items() if call and id(call.operation) not in ids}
        near: set[str] = set()
        for links in (self._feeders, self._readers):
            near.update(*(links[each] for each in {row, *upstream(row, links.__getitem__, stops)}))
        return self.not_kept(filter(near.__contains__, self.calls), keep)

    def _keepable(self, row: str) -> Call | None:
        """Return the call of the layer that has to be kept for this row to be, if there is one."""
        call = self.calls[row]
        while call.parent is not None and self._depends_on(call, self.calls[call.parent]):
            call = self.calls[call.parent]
        has_dtype = self._is_quantized or _has_float_policy(call.operation)
        return call if has_dtype and not call.is_graph else None

    def _depends_on(self, call: Call, parent: Call) -> bool:
        # A stock layer, such as MultiHeadAttention, hands its own dtype to its sublayers.
        is_stock = is_keras_code(type(parent.operation)) and not parent.is_graph
        is_made_in_call = id(call.operation) not in self.subject.members
        return is_made_in_call or (is_stock and not self._is_quantized)


def _has_float_policy(operation: Any) -> bool:
    return hasattr(operation, "dtype_policy") and own_policy(operation) is not None
