"""Runs one row alone on both sides, with each statement fed the reference's operands."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Pull, Slot, Statement
from kerasdebug.capture.statements.watcher import text_of
from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.replay import LayerReplay
from kerasdebug.diff.judging.limits import FORMATS, NumberFormat, coarsest, jitters_for
from kerasdebug.diff.judging.questions import Arrays
from kerasdebug.diff.rounding import jitter_size, measure_sensitivity, rounded
from kerasdebug.targets.protocol import Target


@dataclass(frozen=True)
class Span:
    """A statement, and the slots around it that both sides have.

    Attributes:
        statement: The statement.
        taken: What it computes from.
        made: What it computes.
        is_exact: False if an error between these slots may be another line's.
    """

    statement: Statement
    taken: Sequence[Slot]
    made: Sequence[Slot]
    is_exact: bool


class StatementPasses:
    """The runs that all the statements of a faulty row share.

    Attributes:
        reference: The side that is taken to be right.
        target: The side that is checked.
        plain: The reference's values with no statement fed, and the row's tensor at fault.
        exact: Those of them that the statements of both sides are fed.
        expected: The reference's values when it is fed.
        own: The target's.
        dtypes: The target's dtype of each slot.
        spans: The statements in the order in which they ran.
    """

    def __init__(self, fault: FaultyCall) -> None:
        self._fault, self._passes = fault, fault.passes
        self.reference, self.target = fault.passes.reference, fault.passes.target
        self._replay = LayerReplay(fault.passes, fault.call_name)
        self._files: dict[str, str] = {}
        first, self.plain = self._run(self.reference, {})
        self._files = {x.file: text_of(x.file) for x in first if x.file}
        self._first_dtypes = {slot: dtype for x in first for slot, dtype in x.dtypes.items()}
        second, self.own = self._run(self.target, {s: self.plain[s] for s in self._first_dtypes})
        self.dtypes = {slot: dtype for x in second for slot, dtype in x.dtypes.items()}
        self.exact = {slot: self.plain[slot] for slot in self._first_dtypes if slot in self.dtypes}
        # A fed tensor may lack what a backend attaches to it, so the reference is fed too.
        first, self.expected = self._run(self.reference, self.exact)
        self.spans = [*self._spans(first, second)]

    def on_reference(self, feeds: Arrays) -> Arrays:
        """Return the values of a run on the reference, with these slots fed."""
        return self._run(self.reference, feeds)[1]

    def gradients(
        self, side: Target, feeds: Arrays, seeds: Arrays, shapes: Mapping[Slot, tuple[int, ...]]
    ) -> Arrays:
        """Return the gradients at the slots in `shapes`. None passes through a slot that is fed."""
        pull = Pull(seeds, shapes, self._passes.shared_rows)
        return self._run(side, feeds, pull)[1]

    def number_format(self, span: Span) -> NumberFormat:
        """Return a statement's format. A 16-bit layer may compute some of them in float32."""
        slots = [*span.taken, *span.made]
        found = coarsest(x[slot] for x in (self.dtypes, self._first_dtypes) for slot in slots)
        whole = self._passes.number_format(self._fault.call_name)
        return whole if whole.switch and whole.step > found.step else found

    @functools.cached_property
    def float_shapes(self) -> dict[Slot, tuple[int, ...]]:
        """The shapes of the slots that can have a gradient."""
        return {slot: x.shape for slot, x in self.exact.items() if self.dtypes[slot] in FORMATS}

    @functools.cached_property
    def rounded_operands(self) -> Arrays:
        """`exact` as the target rounds it."""
        return {slot: rounded(x, [self.dtypes[slot]]) for slot, x in self.exact.items()}

    @functools.cached_property
    def on_rounded_operands(self) -> Arrays:
        """The reference's values from those."""
        return self.on_reference(self.rounded_operands)

    @functools.cached_property
    def sensitivity(self) -> Arrays:
        """How far each value moves per unit of relative change in its statement's operands."""
        operands = self.rounded_operands
        return measure_sensitivity(
            lambda change: self.on_reference({slot: change(x) for slot, x in operands.items()}),
            self.on_rounded_operands,
            jitters_for(x.size for x in operands.values()),
            jitter_size(coarsest(self._first_dtypes.values()).name),
        )

    def _run(
        self, side: Target, feeds: Arrays, pull: Pull | None = None
    ) -> tuple[Sequence[Statement], dict[Slot, Array]]:
        fault = self._fault
        wanted = [fault.key] if fault.key and not fault.gradient else []
        subject, plan = self._replay.request(self._replay.exact, wanted)
        plan = replace(plan, feeds={**plan.feeds, **feeds}, pull=pull, source_files=self._files)
        trace = side.run(subject, plan)
        values = {slot: self._passes.backend.to_numpy(x) for slot, x in trace.values.items()}
        return trace.calls[fault.call_name].statements, values

    def _spans(self, first: Sequence[Statement], second: Sequence[Statement]) -> Iterator[Span]:
        shared = {x.name for x in first} & {x.name for x in second}
        lone = [*self._one_sided(second, shared), *self._one_sided(first, shared)]
        # The call itself comes first, for its arguments, but its result is read last.
        for statement in [x for x in second if x.name in shared]:
            slots = [x for x in statement.dtypes if x in self.exact and x in self.expected]
            taken, made = ([x for x in slots if x.role == role] for role in ("in", "out"))
            if statement is not second[0]:
                yield from (span for span in lone if span.made[0] in taken)
            yield Span(statement, taken, made, not statement.may_inherit)
        yield from (span for span in lone if span.made[0] in second[0].dtypes)

    def _one_sided(self, side: Sequence[Statement], shared: set[str]) -> Iterator[Span]:
        """A line that only one side runs shows in the operands of those that read its value."""
        sources = {slot: source for x in side for slot, source in x.sources.items()}
        makers = {slot: x for x in side for slot in x.dtypes}

        def origins(statement: Statement) -> Iterator[Slot]:
            """Where its operands come from, leaving out the functions that it calls."""
            return (
                source
                for source in statement.sources.values()
                if not makers[source].name.startswith(f"{statement.name}/")
            )

        for statement in (x for x in side if x.name not in shared):
            made = [s for s, x in sources.items() if s in self.exact and makers[x] is statement]
            taken, waiting, is_exact = set(), {*origins(statement)}, not statement.may_inherit
            while waiting:
                taken.add(source := waiting.pop())
                if makers[source].name not in shared:
                    waiting |= {*origins(makers[source])} - taken
                    is_exact = False
            if made:
                yield Span(statement, sorted(taken & self.exact.keys()), made, is_exact)
