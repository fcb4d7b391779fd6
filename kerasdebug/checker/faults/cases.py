"""Takes a fault out of its model, as the case that a reproducer is written from."""

import numpy as np

from kerasdebug.capture.backend import load_backend
from kerasdebug.capture.calls import StepOperation
from kerasdebug.checker.faults.drafts import Draft
from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.faults.layer_drafts import draft_layer
from kerasdebug.checker.faults.step_drafts import draft_step
from kerasdebug.checker.faults.user_code import Unwritable
from kerasdebug.checker.sides import SideSpec
from kerasdebug.diff.judging.questions import TensorPair
from kerasdebug.diff.measure import absolute_difference
from kerasdebug.diff.records import LayerDiff, Side
from kerasdebug.diff.reproducer.case import FaultCase, ScriptSide, is_weight, tolerance_for
from kerasdebug.diff.reproducer.script import EXECUTIONS
from kerasdebug.targets.words import BACKENDS, RUNTIMES

# These shares of the largest value are well above what rounding does to a healthy layer.
_SHARE_IN_16_BITS, _SHARE_IN_FLOAT32 = 0.05, 0.001


def case_of(row: LayerDiff, fault: FaultyCall, places: tuple[SideSpec, SideSpec]) -> FaultCase:
    """Return the case of a faulty row, or raise `Unwritable`."""
    passes, key = fault.passes, fault.key
    _require_one_model(places, passes.subject.model)
    if key is None:
        raise Unwritable("it has no values that differ")
    draft = Draft(
        fault, fault.gradient.look.pair(key) if fault.gradient else TensorPair(*passes.pair(key))
    )
    (draft_step if isinstance(fault.call.operation, StepOperation) else draft_layer)(draft)
    sides = (
        _script_side(passes.reference.side, draft.dtypes[0], passes.backend.name),
        _script_side(passes.target.side, draft.dtypes[1], passes.backend.name),
    )
    if passes.reference.is_recorded:
        draft.add_constant("recorded", draft.pair.reference)
        sides = ScriptSide(sides[0].backend, "recorded", sides[0].dtype), sides[1]
    is_quantized = bool(passes.own.calls[fault.call_name].quantized)
    is_narrow = is_quantized or passes.number_format(fault.call_name).is_narrow
    share = _SHARE_IN_16_BITS if is_narrow else _SHARE_IN_FLOAT32
    reference, target = draft.pair.reference, draft.pair.target
    if (channel := _worst_channel(draft.pair) if is_quantized else None) is not None:
        reference, target = reference[..., channel], target[..., channel]
    return FaultCase(
        title=f"{row.kind} {row.symptom}. Reference: {passes.reference.side.words}. "
        f"Target: {passes.target.side.words}.",
        code=draft.code(),
        inputs=draft.arguments(),
        constants=draft.constants,
        sides=sides,
        tolerance=tolerance_for(reference, target, share),
        rounding_share=share,
        is_gradient=fault.gradient is not None,
        channel=channel,
        example=_example_by_itself(draft),
        definitions=tuple(draft.source.definitions.values()),
        imports=frozenset(draft.source.imports),
    )


def _require_one_model(places: tuple[SideSpec, SideSpec], model: object) -> None:
    target = places[1]
    if target.self_check:
        raise Unwritable(
            f"target={target.self_check!r} finds faults of the model, not of a library"
        )
    if target.original is not None or target.model_or(model) is not model:
        raise Unwritable("the two sides are different models, and a script holds only one")
    if target.setup.engine not in ("", *BACKENDS, *RUNTIMES):
        raise Unwritable("the target is a file. Name its runtime instead, as in target='litert'")


def _script_side(side: Side, dtype: str, running: str) -> ScriptSide:
    if side.words in RUNTIMES:
        if running != "tensorflow" or side.words not in EXECUTIONS:
            raise Unwritable(f"a script can convert to {side.words} only from TensorFlow")
        return ScriptSide(running, side.words, "float32")
    backend, device, execution, *_ = side.words.split("+")
    # Without a device, a machine that has a GPU would run the CPU's side there.
    is_default = device == "cpu" and load_backend().accelerator is None
    device = "" if is_default else device if ":" in device else f"{device}:0"
    return ScriptSide(backend, execution, dtype, device)


def _worst_channel(pair: TensorPair) -> int | None:
    """A shared scale may wipe out one channel, with errors no larger than the others'."""
    if pair.reference.shape != pair.target.shape or pair.reference.ndim < 2:
        return None
    reference, target = (x.reshape(-1, x.shape[-1]) for x in (pair.reference, pair.target))
    sizes = np.linalg.norm(reference, axis=0)
    errors = np.linalg.norm(target - reference, axis=0)
    return int(np.argmax(np.divide(errors, sizes, np.zeros_like(errors), where=sizes > 0)))


def _example_by_itself(draft: Draft) -> int | None:
    """Return the example that differs most, if no other one has a part in its fault."""
    fault, reference, target = draft.fault, draft.pair.reference, draft.pair.target
    # Batch statistics, a weight's gradient and int8's ranges each come from all the examples.
    if fault.call.writes or is_weight(draft.gradient_at or ""):
        return None
    if fault.passes.own.calls[fault.call_name].quantized or reference.shape != target.shape:
        return None
    if not (reference.ndim and reference.size) or {x.shape[:1] for x in draft.inputs.values()} != {
        reference.shape[:1]
    }:
        return None
    gaps = absolute_difference(reference, target)
    return int(np.unravel_index(gaps.argmax(), gaps.shape)[0]) if gaps.any() else None
