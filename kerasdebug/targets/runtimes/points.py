"""The distinct tensors of a Keras pass, and what each is made from."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeVar

from kerasdebug.capture.backend import is_dense_float
from kerasdebug.capture.calls import Slot, Trace

Key = TypeVar("Key")


class Points:
    """A point is the slot at which a tensor first appears, before it is handed from row to row.

    Attributes:
        sources: Each point in the order of the pass, with the points that it is made from. For a
            layer's own code between sublayers, these are all that it could have used.
        inputs: The points that start the pass.
        kernels: For the output of a layer with a matrix or filter: the size of that weight.
    """

    def __init__(self, trace: Trace) -> None:
        self._calls = calls = trace.calls
        self.origin = trace.origin
        self.sources = {
            slot: [*map(trace.origin, sources)]
            for slot, sources in trace.graph().items()
            if slot not in calls[slot.row].sources
        }
        self.inputs = [
            s for call in calls.values() if call.parent is None for s in call.slots("in")
        ]
        self.comparable = [
            slot for slot in self.sources if slot not in self.inputs and _is_plain(trace, slot)
        ]
        self.kernels: dict[Slot, int] = {}
        for call in (call for call in calls.values() if call.slots("out") and not call.children):
            shapes = (weight.shape for weight in getattr(call.operation, "weights", ()))
            if kernel := next((shape for shape in shapes if len(shape) > 1), None):
                self.kernels[trace.origin(call.slots("out")[0])] = math.prod(kernel)

    def owner(self, point: Slot) -> str:
        """The row whose arithmetic makes it."""
        parent = self._calls[point.row].parent
        return parent if point.role == "in" and parent is not None else point.row


def upstream(
    start: Key, sources: Callable[[Key], Iterable[Key]], stops: Container[Key]
) -> set[Key]:
    """All that `start` is made from, as far as the `stops`, which are left out."""
    found: set[Key] = set()
    pending = list(sources(start))
    while pending:
        if (each := pending.pop()) not in found and each not in stops:
            found.add(each)
            pending += sources(each)
    return found


def ancestry(sources: Mapping[Key, Iterable[Key]]) -> Callable[[Key, Key], bool]:
    """A test of whether one comes from the other. `sources` must list the earlier ones first."""
    bits = {key: 1 << place for place, key in enumerate(sources)}
    above: dict[Key, int] = {}
    for key, parents in sources.items():
        above[key] = 0
        for parent in parents:
            above[key] |= above[parent] | bits[parent]
    return lambda earlier, later: bool(above[later] & bits[earlier])


def _is_plain(trace: Trace, slot: Slot) -> bool:
    dtype, value = trace.calls[slot.row].dtypes[slot], trace.values[slot]
    is_whole = dtype.startswith(("int", "uint", "bool")) and None not in tuple(value.shape)
    return is_whole or is_dense_float(value)
