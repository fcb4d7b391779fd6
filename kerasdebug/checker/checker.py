"""Runs the checks of one model on one target, and puts each into a report."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import ROOT, Call, Plan, Slot, Tensor, Trace
from kerasdebug.capture.objective import Objective
from kerasdebug.capture.structure import RowLine, lines_of, root_computes
from kerasdebug.capture.subject import Subject
from kerasdebug.capture.watcher import interceptions
from kerasdebug.capture.wiring import untangled
from kerasdebug.checker import sides as setting_up
from kerasdebug.checker.backward.judge import GradientJudge
from kerasdebug.checker.groups import GroupJudge
from kerasdebug.checker.harm import Harm
from kerasdebug.checker.intervention import Intervention
from kerasdebug.checker.looks import row_metrics
from kerasdebug.checker.memory import Memory
from kerasdebug.checker.options import Options
from kerasdebug.checker.outputs import OutputJudge, output_slots
from kerasdebug.checker.passes import Passes
from kerasdebug.checker.rows import Outcome, RowJudge
from kerasdebug.checker.sides import SideSpec
from kerasdebug.diff.judging.causes import unchecked
from kerasdebug.diff.measure import pooled_difference, relative_error
from kerasdebug.diff.records import FAULTS, LayerDiff, LayerValues, Metrics
from kerasdebug.diff.report import Report


class Checker:
    """Compares a target with a reference. It keeps its compiled passes from check to check.

    Args:
        backend: The running backend.
        subject: The first subject that will be checked.
        places: The reference and the target.
        options: The user's.
        shares_weights: Whether a second model takes the subject's weights for its own.
    """

    def __init__(
        self,
        backend: Backend,
        subject: Subject,
        places: tuple[SideSpec, SideSpec],
        options: Options,
        shares_weights: bool = False,
    ) -> None:
        self.sides = setting_up.open_sides(
            backend, subject, places, options.keep_float32, shares_weights
        )
        self._backend = backend
        self._options = options
        self._outputs = OutputJudge(self.sides.probe, options.tolerance)
        self._gradients = GradientJudge(self.sides.probe, options.tolerance)
        self._intervention = Intervention()
        self._is_first = True
        self._lines: dict[str, RowLine] = {}

    def check(self, subject: Subject, objective: Objective | None = None) -> Report:
        """Compare the forward pass, and with an `objective` the backward pass too."""
        with interceptions(self._backend):
            reference, target = self.sides.reference, self.sides.target
            memory = Memory(self._backend, self._options.max_memory)
            expected = memory.keep(setting_up.run_reference(reference, subject))
            passes = Passes.of(self._backend, subject, reference, target, expected, memory)
            if self._is_first:
                self._validate(passes)
                self._is_first = False
            return self._report(passes, objective)

    def _validate(self, passes: Passes) -> None:
        if self._options.layers:
            self._options.layers.require_matches(passes.expected.calls, passes.subject.model.name)
        passes.reference.require_really_ran(passes.expected, "reference")
        passes.target.require_really_ran(passes.own, "target")

    def _report(self, passes: Passes, objective: Objective | None) -> Report:
        calls, model_name = passes.expected.calls, passes.subject.model.name
        layers = self._options.layers
        selected = layers.select(calls, model_name) if layers else set(calls)
        judge = RowJudge(passes, self.sides.probe, self._options.tolerance)
        grouped = GroupJudge(passes, self.sides.probe, self._options.tolerance).outcomes
        outcomes = {
            name: grouped.get(name) or judge.judge(name) for name in calls if name in selected
        }
        _uncheck_hollow_graphs(outcomes, calls)

        feeds = _carried_feeds(passes, outcomes)
        finals = frozenset(output_slots(passes))
        watched = finals.union(slot for name in selected for slot in calls[name].slots("out"))
        target, subject = passes.target, passes.subject
        carried = passes.run(target, Plan(watched, feeds, calls))
        untouched = carried if target.is_eager else target.run(subject, Plan(finals, feeds, calls))
        judged = (grouped | outcomes).values()
        has_faults = any(outcome.judgement.verdict in FAULTS for outcome in judged)
        harms = [each.harm for each in judged if each.judgement.verdict == "ok" and each.harm > 0]
        output = self._outputs.judge(passes, untouched, carried, feeds, has_faults, harms)
        if output.verdict in FAULTS and not has_faults and passes.nan_weight:
            output = Metrics("unchecked", cause=f"{passes.nan_weight} has already turned NaN.")
        is_unexplained = output.verdict in FAULTS and not has_faults and not layers
        cleared = {name for name, each in outcomes.items() if each.judgement.verdict == "ok"}
        found = is_unexplained and self._intervention.find(passes, output, carried, feeds, cleared)
        if found:
            outcomes[found[0]] = replace(outcomes[found[0]], judgement=found[1])
        elif not has_faults:
            harm = Harm(passes, passes.pair, self._options.tolerance)
            outcomes |= harm.thrown_off(outcomes, output.carried_error)
        carried_errors = {name: _carried_error(passes, carried, name) for name in outcomes}
        passes.memory.release(carried)
        del carried, untouched
        backward: dict[str, Metrics] = {}
        if objective is not None:
            forward = {name: outcome.judgement for name, outcome in outcomes.items()}
            backward = self._gradients.judge(passes, forward, objective, feeds)

        if list(self._lines) != list(calls):
            run = functools.partial(self.sides.probe.run, subject)
            self._lines = lines_of(untangled(self._backend, run, passes.plain))
        rows, slots = [], {}
        has_root = ROOT in calls and _root_is_a_row(calls, outcomes, backward.get(ROOT))
        numbered = [name for name in calls if name != ROOT or has_root]
        for index, name in enumerate(numbered):
            if name in outcomes:
                outcome, line = outcomes[name], self._lines[name]
                row = _row(passes, carried_errors[name], index, name, outcome, line)
                rows.append(replace(row, backward=backward.get(name)))
                slots[index] = (name, outcome.slot)

        def values(index: int) -> LayerValues | None:
            return _values(passes, *slots[index]) if index in slots else None

        return Report(rows, passes.reference.side, target.side, output, values)


def _uncheck_hollow_graphs(outcomes: dict[str, Outcome], calls: Mapping[str, Call]) -> None:
    """A graph has no arithmetic of its own, so it is checked only as far as its layers are."""
    for name, outcome in outcomes.items():
        children = [outcomes[child] for child in calls[name].children if child in outcomes]
        verdicts = {child.judgement.verdict for child in children}
        if calls[name].is_graph and outcome.judgement.verdict == "ok" and verdicts <= {"unchecked"}:
            outcomes[name] = Outcome(unchecked("none of its layers was checked."))


def _carried_feeds(passes: Passes, outcomes: Mapping[str, Outcome]) -> dict[Slot, Tensor]:
    """Share the draws, and bridge the rows that raise or are random, which would drown the rest."""
    calls = passes.expected.calls
    bridged = [
        name
        for name, call in passes.own.calls.items()
        if name in calls and (call.error or (name in outcomes and outcomes[name].is_unrepeatable))
    ]
    slots = [slot for name in bridged for slot in calls[name].slots("out")]
    return passes.with_masks_and_draws({slot: passes.expected.values[slot] for slot in slots})


def _root_is_a_row(
    calls: Mapping[str, Call], outcomes: Mapping[str, Outcome], backward: Metrics | None
) -> bool:
    """The model has a row only where its own `call` computes something, or fails."""
    root = calls[ROOT]
    if root.is_graph:
        return False
    if ROOT in outcomes and outcomes[ROOT].judgement.verdict != "ok":
        return True
    return root_computes(calls) or (backward is not None and backward.verdict in FAULTS)


def _carried_error(passes: Passes, carried: Trace, name: str) -> float:
    passes.memory.trim()
    to_numpy = passes.backend.to_numpy
    errors = (
        relative_error(to_numpy(passes.plain.values[slot]), to_numpy(carried.values[slot]))
        for slot in passes.expected.calls[name].slots("out")
        if slot in carried.values
    )
    return max(errors, default=math.nan)


def _row(
    passes: Passes, carried_error: float, index: int, name: str, outcome: Outcome, line: RowLine
) -> LayerDiff:
    call = passes.expected.calls[name]
    slot = outcome.slot or next(iter(call.slots("out")), None)
    tensor = slot and passes.expected.values.get(slot)
    theirs = slot and passes.own.calls.get(slot.row)
    return LayerDiff(
        index=index,
        name=name or passes.subject.model.name,
        kind=type(call.operation).__name__,
        parent=call.parent or None,
        forward=_metrics(passes, outcome, carried_error),
        shape=() if tensor is None else tuple(int(size or 0) for size in tensor.shape),
        dtype=theirs.dtypes.get(slot, "bool") if slot and theirs else "",
        line=line.text,
        inputs=line.inputs,
    )


def _metrics(passes: Passes, outcome: Outcome, carried_error: float) -> Metrics:
    def picture() -> Array:
        assert outcome.slot is not None
        expected, actual = passes.pair(outcome.slot)
        return pooled_difference(expected, actual, passes.channel_axis(outcome.slot, expected.ndim))

    metrics = row_metrics(outcome.judgement, outcome.first, outcome.final, carried_error, picture)
    return replace(metrics, harm=outcome.harm)


def _values(passes: Passes, name: str, slot: Slot | None) -> LayerValues | None:
    call = passes.expected.calls[name]
    slot = slot or next(iter(call.slots("out")), None)
    # A graph's output is that of its last layer.
    while slot is not None and slot.role == "out" and slot not in passes.own.values:
        is_fused = slot.row in passes.own.calls and passes.own.calls[slot.row].fused_into
        slot = None if is_fused else passes.expected.calls[slot.row].sources.get(slot)
    if slot is None or (slot.role == "in" and slot not in passes.own.values):
        return None
    expected, actual = passes.pair(slot)
    inputs = tuple(passes.backend.to_numpy(passes.expected.values[s]) for s in call.slots("in"))
    return LayerValues(expected, actual, inputs, None, passes.channel_axis(slot, expected.ndim))
