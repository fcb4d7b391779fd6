"""Checks an optimizer's update, with both sides given the same weights, gradients and state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Slot, Tensor
from kerasdebug.capture.step.blueprints import OptimizerVariable, state_of
from kerasdebug.capture.step.update import OTHERS, Update
from kerasdebug.checker.backward.flow import Flow
from kerasdebug.checker.passes import Passes, as_rerun
from kerasdebug.checker.splitting import bytes_of
from kerasdebug.checker.step.names import row_name
from kerasdebug.checker.step.passes import Operand, StepPasses, weight_dtypes
from kerasdebug.checker.step.results import JudgedRow, judged, rows_of
from kerasdebug.checker.step.rows import RowSpec
from kerasdebug.diff.judging.limits import LARGEST_FLOAT16_GRADIENT, Limits
from kerasdebug.diff.measure import largest_finite, rms_of
from kerasdebug.internals.keras import OPTIMIZER_STEP_COUNT

# How many arrays of a weight's size a pass holds: it and up to three slots, each as an input, a
# variable and a result, and its gradient.
_COPIES = 13
_SHARES = 6
# The first step that applies accumulated gradients may still have a rate of 0.
_LATER_STEPS = 2
# What sentences call the slots that Keras's optimizers keep under these names.
_SLOTS = {
    "momentums": "momentum",
    "velocities": "second moment",
    "adam_velocities": "second moment",
    "velocity_hats": "largest second moment",
    "model_variables_moving_average": "moving average",
}


@dataclass
class WeightGradients:
    """The unscaled gradient of each weight on the reference, by the weight's `id`.

    Attributes:
        dense: All of them.
        lookups: For a table that is only ever looked up in: the ids, and the gradient for each.
    """

    dense: dict[int, Array] = field(default_factory=dict)
    lookups: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    @staticmethod
    def of(passes: Passes, flow: Flow, penalties: Mapping[int, Array]) -> "WeightGradients":
        """Add up what each call of a shared layer, and each regularizer, contributes."""
        found = WeightGradients(dict(penalties))
        uses: dict[int, list[tuple[Array, Array] | None]] = {key: [None] for key in penalties}
        for slot in (slot for slot in flow.gradients if slot.role == "weight"):
            key = id(passes.expected.calls[slot.row].operation.weights[slot.position])
            gradient = flow.unscaled(slot)
            found.dense[key] = found.dense[key] + gradient if key in found.dense else gradient
            uses.setdefault(key, []).append(_lookup(passes, flow, slot.row))
        for key, parts in uses.items():
            if len(lookups := [part for part in parts if part]) == len(parts):
                ids, rows = zip(*lookups, strict=True)
                found.lookups[key] = np.concatenate(ids), np.concatenate(rows)
        return found


def _lookup(passes: Passes, flow: Flow, row: str) -> tuple[Array, Array] | None:
    layer, output = passes.expected.calls[row].operation, Slot(row, "out", 0)
    is_stock = type(layer).call is keras.layers.Embedding.call and not layer.lora_enabled
    if not is_stock or output not in flow.gradients:
        return None
    ids = passes.expected_array(Slot(row, "in", 0)).astype(np.int32).reshape(-1)
    return ids, flow.unscaled(output).reshape(len(ids), -1)


class UpdateChecker:
    """Checks one optimizer's update at one step.

    Args:
        optimizer: The real one.
        operation: Applies a copy of it.
        weights: Those that it updates, by their keys in `operation`.

    Attributes:
        moves_weights: Whether `check` found a step at which the optimizer changes a weight.
    """

    def __init__(self, optimizer: Any, operation: Update, weights: Mapping[str, Any]) -> None:
        self._optimizer, self._operation, self._weights = optimizer, operation, weights
        self.moves_weights = True

    def check(
        self,
        passes: Passes,
        gradients: WeightGradients,
        state: Mapping[int, Tensor],
        names: Mapping[int, str],
        limits: Limits,
    ) -> list[JudgedRow]:
        """Return a row for each weight in `names` that has a gradient, or raise `RerunFailed`."""
        weights = {k: x for k, x in self._weights.items() if id(x) in gradients.dense}
        chosen = {k: x for k, x in weights.items() if id(x) in names}
        rows: list[JudgedRow] = []
        moves_weights = not chosen
        memory = passes.memory
        # No activations are on the accelerator now, so an update may take more than a pass.
        most = min(memory.budget // 2, _SHARES * memory.share_on(passes.target))
        for group in _groups(chosen, most):
            others = [gradients.dense[id(x)] for k, x in weights.items() if k not in group]
            with as_rerun():
                held = self._state(passes, group, state)
            found: list[JudgedRow] = []
            # A step that only accumulates, or has a rate of 0, would hide a wrong formula.
            for _ in range(1 + _LATER_STEPS):
                arguments = self._arguments(passes, group, gradients, held, others)
                step = StepPasses.of(passes, {"update": (self._operation, arguments)})
                specs = [*self._specs(step, group, {k: x for k, (x, _) in held.items()}, names)]
                latest = judged(rows_of(step, {"update": specs}), limits)
                found = [*map(_with_later, found, latest)] if found else latest
                is_done = any(map(_moves_or_fails, latest))
                step.release(keep={next(iter(spec.tensors)) for spec in specs})
                if is_done:
                    moves_weights = True
                    break
                held = _at_next_applying_step(passes, held)
            # A fault holds on to its group's arrays, and the first one speaks for the others.
            is_later = any(row.fault for row in rows)
            rows += [replace(row, fault=None) if is_later else row for row in found]
        self.moves_weights = moves_weights
        return rows

    def _state(
        self, passes: Passes, group: Mapping[str, Any], state: Mapping[int, Tensor]
    ) -> dict[str, tuple[OptimizerVariable, Tensor]]:
        """Return the optimizer's variables for these weights, each with its value."""
        held = state_of(self._optimizer, group)
        if not self._optimizer.built:  # Its first step would create the slots, so a copy does.
            values = {key: passes.subject.weights[id(weight)] for key, weight in group.items()}
            with passes.backend.isolated(()):
                held = state_of(*self._operation.built_for(values, holds_values=True)) | held
        return {
            key: (
                x,
                state[id(x.variable)]
                if id(x.variable) in state
                else passes.backend.hold(x.variable),
            )
            for key, x in sorted(held.items())
        }

    def _arguments(
        self,
        passes: Passes,
        group: Mapping[str, Any],
        gradients: WeightGradients,
        held: Mapping[str, tuple[OptimizerVariable, Tensor]],
        others: list[Array],
    ) -> dict[str, Any]:
        dtypes = weight_dtypes(passes, group.values())
        values = {
            k: Operand(passes.subject.weights[id(x)], dtypes[id(x)]) for k, x in group.items()
        }
        dense = {key: Operand(gradients.dense[id(x)]) for key, x in group.items()}
        lookups = {
            k: tuple(map(Operand, gradients.lookups[id(x)]))
            for k, x in group.items()
            if id(x) in gradients.lookups
        }
        state = {}
        for key, (each, value) in held.items():
            weight = group.get(each.weight or "")
            follows_weight = weight is not None and each.variable.dtype == weight.dtype
            if each.attribute == "dynamic_scale" and any("float16" in x for x in dtypes.values()):
                value = _without_overflow(
                    passes.backend.to_numpy(value), [x.value for x in dense.values()]
                )
            state[key] = Operand(value, dtypes[id(weight)] if follows_weight else None)
        inner = getattr(self._optimizer, "inner_optimizer", self._optimizer)
        if others and inner.global_clipnorm:
            norm = math.sqrt(sum(rms_of(gradient) ** 2 * gradient.size for gradient in others))
            values[OTHERS] = Operand(np.zeros(1, np.float32), next(iter(dtypes.values())))
            dense[OTHERS] = Operand(np.array([norm], np.float32))
        return {"values": values, "state": state, "gradients": dense, "lookups": lookups}

    def _specs(
        self,
        step: StepPasses,
        group: Mapping[str, Any],
        held: Mapping[str, OptimizerVariable],
        names: Mapping[int, str],
    ) -> Iterator[RowSpec]:
        given, (new_values, new_state) = step.arguments_of("update"), step.results_of("update")
        keys: dict[str, list[str]] = {name: [] for name in group}
        for key, each in held.items():  # The step count and its like go into the first row.
            keys[each.weight or next(iter(group))].append(key)
        inner = getattr(self._optimizer, "inner_optimizer", self._optimizer)
        settings = {k: x for k, x in vars(inner).items() if isinstance(x, float)}
        for name, weight in group.items():
            tensors = {new_values[name]: "the weight"}
            tensors |= {new_state[key]: _describe(held[key]) for key in keys[name]}
            before = [given["values"][name], *(given["state"][key] for key in keys[name])]
            old = {slot: step.plain.values[x] for slot, x in zip(tensors, before, strict=True)}
            shortcuts = ["sparse"] if name in given["lookups"] else []
            yield RowSpec(
                row_name("update", names[id(weight)]),
                "update",
                type(inner).__name__,
                tensors,
                old,
                shortcuts,
                settings,
            )


