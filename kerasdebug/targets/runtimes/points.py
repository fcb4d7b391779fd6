"""The distinct tensors of a Keras pass, and what each is made from."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeVar

from kerasdebug.capture.backend import is_dense_float
from kerasdebug.capture.calls import Call, Slot, Trace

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
        self._calls: Mapping[str, Call] = trace.calls
        self.sources: dict[Slot, list[Slot]] = {}
        self.kernels: dict[Slot, int] = {}
        entries = [call for call in trace.calls.values() if call.parent is None]
        self.inputs = [slot for call in entries for slot in call.slots("in")]
        for call in entries:
            self._add(call, [])
        self.comparable = [
            slot for slot in self.sources if slot not in self.inputs and _is_plain(trace, slot)
        ]

    def _add(self, call: Call, outside: list[Slot]) -> None:
        def note(slots: list[Slot], known: list[Slot]) -> list[Slot]:
            self.sources |= {slot: list(known) for slot in slots if slot not in call.sources}
            return [self.origin(slot) for slot in slots]

        known = note(call.slots("in"), outside)
        for child in (self._calls[name] for name in call.children if name in self._calls):
            self._add(child, known)
            known = [*known, *map(self.origin, child.slots("out"))]
        outputs = note(call.slots("out"), known)
        weights = () if call.children else getattr(call.operation, "weights", ())
        if outputs and (kernel := next((w for w in weights if len(w.shape) > 1), None)) is not None:
            self.kernels[outputs[0]] = math.prod(kernel.shape)

    def origin(self, slot: Slot) -> Slot:
        while source := self._calls[slot.row].sources.get(slot):
            slot = source
        return slot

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
