"""Answers the judge's questions about one statement inside a faulty row."""

from collections.abc import Sequence

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Slot
from kerasdebug.checker.source.passes import Span, StatementPasses
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.diff.judging.questions import Arrays, GradientRow, Row, TensorPair, Variation
from kerasdebug.diff.rounding import Change


class StatementRow(Row):
    """A statement, which both sides ran on the reference's operands."""

    kind = "operation"

    def __init__(self, passes: StatementPasses, span: Span) -> None:
        self.name, self.span, self._passes = span.statement.name, span, passes

    @property
    def number_format(self) -> NumberFormat:
        return self._passes.number_format(self.span)

    def tensors(self) -> Sequence[Slot]:
        return self.span.made

    def pair(self, key: Slot) -> TensorPair:
        return TensorPair(self._passes.expected[key], self._passes.own[key])

    def rounded(self, keys: Sequence[Slot]) -> dict[Slot, tuple[Array | None, Array]]:
        found = self._passes.on_rounded_operands
        return {key: (None, found[key]) for key in keys if key in found}

    def sensitivity(self, keys: Sequence[Slot], by_scale: bool = False) -> Arrays:
        found = self._passes.sensitivity
        return {key: found[key] for key in keys if key in found}


class StatementGradients(GradientRow):
    """The gradients at a statement's operands, given the reference's at what it makes.

    Args:
        passes: Those of its row.
        span: The statement.
        flow: The reference's gradient at every slot of the row.
        reference: The reference's gradients when every statement is fed, and given its own `flow`.
    """

    def __init__(
        self, passes: StatementPasses, span: Span, flow: Arrays, reference: Arrays
    ) -> None:
        self.forward, self._passes, self._flow = StatementRow(passes, span), passes, flow
        self.number_format, self.reference = passes.number_format(span), reference
        self.upstream = {slot: flow[slot] for slot in span.made if slot in flow}
        self.shapes = {s: passes.float_shapes[s] for s in span.taken if s in passes.float_shapes}

    def rerun(
        self, side: str, upstream: Arrays, variation: Variation, change: Change | None = None
    ) -> Arrays:
        passes = self._passes
        feeds = passes.rounded_operands
        feeds = {slot: change(x) for slot, x in feeds.items()} if change else feeds
        if side != "target":
            return passes.gradients(passes.reference, feeds, upstream, self.shapes)
        # With the same slots as in its first pass, a compiled target is not compiled again.
        seeds = {slot: upstream.get(slot, np.zeros_like(x)) for slot, x in self._flow.items()}
        return passes.gradients(passes.target, feeds, seeds, passes.float_shapes)

    def upstream_dtype(self, key: Slot) -> str | None:
        return self._passes.dtypes[key]
