"""Answers the judge's questions about which side of a fault is wrong."""

import contextlib
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Slot, StepOperation
from kerasdebug.capture.subject import is_keras_code, layers_of
from kerasdebug.checker.backward.rows import LayerGradients
from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.passes import as_rerun
from kerasdebug.checker.replay import LayerReplay, Operands
from kerasdebug.checker.sides import SideSpec
from kerasdebug.diff.judging.limits import NOISE_JITTER
from kerasdebug.diff.judging.questions import RerunFailed, TensorPair
from kerasdebug.diff.judging.wrong_side import (
    SIDES,
    Dispute,
    Element,
    SideVerdict,
    find_wrong_side,
)
from kerasdebug.diff.records import LayerDiff, SideName
from kerasdebug.diff.rounding import jittered
from kerasdebug.targets.local import PLAIN, LocalTarget
from kerasdebug.targets.protocol import Target
from kerasdebug.targets.words import BACKENDS, RUNTIMES


def wrong_side_of(
    row: LayerDiff, fault: FaultyCall, places: tuple[SideSpec, SideSpec]
) -> SideVerdict:
    """Return which side of a row's fault is wrong, as far as that can be told."""
    passes, key, (reference, target) = fault.passes, fault.key, places
    # An original, or the model itself, says what is right by definition.
    if key is None or target.original is not None or target.self_check:
        return SideVerdict()
    if not (fault.gradient or (key in passes.expected.values and key in passes.own.values)):
        return SideVerdict()
    dispute = _RowDispute(row, fault, is_converted=target.setup.engine in RUNTIMES)
    is_same_model = target.setup.engine in ("", *BACKENDS, *RUNTIMES) and not (
        reference.recorded or target.model_or(passes.subject.model) is not passes.subject.model
    )
    # A row that is blamed for the outputs' error may well agree by itself.
    differs_alone = getattr(row, row.phase).ratio > 1
    if not (dispute.is_from_rounding or (is_same_model and differs_alone)):
        return SideVerdict()
    # No rule says what must become of a NaN.
    return SideVerdict() if dispute.operands.has_nonfinite else find_wrong_side(dispute)


def _spread(values: Array) -> float:
    return float(values.std()) or float(np.abs(values).max()) or 1.0


def _is_stock(operation: Any) -> bool:
    parts = layers_of(operation) or [operation]
    held = (getattr(x, name, None) for x in parts for name in ("activation", "function"))
    is_quantized = any(getattr(x, "quantization_mode", None) for x in parts)
    return all(map(is_keras_code, (*map(type, parts), *filter(None, held)))) and not is_quantized


