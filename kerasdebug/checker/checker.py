"""Runs the checks of one model on one target, and puts each into a report."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import ROOT, Call, Plan, Slot, Tensor, Trace
from kerasdebug.capture.generators import own_generators_restored
from kerasdebug.capture.objective import Objective
from kerasdebug.capture.structure import RowLine, lines_of, root_computes
from kerasdebug.capture.subject import Subject
from kerasdebug.capture.watcher import interceptions
from kerasdebug.capture.wiring import untangled
from kerasdebug.checker import coverage, masked_steps
from kerasdebug.checker.backward.runner import BackwardRunner
from kerasdebug.checker.bisection import Bisection
from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.faults.follow_up import FollowUp
from kerasdebug.checker.group_rows import GroupRow, SharedSensitivity, is_group
from kerasdebug.checker.layer_rows import LayerRow
from kerasdebug.checker.memory import Memory
from kerasdebug.checker.options import Options
from kerasdebug.checker.outputs import model_outputs, why_outputs_are_unchecked
from kerasdebug.checker.passes import Passes
from kerasdebug.checker.sides import (
    Sides,
    SideSpec,
    TargetFailed,
    open_sides,
    run_reference,
    running_on,
)
from kerasdebug.checker.step.results import JudgedRow
from kerasdebug.checker.step.runner import Step, StepRunner
from kerasdebug.diff.judging import harm
from kerasdebug.diff.judging.forward import judge_rows
from kerasdebug.diff.judging.gradients import GradientResult
from kerasdebug.diff.judging.limits import Limits
from kerasdebug.diff.judging.model_outputs import OutputJudge
from kerasdebug.diff.judging.outcomes import Outcome
from kerasdebug.diff.judging.questions import Row
from kerasdebug.diff.measure import relative_error
from kerasdebug.diff.records import FAULTS, LayerDiff, LayerValues, Metrics
from kerasdebug.diff.report import Report
from kerasdebug.errors import UsageError, brief
from kerasdebug.progress import progress
from kerasdebug.targets.protocol import Target, ends_the_check


class Checker:
    """Compares a target with a reference. It keeps its compiled passes from check to check.

    Args:
        backend: The running backend.
        places: The reference and the target.
        options: The user's.
        shares_weights: Whether a second model takes the subject's weights for its own.
    """

    def __init__(
        self,
        backend: Backend,
        places: tuple[SideSpec, SideSpec],
        options: Options,
        shares_weights: bool = False,
    ) -> None:
        self._sides: Sides | None = None
        self._backend, self._places, self._shares_weights = backend, places, shares_weights
        self._options = options
        self._limits = Limits.with_tolerance(options.tolerance)
        self._outputs = OutputJudge(self._limits)
        self._backward = BackwardRunner(self._limits)
        self._bisection = Bisection()
        self._follow_up = FollowUp(self._limits, places) if options.studies_faults else None
        self._step: StepRunner | None = None
        self._is_first = True
        self._lines: dict[str, RowLine] = {}

    @property
    def target_name(self) -> str:
        """The target's name for an error message. It is not known until the first check starts."""
        return str(self._sides.target.side) if self._sides else "the target"

    @property
    def target(self) -> Target:
        """The target, once the first check has started."""
        assert self._sides is not None
        return self._sides.target

    @contextlib.contextmanager
    def used_once(self) -> Iterator[None]:
        """Close it afterwards. If a side can't go on, raise a `UsageError` that says why."""
        try:
            with progress("checking the model"):
                yield
        except TargetFailed as error:
            raise UsageError(str(error)) from error.__cause__
        except Exception as error:
            if not ends_the_check(error):
                raise
            message = f"The check on {self.target_name} could not be finished ({brief(error)})."
            raise UsageError(message) from error
        finally:
            self.close()

    def close(self) -> None:
        """Release what the two sides hold, such as another backend's process."""
        if self._sides:
            self._sides.close()

    def check(
        self, subject: Subject, objective: Objective | None, training: bool, step: Step | str
    ) -> Report:
        """Return the report of the forward pass, and with an `objective` of the backward too.

        `step` is the training step whose other parts are checked as well, or the reason that there
        is none.
        """
        if self._places[1].model_or(subject.model) is not subject.model:
            step = coverage.SECOND_MODEL
        runner = None
        if isinstance(step, Step):
            runner = self._step = self._step or StepRunner(
                self._backend, subject.model, self._limits
            )
            subject = replace(subject, step_operations=runner.prepare(step, objective))
        # Opened only now, so that a worker gets the model, the loss and the optimizer in one piece.
        sides = self._sides = self._sides or open_sides(
            self._backend, subject, self._places, self._options.keep_float32, self._shares_weights
        )
        with own_generators_restored(subject.layers), interceptions(self._backend):
            memory = Memory(self._backend, self._options.max_memory)
            with progress("running the reference"):
                plain = memory.keep(run_reference(sides.reference, subject))
            memory.measure(subject, plain)
            passes = Passes(self._backend, subject, sides, plain, memory)
            with progress("running the target"), running_on(passes.target, subject):
                _ = passes.own
            if self._is_first:
                self._validate(passes)
                self._is_first = False
            with progress("comparing") as show:
                report = self._report(passes, objective, runner, show)
        no_step = step if isinstance(step, str) else None
        left_out = coverage.left_out(
            self._backend, subject.model, sides, training, objective is not None, no_step
        )
        left_out = [*sides.reference.caveats(), *sides.target.caveats(), *left_out]
        left_out += [masked_steps.NOT_COMPARED] if passes.masked_steps.masks else []
        return replace(report, not_compared=[*left_out, *(runner.not_compared if runner else ())])

    def _validate(self, passes: Passes) -> None:
        if self._options.layers:
            self._options.layers.require_matches(passes.expected.calls, passes.subject.model.name)
        passes.reference.require_really_ran(passes.expected, "reference")
        passes.target.require_really_ran(passes.own, "target")

    def _report(
        self,
        passes: Passes,
        objective: Objective | None,
        step: StepRunner | None,
        show: Callable[[str], None],
    ) -> Report:
        calls, layers = passes.expected.calls, self._options.layers
        selected = layers.select(calls, passes.subject.model.name) if layers else set(calls)
        shared = SharedSensitivity(passes)

        def row_of(name: str) -> Row:
            return (
                GroupRow(passes, name, shared) if is_group(passes, name) else LayerRow(passes, name)
            )

        show("layers")
        # A quantized row is weighed against all the others, so no such row is left out.
        names = (name for name in calls if name in selected or is_group(passes, name))
        judged = judge_rows(map(row_of, names), self._limits)
        outcomes = {name: outcome for name, outcome in judged.items() if name in selected}

        show("the model's outputs")
        feeds = _carried_feeds(passes, outcomes)
        watched = {slot for name in selected for slot in calls[name].slots("out")}
        plan = Plan(frozenset({*passes.output_slots, *watched}), feeds, calls)
        with running_on(passes.target, passes.subject):
            carried = passes.run(passes.target, plan)
        output = self._judge_outputs(passes, carried, feeds, judged)
        if not any(outcome.verdict in FAULTS for outcome in judged.values()):
            is_unexplained = output.verdict in FAULTS and not layers
            if found := is_unexplained and self._bisection.find(passes, output, carried, feeds):
                name, error, is_fusion_fault = found
                outcomes[name] = harm.blame_bisected(
                    row_of(name), outcomes[name], output, error, is_fusion_fault
                )
            else:
                error = output.carried_error
                outcomes |= harm.blame_rounded_operands(outcomes, row_of, error, self._limits)
        forward = {
            name: outcome.metrics(_carried_error(passes, carried, name), row_of(name).pair)
            for name, outcome in outcomes.items()
        }
        passes.memory.release(carried)
        del carried
        show("the loss")
        before_backward = step.check_forward(passes, outcomes) if step else outcomes
        gradients: dict[str, GradientResult] = {}
        flow = None
        if objective:
            show("gradients")
            gradients, flow = self._backward.check(passes, before_backward, objective, feeds)
        if step:
            show("updates and metrics")
            step.check_updates_and_metrics(passes, flow)
        return self._assemble(
            passes, outcomes, forward, gradients, output, step.finish() if step else []
        )

    def _judge_outputs(
        self,
        passes: Passes,
        watched: Trace,
        feeds: Mapping[Slot, Tensor],
        rows: Mapping[str, Outcome],
    ) -> Metrics:
        target, plan = (
            passes.target,
            Plan(frozenset(passes.output_slots), feeds, passes.plain.calls),
        )
        with running_on(target, passes.subject):
            unwatched = watched if target.is_eager else target.run(passes.subject, plan)
        if reason := why_outputs_are_unchecked(passes, unwatched, feeds):
            return Metrics("unchecked", cause=reason)
        return self._outputs.judge(model_outputs(passes, unwatched, watched, feeds), rows)

    def _assemble(
        self,
        passes: Passes,
        outcomes: Mapping[str, Outcome],
        forward: Mapping[str, Metrics],
        gradients: Mapping[str, GradientResult],
        output: Metrics,
        step_rows: Sequence[JudgedRow],
    ) -> Report:
        calls = passes.expected.calls
        if list(self._lines) != list(calls):
            run = functools.partial(passes.probe.run, passes.subject)
            self._lines = lines_of(untangled(self._backend, run, passes.plain))
        rows, slots, faults = [], {}, {}
        backward = {name: result.metrics for name, result in gradients.items()}
        has_root = ROOT in calls and _root_is_a_row(calls, outcomes, backward.get(ROOT))
        numbered = [name for name in calls if name != ROOT or has_root]
        for index, name in enumerate(numbered):
            if name in outcomes:
                slot = outcomes[name].key or next(iter(calls[name].slots("out")), None)
                row = _row(passes, index, name, slot, forward[name], self._lines[name])
                rows.append(replace(row, backward=backward.get(name)))
                slots[index] = (name, slot)
                faults[index] = FaultyCall.of(passes, name, outcomes[name], gradients.get(name))

        faults |= {index: row.fault for index, row in enumerate(step_rows, len(numbered))}
        others = {at: replace(row, fault=None) for at, row in enumerate(step_rows, len(numbered))}
        pairs = {name: result.pair for name, result in gradients.items()}

        def values(index: int) -> LayerValues | None:
            if index not in slots:
                return others[index].values() if index in others else None
            found, pair = _values(passes, *slots[index]), pairs.get(slots[index][0])
            if found is None or pair is None:
                return found
            return replace(found, gradients=(pair.reference, pair.target))

        sides = passes.reference.side, passes.target.side
        records = [each.as_record(index) for index, each in others.items()]
        report = Report(rows, *sides, output, values, step_rows=records)
        return self._follow_up.completed(report, faults) if self._follow_up else report


