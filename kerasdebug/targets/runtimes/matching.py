"""Finds which tensor of a converted model is which of the Keras model's. It reads no names.

Two tensors are a pair if Keras computes the one from the pairs before it. Behind a faulty layer
nothing agrees, so a tensor is tried in that layer's place, and kept if later layers then agree.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping

import numpy as np

from kerasdebug.capture.calls import Slot
from kerasdebug.diff.judging import limits
from kerasdebug.targets.runtimes.anchors import Anchors, Graphs, Pair
from kerasdebug.targets.runtimes.likeness import View

# Each trial is a pass of the Keras model.
_TRIALS_PER_GAP = 16
_FAILED_TRIALS = 64
_GUESSES_PER_POINT = 3
_SIMILAR = 0.9
_CURED = 0.5
# A tensor that spans less than this share of its quantized range was given another's.
_BORROWED_RANGE = 1 / 16

Trial = tuple[tuple[Pair, ...], tuple[Slot, ...]]  # The pairs to add, and the points to free.


class Mender:
    """Pairs a faulty layer by finding the change that makes it agree. This one knows of none.

    Attributes:
        settled: The paired points whose difference is accounted for, so no search goes on there.
    """

    def __init__(self) -> None:
        self.settled: set[Slot] = set()

    def mend(self, anchors: Anchors) -> Anchors | None:
        """Return the anchors with one more faulty layer paired or settled, if there is one."""
        return None


def match(
    graphs: Graphs,
    outputs: Mapping[Slot, View],
    show: Callable[[str], None],
    mender: Mender | None = None,
) -> Anchors:
    """Add all the pairs that can be found to those of the outputs."""
    mender = mender or Mender()
    anchors, search = Anchors(graphs, outputs), _Search()
    while True:
        show(f"{len(anchors.views)} tensors found")
        if anchors.agreeing:
            anchors = anchors.plus(anchors.agreeing)
        elif better := mender.mend(anchors) or search.bridge(anchors, mender.settled):
            anchors = better
        elif cuts := _cuts_between_kernels(anchors, mender.settled):
            anchors = anchors.plus(cuts)
        else:
            return anchors.plus((), without=_rounded_for_another(anchors))


class _Search:
    def __init__(self) -> None:
        self._failed: set[tuple[Slot, Trial]] = set()

    def bridge(self, anchors: Anchors, settled: Container[Slot]) -> Anchors | None:
        """Try tensors in the gaps before pairs that differ, until one is confirmed."""
        for end in sorted(anchors.views, key=anchors.graphs.order.__getitem__):
            if end in settled or anchors.error(end) <= limits.SAME_TENSOR["float32"]:
                continue
            for trial in itertools.islice(_distinct(_trials(anchors, end)), _TRIALS_PER_GAP):
                if (end, trial) in self._failed or len(self._failed) >= _FAILED_TRIALS:
                    continue
                tried = anchors.plus(*trial)
                if _confirms(anchors, tried, trial[0], end):
                    return _at_last_layer(tried, trial[0])
                self._failed.add((end, trial))
        return None


def _trials(anchors: Anchors, end: Slot) -> Iterator[Trial]:
    """The likeliest first."""
    graphs, points, nodes = anchors.graphs, anchors.points_before(end), anchors.nodes_before(end)
    similar = [p for p in anchors.mutual(points, _SIMILAR) if p[1].node in nodes] if nodes else []
    yield from (((pair,), ()) for pair in similar[:2])
    # Branches that meet are confirmed only together. Earlier pairs would pass untried with them.
    last = [a for a in similar if not any(graphs.point_leads_to(a[0], b) for b, _ in similar)]
    if last:
        yield tuple(last), ()
    if anchors.error(end) <= anchors.limit(end):
        return
    yield from _neighbours(anchors, end, points)
    yield from (((pair,), ()) for pair in _kernel_inputs(anchors, end)[:3])
    guesses = []
    for rank, point in enumerate(points[:_TRIALS_PER_GAP]):
        views = [v for v in graphs.tensors.views(graphs.plain[point], nodes) if v.has_shape]
        guesses += [(rank + at, point, view) for at, view in enumerate(views[:_GUESSES_PER_POINT])]
    for _, point, view in sorted(guesses, key=lambda guess: guess[0]):
        if anchors.allows(point, view):
            yield ((point, view),), ()


def _neighbours(anchors: Anchors, end: Slot, points: list[Slot]) -> Iterator[Trial]:
    """A pair before the gap may be one layer early or late, or the converter dropped a layer."""
    graphs = anchors.graphs
    sources = graphs.points.sources
    for point in [*points, end]:
        for start in filter(anchors.views.__contains__, sources[point]):
            view, shape = anchors.views[start], graphs.plain[start].shape
            for other in [point, *sources[start]]:
                if other in anchors.views or other not in graphs.plain:
                    continue
                if graphs.plain[other].shape != shape:
                    continue
                if anchors.distance(other, view) <= anchors.limit(start):
                    yield ((other, view),), (start,)
                elif other == point:
                    yield ((other, view),), ()


def _confirms(before: Anchors, after: Anchors, pairs: tuple[Pair, ...], end: Slot) -> bool:
    graphs = before.graphs
    if any(_is_made_again(before, pair, end) for pair in pairs):
        return False
    try:
        for error in (Anchors.error, Anchors.error_within_range):
            if error(after, end) <= min(after.limit(end), _CURED * error(before, end)):
                return True
    except Exception:
        return False  # The layers refuse these values.
    for point, view in after.agreeing:
        tried = [pair for pair in pairs if graphs.node_leads_to(pair[1].node, view.node)]
        # A copy of the tried tensor agrees whatever that is.
        is_copy = any(_is_same(after, point, other) for _, other in tried)
        is_new = after.distance(point, view) <= _CURED * before.distance(point, view)
        if tried and is_new and not is_copy:
            return True
    return False


def _is_made_again(anchors: Anchors, pair: Pair, end: Slot) -> bool:
    """Whether the tried tensor is the end's own, before it is decoded from int8.

    A ReLU leaves its own output as it is, so that tensor would pass for the ReLU's input.
    """
    (point, view), graphs, last = pair, anchors.graphs, anchors.views[end].node
    is_decoded = graphs.nodes[last].sources == (view.node,) and graphs.nodes[last].scale
    values, plain = graphs.tensors.values, graphs.plain
    if not (is_decoded and np.array_equal(values[view.node], values[last])):
        return False
    # A layer that only hands its input on, as Dropout does, has just that tensor for its input.
    return not np.array_equal(plain[point].ravel(), plain[end].ravel())


def _is_same(anchors: Anchors, point: Slot, view: View) -> bool:
    return anchors.distance(point, view) <= limits.SAME_TENSOR["float32"]


def _at_last_layer(anchors: Anchors, pairs: tuple[Pair, ...]) -> Anchors:
    """A fused ReLU leaves its own output as it is, so the layer before it passes a trial too."""
    graphs, taken = anchors.graphs, {*anchors.views, *dict(anchors.agreeing)}
    moved = anchors
    for start, view in pairs:
        last = start
        for point in graphs.plain:
            is_next = graphs.points.sources[point] == [last] and point not in taken
            has_shape = graphs.plain[point].shape == graphs.plain[start].shape
            if is_next and has_shape and _is_same(anchors, point, view):
                last = point
        if last != start:
            moved = moved.plus([(last, view)], without=[start])
    return moved


def _kernel_inputs(anchors: Anchors, end: Slot) -> list[Pair]:
    """Pair the inputs of the gap's matrices and filters, by the sizes and order of these.

    Converters fold what follows such a layer into it, and seldom what comes before.
    """
    graphs = anchors.graphs
    ours: defaultdict[int, list[Slot]] = defaultdict(list)
    theirs = defaultdict(list)
    for point in [*anchors.points_before(end), end]:
        if point in graphs.points.kernels:
            ours[graphs.points.kernels[point]] += graphs.points.sources[point][:1]
    for at in [*anchors.nodes_before(end), anchors.views[end].node]:
        for size in graphs.nodes[at].weights[:1]:
            theirs[size].append(graphs.nodes[at].sources[0])
    found: dict[Slot, View] = {}
    for size in (size for size in ours if len(ours[size]) == len(theirs[size])):
        for point, node in zip(ours[size], theirs[size], strict=True):
            if point in graphs.plain and point not in anchors.views and node not in anchors.claimed:
                views = graphs.tensors.views(graphs.plain[point], [node])
                views.sort(key=lambda v: (not v.has_shape, anchors.distance(point, v) > _SIMILAR))
                if views and anchors.plus(found.items()).allows(point, views[0]):
                    found[point] = views[0]
    return sorted(found.items(), key=lambda pair: graphs.order[pair[0]])


def _cuts_between_kernels(anchors: Anchors, settled: Container[Slot]) -> list[Pair]:
    """Where layer after layer has other weights, no trial can be confirmed. Go by structure."""
    kernels = anchors.graphs.points.kernels
    return [
        (point, view)
        for end in anchors.views
        if end not in settled and anchors.error(end) > anchors.limit(end)
        for point, view in _kernel_inputs(anchors, end)
        if any(each in kernels for each in [point, *anchors.points_before(point)])
    ]


def _rounded_for_another(anchors: Anchors) -> list[Slot]:
    """An operator that needs one scale for all its inputs has their makers round to it.

    That rounding is the operator's doing, so such a maker counts as fused with it.
    """
    graphs, found = anchors.graphs, []
    readers = defaultdict(list)
    for node in graphs.nodes:
        for source in node.sources:
            readers[source].append(node)
    for point, view in anchors.views.items():
        scale, nodes = graphs.nodes[view.node].scale, readers[view.node]
        if scale and nodes and all(len(n.sources) > 1 and n.scale == scale for n in nodes):
            low, high = scale.ends
            value = anchors.values[point]
            if value.max(initial=0) - value.min(initial=0) < _BORROWED_RANGE * (high - low):
                found.append(point)
    return found


def _distinct(trials: Iterator[Trial]) -> Iterator[Trial]:
    seen: set[Trial] = set()
    for trial in trials:
        if trial not in seen:
            seen.add(trial)
            yield trial