class _RowDispute(Dispute):
    """Runs the row by itself, on the two sides and on others."""

    def __init__(self, row: LayerDiff, fault: FaultyCall, is_converted: bool) -> None:
        assert fault.key is not None
        self._fault, self._passes, self._key = fault, fault.passes, fault.key
        self._replay = LayerReplay(fault.passes, fault.call_name)
        self.operands = self._replay.exact
        self.is_gradient, self.is_converted = fault.gradient is not None, is_converted
        if fault.gradient:
            self.pair = fault.gradient.look.pair(fault.key)
            self.is_narrow = fault.gradient.row.number_format.is_narrow
        else:
            self.pair = TensorPair(*fault.passes.pair(fault.key))
            self.is_narrow = fault.passes.number_format(fault.call_name).is_narrow
        self.is_narrow |= bool(fault.passes.own.calls[fault.call_name].quantized)
        is_overflow = row.verdict == "nonfinite" and self.is_narrow
        self.is_from_rounding = row.verdict == "precision" or is_overflow
        self.is_stock = _is_stock(fault.call.operation)
        plain = fault.passes.probe.side
        self.runs_own_code = next((x for x in SIDES if self._place(x).side == plain), None)
        # Only the check's own sides are given its random draws, and the dtypes of a step's inputs.
        self._runs_elsewhere = not (
            fault.call.slots("draw") or isinstance(fault.call.operation, StepOperation)
        )

    def in_wider_format(self, may_start_process: bool) -> tuple[str, Array] | None:
        backend = self._passes.backend.name
        # Switching float64 on for JAX or torch would change the training in this process.
        is_on = (
            backend == "tensorflow" or getattr(keras.config, "x64_mode", lambda: "off")() != "off"
        )
        if self._runs_elsewhere and (is_on or (may_start_process and not self.is_narrow)):
            tensors = {
                slot: x.astype(np.float64) if x.dtype.kind == "f" else x
                for slot, x in self.operands.tensors.items()
            }
            with (
                contextlib.suppress(RerunFailed),
                self._opened("" if is_on else backend, "float64") as place,
            ):
                found = self._run(place, replace(self.operands, tensors=tensors))
                if found.dtype == np.float64:
                    return "float64", found
        if self.is_narrow:
            return "float32", self._run(self._passes.probe, self.operands)
        return None

    def on_jittered_operands(self) -> TensorPair:
        moved = self.operands.changed(functools.partial(jittered, seed=0, size=NOISE_JITTER))
        return TensorPair(
            self._run(self._passes.reference, moved), self._run(self._passes.target, moved)
        )

    def moved_along(
        self, side: SideName, element: Element
    ) -> tuple[Callable[[float], float], float]:
        assert self._fault.gradient is not None
        place, upstream = self._place(side).in_float32(), self._fault.gradient.upstream
        operand, with_operand = self._operand()

        def outputs(values: Array) -> dict[Slot, Array]:
            with as_rerun():
                return self._replay.run(place, with_operand(values), [*upstream])

        def slope_over(step: float) -> float:
            moved = operand.copy()
            moved[element] += step
            after, taken = outputs(moved), float(moved[element]) - float(operand[element])
            # Outputs that don't move cancel exactly, and so add no rounding error.
            with np.errstate(all="ignore"):
                changes = (np.float64(upstream[s]) * (x - before[s]) for s, x in after.items())
                return float(sum(map(np.sum, changes)) / np.float64(taken))

        before = outputs(operand)
        return slope_over, _spread(operand)

    def gradient_beside(self, side: SideName, element: Element, share: float) -> float:
        operand, with_operand = self._operand()
        moved, least = operand.copy(), abs(float(np.spacing(operand[element])))
        moved[element] += math.copysign(max(abs(share) * _spread(operand), 2 * least), share)
        return float(self._run(self._place(side).in_float32(), with_operand(moved))[element])

    def on_third_backend(self) -> tuple[str, Array] | None:
        used = {self._place(side).side.words.split("+")[0] for side in SIDES}
        others = [x for x in BACKENDS if x not in used and importlib.util.find_spec(x)]
        if not (len(used & {*BACKENDS}) == 2 and others and self.is_stock and self._runs_elsewhere):
            return None
        with self._opened("" if others[0] == self._passes.backend.name else others[0]) as place:
            return others[0], self._run(place, self.operands)

    def _place(self, side: SideName) -> Target:
        return self._passes.reference if side == "reference" else self._passes.target

    def _operand(self) -> tuple[Array, Callable[[Array], Operands]]:
        """Return the operand whose gradient is at fault, and a way to replace it."""
        exact, key = self.operands, self._key
        if key.role != "weight":
            return exact.tensors[key], lambda x: replace(exact, tensors={**exact.tensors, key: x})
        weight = id(self._fault.call.operation.weights[key.position])
        return exact.weights[weight], lambda x: replace(exact, weights={**exact.weights, weight: x})

    def _run(self, place: Target, operands: Operands) -> Array:
        with as_rerun():
            if evidence := self._fault.gradient:
                assert isinstance(evidence.row, LayerGradients)
                found = evidence.row.gradients_of(place, operands, evidence.upstream)
            else:
                found = self._replay.run(place, operands, [self._key])
        if self._key not in found or found[self._key].shape != self.pair.reference.shape:
            raise RerunFailed("it gives no such tensor when it is run alone")
        return found[self._key]

    @contextlib.contextmanager
    def _opened(self, backend: str, precision: str = "float32") -> Iterator[Target]:
        """Open the model on the CPU: in this process, or in one of its own for a `backend`."""
        from kerasdebug.targets.worker.target import WorkerTarget

        passes, setup = self._passes, replace(PLAIN, precision=precision, engine=backend)
        local = LocalTarget(passes.backend, passes.subject.model, replace(setup, engine=""))
        with as_rerun():
            place = WorkerTarget(passes.backend, passes.subject, setup, local) if backend else local
        with contextlib.closing(place):
            yield place
