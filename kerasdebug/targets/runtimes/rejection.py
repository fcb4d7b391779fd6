"""Says why a converter or a runtime rejects a model, and for which layer."""

import bisect
import functools
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence

from kerasdebug.capture.calls import ROOT, Call, Plan, Slot, Trace
from kerasdebug.errors import brief
from kerasdebug.progress import progress
from kerasdebug.targets.runtimes.points import Points
from kerasdebug.targets.runtimes.quiet import quiet

_REASONS = (
    r"No Op registered for \w+",
    r"'tf\.\w+' op [^\n]+",
    r"error: (?:loc\(.*?\): )?([^\n]+)",
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ([^\n]+)",
)


def reason(error: Exception) -> str:
    """The converter's or the runtime's own, in a few words."""
    found = next(filter(None, (re.search(pattern, str(error)) for pattern in _REASONS)), None)
    whole = found[found.lastindex or 0] if found else brief(error)
    text = textwrap.shorten(whole, 200, placeholder=" …").rstrip(" .")
    if "op is neither" in text or "No Op registered" in text:
        text += ". The runtime lacks this operation: write the layer with others"
    return text


def located_reason(error: Exception, trace: Trace, attempt: Callable[[Plan], object]) -> str:
    """Add the layer, which is the last one of the shortest start of the model that is rejected.

    `attempt` converts and runs what a plan records. The error's text only says where to look
    first: it often names no layer, or healthy ones too.
    """
    points, calls = Points(trace), trace.calls
    entries = [name for name, call in calls.items() if call.parent is None]
    edges = [edge for name in entries for edge in _edges(calls, name)]
    # If the bare inputs are rejected, no layer is to blame.
    ends = [edges[0], *(edge for edge in edges[1:] if not calls[points.owner(edge)].is_graph)]
    named = _named_in(str(error), calls)
    suspects = [at for at, end in enumerate(ends) if at and points.owner(end) in named]

    with progress("finding the layer that is rejected") as show:

        @functools.cache
        def failure(at: int) -> Exception | None:
            show(points.owner(ends[at]))
            try:
                with quiet():
                    attempt(_up_to(edges[: edges.index(ends[at]) + 1], points, trace))
            except Exception as found:
                return found
            return None

        first = _first(lambda at: failure(suspects[at]) is not None, len(suspects))
        if first < len(suspects) and failure(suspects[first] - 1) is None:
            at = suspects[first]
        else:
            at = _first(lambda at: failure(at) is not None, len(ends))
    if at in (0, len(ends)):
        return reason(error)
    owner = points.owner(ends[at])
    place = f"layer {owner!r}" if owner else "the model's own code"
    return f"in {place}, {reason(failure(at) or error)}"


def _named_in(text: str, calls: Mapping[str, Call]) -> set[str]:
    """The rows whose paths are in the text. TensorFlow may have numbered each part."""

    def pattern(name: str) -> str:
        return r"(?<![\w.-])" + "".join(rf"{re.escape(x)}(_\d+)?/" for x in name.split("/"))

    return {name for name in calls if name != ROOT and re.search(pattern(name), text)}


def _first(holds: Callable[[int], bool], total: int) -> int:
    """Or else `total`. It starts from the front, since small models are quick to convert."""
    high = 1
    while high < total and not holds(high - 1):
        high *= 2
    return bisect.bisect_left(range(total), True, high // 2, min(high, total), key=holds)


def _edges(calls: Mapping[str, Call], name: str) -> Iterator[Slot]:
    """The first input and the first output of each row below, as a pass comes by them."""
    yield Slot(name, "in", 0)
    for child in filter(calls.__contains__, calls[name].children):
        yield from _edges(calls, child)
    yield Slot(name, "out", 0)


def _up_to(edges: Sequence[Slot], points: Points, trace: Trace) -> Plan:
    """Records the tensors at these edges, and puts constants in the place of later layers."""
    passed = {(edge.row, edge.role) for edge in edges}
    feeds = {
        slot: value
        for slot, value in trace.values.items()
        if slot.role in ("out", "out_mask") and (slot.row, "out") not in passed
    }
    record = [point for point in points.comparable if (point.row, point.role) in passed]
    skipped = frozenset(name for name in trace.calls if (name, "in") not in passed)
    return Plan(frozenset(record or points.inputs), feeds, trace.calls, skipped=skipped)
