"""Turns the operations' times into each layer's time per step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from kerasdebug.events.times import LayerTimes
from kerasdebug.profiling.scopes import LayerScope, Scopes, is_backward
from kerasdebug.profiling.trace import Operations


def layer_times(
    operations: Operations,
    sizes: Mapping[int, int],
    rows: Sequence[LayerScope],
    numbered: bool,
    why_unnamed: str,
) -> LayerTimes:
    """Share the time out.

    Args:
        sizes: How many steps each mark stands for, by the first of them.
        numbered: As for `Scopes`.
        why_unnamed: The note if no operation carries a layer's name.
    """
    first, last = min(sizes), max(sizes) + sizes[max(sizes)] - 1
    # The reader leaves out the end of a trace with millions of events.
    steps = sum(sizes.get(mark, 0) for mark in operations.marks)
    if not steps:
        return LayerTimes(first, last, note="The trace holds no whole step.")
    scopes = Scopes(rows, numbered, operations.seconds.keys())
    phases: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
    unnamed, other = operations.seconds.get("", 0.0) / steps, 0.0
    for name, seconds in operations.seconds.items():
        if not (row := scopes.row_of(name)):  # The model's own row is "".
            other += seconds / steps if name else 0
        elif seconds:
            phases[is_backward(name)][row] += seconds / steps
    forward, backward = ({x.name: y[x.name] for x in rows if x.name in y} for y in phases)
    if not forward and not backward:
        return LayerTimes(first, last, note=why_unnamed)
    device = operations.device
    return LayerTimes(first, last, forward, backward, other, unnamed, scopes.merged, device)
