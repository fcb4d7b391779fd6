"""Runs the backward passes of a check, and gives each row's metrics."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Plan, Pull, Slot, Tensor
from kerasdebug.capture.objective import Objective
from kerasdebug.checker.backward.edges import Edges, edges_of, gradient_format
from kerasdebug.checker.backward.flow import Flow, FlowFinder
from kerasdebug.checker.backward.row import Arrays, Look, RowGradients
from kerasdebug.checker.looks import row_metrics
from kerasdebug.checker.passes import Passes
from kerasdebug.diff import gradients
from kerasdebug.diff.gradients import Trials, is_lost, largest_of, rms_of, undecided
from kerasdebug.diff.judging.causes import RAISES, Judgement, unchecked
from kerasdebug.diff.measure import pooled_difference, relative_error
from kerasdebug.diff.records import FAULTS, Metrics
from kerasdebug.errors import brief
from kerasdebug.targets.protocol import Target, ends_the_check


class GradientJudge:
    """Judges the gradients of successive checks of one model on one target.

    What takes extra passes to learn about a row is kept for the later checks.
    """

    def __init__(self, probe: Target, tolerance: float) -> None:
        self._probe = probe
        self._tolerance = tolerance
        self._flows = FlowFinder()
        self._masked: set[str] = set()  # Rows whose decisions flip.
        self._raised: dict[str, str] = {}
        self._trials: dict[tuple[str, bool], Trials] = {}

    def judge(
        self,
        passes: Passes,
        forward: Mapping[str, Judgement],
        objective: Objective,
        carried_feeds: Mapping[Slot, Tensor],
    ) -> dict[str, Metrics]:
        """Give the metrics of each row in `forward` that a gradient passes through."""
        try:
            edges, flow = self._reference_flow(passes, objective)
        except Exception as error:
            if ends_the_check(error):
                raise
            gap = unchecked(f"the model has no gradient on the reference ({brief(error)}).")
            return dict.fromkeys(forward, _unmeasured(gap))
        edges = {
            name: row
            for name, row in edges.items()
            if name in forward and name in passes.own.calls and not passes.own.calls[name].error
            if any(slot in flow.gradients for slot in row.given)
        }
        results = dict(self._judge_rows(passes, edges, flow, forward))
        carried = self._carried_errors(passes, edges, flow, carried_feeds)
        return {
            name: replace(metrics, carried_error=carried.get(name, math.nan))
            for name, metrics in results.items()
        }

    def _reference_flow(
        self, passes: Passes, objective: Objective
    ) -> tuple[dict[str, Edges], Flow]:
        edges = edges_of(passes.expected, objective.reaches_inputs)
        try:
            return edges, self._flows.find(passes, edges, objective)
        except Exception as error:
            if ends_the_check(error) or not objective.reaches_inputs:
                raise
            # Preprocessing needn't have a gradient.
            return self._reference_flow(passes, replace(objective, reaches_inputs=False))

    def _judge_rows(
        self,
        passes: Passes,
        edges: Mapping[str, Edges],
        flow: Flow,
        forward: Mapping[str, Judgement],
    ) -> Iterator[tuple[str, Metrics]]:
        given = {name: _Given(passes, name, row, flow) for name, row in edges.items()}
        for name in self._masked & given.keys():
            given[name].mask()
        waiting = list(edges)
        while waiting:
            actual = self._own_gradients(passes, edges, given, waiting)
            names, waiting = waiting, []
            for name in names:
                passes.memory.trim()
                if name in self._raised:
                    cause = f"its gradient raised on the target ({self._raised[name]})."
                    yield name, _unmeasured(Judgement("unchecked", RAISES, cause))
                    continue
                flowed = given[name].flow.gradients
                parts = name, edges[name], given[name].seeds, flowed
                row = RowGradients(passes, self._probe, self._tolerance, *parts)
                look = None if given[name].is_masked else row.look(flowed, actual)
                has_flips = look and look.may_have_flipped and forward[name].verdict == "ok"
                if has_flips and given[name].mask():
                    self._masked.add(name)
                    waiting.append(name)
                    continue
                judgement, look = self._judge_row(row, look, actual, given[name], forward[name])
                if judgement.verdict == "wrong":
                    judgement = self._explain(name, row, look)
                elif judgement.verdict == "ok":
                    judgement = _judge_size(look, given[name])
                yield name, _metrics(judgement, look)

    def _judge_row(
        self,
        row: RowGradients,
        first: Look | None,
        actual: Arrays,
        given: "_Given",
        forward: Judgement,
    ) -> tuple[Judgement, Look]:
        """Every fault is just `wrong` here."""
        if first and first.agrees:
            return Judgement("ok"), first
        first = first or row.look(actual, actual)
        if forward.verdict != "ok":
            state = "at fault" if forward.verdict in FAULTS else "unchecked"
            return unchecked(f"its forward pass is {state}."), first
        try:
            look = row.second_look(actual)
        except Exception as error:
            if ends_the_check(error):
                raise
            return unchecked(f"its gradient raised when it was run alone ({brief(error)})."), first
        if look.agrees:
            return Judgement("ok"), look
        if row.has_nonfinite_operands():
            return unchecked("its gradient differs, but it is fed NaN or Inf already."), look
        if given.is_lost:
            return unchecked(_FED_LOST), look
        return Judgement("wrong"), look

    def _explain(self, name: str, row: RowGradients, look: Look) -> Judgement:
        key = name, look.measured[look.worst].nonfinite > 0
        if key not in self._trials:
            try:
                self._trials[key] = row.trials(look.worst)
            except Exception as error:  # The fault stands, without a cause.
                if ends_the_check(error):
                    raise
                self._trials[key] = Trials()
        return gradients.judge_gradient(row.evidence(look, self._trials[key]))

    def _own_gradients(
        self,
        passes: Passes,
        edges: Mapping[str, Edges],
        given: Mapping[str, "_Given"],
        names: Collection[str],
    ) -> dict[Slot, Array]:
        """One pass for all rows. If it raises, it is halved until the rows to blame are found."""
        plan = passes.own_plan

        def run(rows: list[str]) -> dict[Slot, Array]:
            seeds = {slot: seed for name in rows for slot, seed in given[name].seeds.items()}
            shapes = {slot: shape for name in rows for slot, shape in edges[name].wanted.items()}
            try:
                pulled = replace(plan, pull=Pull(seeds, shapes, is_cut=True))
                found = passes.run(passes.target, pulled).values if rows else {}
            except Exception as error:
                if ends_the_check(error):
                    raise
                if len(rows) > 1:
                    return run(rows[: len(rows) // 2]) | run(rows[len(rows) // 2 :])
                self._raised[rows[0]] = brief(error)
                return {}
            wanted = (slot for name in rows if name in names for slot in edges[name].wanted)
            return {s: passes.backend.to_numpy(found[s]) for s in wanted if s in found}

        # Always the same rows, so that a compiled pass is used again.
        return run([name for name in edges if name not in self._raised])

    def _carried_errors(
        self, passes: Passes, edges: Mapping[str, Edges], flow: Flow, feeds: Mapping[Slot, Tensor]
    ) -> dict[str, float]:
        is_bridged = any(slot.role == "out" for slot in feeds)
        if is_bridged or self._raised or not edges:  # The gradient doesn't get through.
            return {}
        shapes = {slot: shape for row in edges.values() for slot, shape in row.wanted.items()}
        plan = Plan(feeds=feeds, guide=passes.expected.calls, pull=Pull(flow.start, shapes))
        found = passes.run(passes.target, plan).values

        def error(row: Edges) -> float:
            passes.memory.trim()
            slots = [slot for slot in row.wanted if slot in flow.gradients]
            # An input's gradient is what goes on. A weight's may be zero in theory.
            slots = [slot for slot in slots if slot.role != "weight"] or slots[:1]
            errors = (
                relative_error(flow.gradients[slot], passes.backend.to_numpy(found[slot]))
                if slot in found
                else float(flow.gradients[slot].any())
                for slot in slots
            )
            return max(errors, default=0.0)

        return {name: error(row) for name, row in edges.items()}


_FED_LOST = "it is fed a gradient that float16 has already lost."


class _Given:
    """The reference's gradients for one row, without what would only make the sides differ."""

    def __init__(self, passes: Passes, name: str, edges: Edges, flow: Flow) -> None:
        self.format = gradient_format(passes, name, edges)
        self.flow = flow = flow.lifted_for(edges) if self.format.name == "float16" else flow
        self.seeds = {slot: flow.gradients[slot] for slot in edges.given if slot in flow.gradients}
        self.is_masked = False
        self.has_nonfinite = False
        self._passes = passes
        self._name = name
        passes.memory.trim()
        for slot, seed in self.seeds.items():
            if not math.isfinite(largest_of([seed])):
                self._zero(slot, ~np.isfinite(seed))
                self.has_nonfinite = True

    def mask(self) -> bool:
        """Zero the gradient where the sides' outputs leave the slope open. Say if there is any."""
        passes, found = self._passes, False
        for slot in filter(passes.own.values.__contains__, self.seeds):
            places = undecided(*passes.pair(slot), passes.number_format(self._name))
            if places is not None and slot.role != "loss" and self.seeds[slot][places].any():
                self._zero(slot, places)
                found = True
        return found

    @functools.cached_property
    def is_lost(self) -> bool:
        """Whether its gradient was lost before it arrived. One from the loss is its own affair."""
        calls, first = self._passes.own.calls, self.flow.start.values()
        return any(
            is_lost(self.flow.gradients[slot], calls[slot.row].dtypes.get(slot))
            and not any(np.array_equal(self.flow.gradients[slot], start) for start in first)
            for slot in self.seeds
            if slot.row in calls
        )

    def _zero(self, slot: Slot, places: Array) -> None:
        self.seeds[slot] = np.where(places, 0, self.seeds[slot])
        self.is_masked = True