def _moves_or_fails(row: JudgedRow) -> bool:
    """A row that is ok shows its weight."""
    if row.outcome.verdict != "ok" or row.shown is None:
        return True
    return bool(row.shown.pair().reference.any())


def _with_later(first: JudgedRow, later: JudgedRow) -> JudgedRow:
    """Keep the row of the real step, unless the later step has something to report."""
    if later.outcome.verdict == "ok":
        return first
    metrics = later.record.forward
    metrics = replace(metrics, cause=f"at the next step that moves weights, {metrics.cause}")
    return replace(later, record=replace(later.record, forward=metrics))


def _at_next_applying_step(
    passes: Passes, held: Mapping[str, tuple[OptimizerVariable, Tensor]]
) -> dict[str, tuple[OptimizerVariable, Tensor]]:
    """Return this state with its step counts moved on to the next step that applies gradients."""
    moved = dict(held)
    for key, (each, value) in held.items():
        if each.attribute == OPTIMIZER_STEP_COUNT:
            count, period = passes.backend.to_numpy(value), each.owner.gradient_accumulation_steps
            ahead = period - (int(count) + 1) % period if period else 1
            moved[key] = each, np.asarray(count + ahead, count.dtype)
    return moved


def _groups(weights: Mapping[str, Any], most_bytes: int) -> Iterator[dict[str, Any]]:
    """Yield as many weights at a time as can be updated in so many bytes, and at least one."""
    group: dict[str, Any] = {}
    taken = 0
    for key, weight in weights.items():
        size = _COPIES * bytes_of(weight.shape, weight.dtype)
        if group and taken + size > most_bytes:
            yield group
            group, taken = {}, 0
        group[key] = weight
        taken += size
    if group:
        yield group


def _without_overflow(scale: Array, gradients: list[Array]) -> Array:
    """Return a loss scale at which float16 holds these gradients, as training would soon have."""
    fitting = LARGEST_FLOAT16_GRADIENT / (largest_finite(gradients) or 1.0)
    return np.asarray(min(float(scale), 2.0 ** math.floor(math.log2(fitting))), np.float32)


def _describe(held: OptimizerVariable) -> str:
    attribute = held.attribute.strip("_")
    return f"{type(held.owner).__name__}'s {_SLOTS.get(attribute, attribute.replace('_', ' '))}"