def _carried_feeds(passes: Passes, outcomes: Mapping[str, Outcome]) -> dict[Slot, Tensor]:
    """Share the draws, and hand on the reference's outputs for rows that raise or are random."""
    calls = passes.expected.calls
    replaced = [
        name
        for name, call in passes.own.calls.items()
        if name in calls and (call.error or (name in outcomes and outcomes[name].is_random))
    ]
    replaced += [name for name, x in calls.items() if x.left_the_cpu and x.unshared_draws]
    slots = [slot for name in replaced for slot in calls[name].slots("out")]
    return passes.with_masks_and_draws({slot: passes.expected.values[slot] for slot in slots})


def _root_is_a_row(
    calls: Mapping[str, Call], outcomes: Mapping[str, Outcome], backward: Metrics | None
) -> bool:
    """The model has a row only where its own `call` computes something, or fails."""
    root = calls[ROOT]
    if root.is_graph:
        return ROOT in outcomes and outcomes[ROOT].is_fault
    if ROOT in outcomes and outcomes[ROOT].verdict != "ok":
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
    passes: Passes, index: int, name: str, slot: Slot | None, forward: Metrics, line: RowLine
) -> LayerDiff:
    call = passes.expected.calls[name]
    tensor = slot and passes.expected.values.get(slot)
    on_target = slot and passes.own.calls.get(slot.row)
    return LayerDiff(
        index=index,
        name=passes.label(name),
        kind=type(call.operation).__name__,
        parent=call.parent or None,
        forward=forward,
        shape=() if tensor is None else tuple(int(size or 0) for size in tensor.shape),
        dtype=on_target.dtypes.get(slot, "bool") if slot and on_target else "",
        line=line.text,
        inputs=line.inputs,
    )


def _values(passes: Passes, name: str, slot: Slot | None) -> LayerValues | None:
    call = passes.expected.calls[name]
    # A graph's output is that of its last layer.
    while slot is not None and slot.role == "out" and slot not in passes.own.values:
        is_fused = slot.row in passes.own.calls and passes.own.calls[slot.row].fused_into
        slot = None if is_fused else passes.expected.calls[slot.row].sources.get(slot)
    if slot is None or (slot.role == "in" and slot not in passes.own.values):
        return None
    expected, actual = passes.pair(slot)
    inputs = tuple(map(passes.expected_array, call.slots("in")))
    return LayerValues(expected, actual, inputs, None, passes.channel_axis(slot, expected.ndim))