def _judge_size(look: Look, given: _Given) -> Judgement:
    """Gradients that agree prove nothing if zeros would agree too."""
    if not any(found.reference_rms for found in look.measured.values()) and given.is_masked:
        cause = "its outputs are saturated, where 16 bits hold nothing of the slope."
        return unchecked("it is fed a gradient of NaN or Inf." if given.has_nonfinite else cause)
    if not look.is_blind:
        return Judgement("ok")
    if all(found.is_void or not found.reference_rms for found in look.measured.values()):
        return unchecked("its gradient is nothing but NaN or Inf, on both sides.")
    largest = max(look.expected.values(), key=rms_of)
    if not is_lost(largest, given.format.name):
        return unchecked("rounding alone moves its gradient so far that zeros would pass.")
    if given.is_lost:
        return unchecked(_FED_LOST)
    if given.flow.is_real:
        return gradients.underflow(rms_of(largest), given.flow.scale)
    return unchecked("its gradient is too small for float16, beside those of the other layers.")


def _metrics(judgement: Judgement, look: Look) -> Metrics:
    slot = look.worst
    picture: Callable[[], Array] = functools.partial(
        pooled_difference, look.expected[slot], look.actual[slot], -1
    )
    found = row_metrics(judgement, look.measured[slot], look.measured[slot], math.nan, picture)
    return replace(found, channel_ratio=math.nan, element_ratio=math.nan)


def _unmeasured(judgement: Judgement) -> Metrics:
    return Metrics(judgement.verdict, symptom=judgement.symptom, cause=judgement.cause)
