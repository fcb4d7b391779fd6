"""`compare`: one check of one batch."""

import warnings
from dataclasses import replace
from typing import Any

from kerasdebug.capture.backend import load_backend
from kerasdebug.capture.entries import build_for_input
from kerasdebug.capture.objective import Objective, objective_of_batch
from kerasdebug.checker.batches import require_labels_fit, subject_of, whole_batch
from kerasdebug.checker.checker import Checker
from kerasdebug.checker.coverage import NO_LABELS, SINGLE
from kerasdebug.checker.oom_retry import OutOfMemoryRetry
from kerasdebug.checker.options import LayerChoice, Options
from kerasdebug.checker.sides import places_of
from kerasdebug.checker.step.runner import Step
from kerasdebug.diff.report import Report
from kerasdebug.errors import KerasDebugWarning, UsageError
from kerasdebug.other_libraries import other_library_of, require_keras_model
from kerasdebug.targets.protocol import Target
from kerasdebug.targets.request import Request, eager_defaults


def compare(
    model: Any,
    x: Any,
    target: Any,
    *,
    y: Any = None,
    sample_weight: Any = None,
    reference: Any = None,
    layers: LayerChoice = None,
    training: bool = False,
    gradients: bool | None = None,
    tolerance: float = 1.0,
    keep_float32: LayerChoice = (),
    max_memory: int | None = None,
) -> Report:
    """Run a model in two ways, and judge each layer. The model is left as it was.

    Example:
        report = kerasdebug.compare(model, x, target="mixed_float16")
        print(report)
        report.assert_ok()

    Args:
        model: A Keras model.
        x: One batch: whatever `model(x)` takes.
        target: Words joined by "+", as in "gpu+xla+mixed_bfloat16", "torch" or "litert:int8"; a
            second Keras model; the PyTorch module or the Keras 2 model that it was ported from; or
            the path of a saved Keras model, a SavedModel, or a `.tflite` or `.onnx` file. Parts
            left out are the default device, `eager`, and each layer's own policy. "single",
            "reloaded" and "again" compare the model with itself: one example at a time, after it is
            saved and loaded in a new process, and in a second run.
        y: The labels. With them, one whole training step of a compiled model is checked, whatever
            `training` says: the loss terms, metrics, updates and layer state too.
        sample_weight: The examples' weights in that step, as `fit` takes them.
        reference: Written like `target`. Parts left out come from "cpu+eager+float32".
        layers: Globs over layer paths, or a predicate of the layer. The default is every layer.
        training: Whether layers run in training mode. Dropout gets one mask for both sides.
        gradients: Whether to compare each layer's gradients too, from the loss or, without `y`,
            from a seeded gradient. The default follows `training`. LiteRT and ONNX have neither.
        tolerance: Multiplies every limit.
        keep_float32: Like `layers`: the layers that run in float32 whatever the precision, and
            that `litert:int8` leaves unquantized. `kerasdebug.cure` finds them.
        max_memory: The bytes of tensors that the check holds in memory. The rest goes to a
            temporary file. The default is a quarter of the machine's memory.

    Returns:
        A `Report`, with a verdict for each layer, for each other part of the step, and for the
        outputs.

    Raises:
        UsageError: An argument is wrong, or the target can't really run.
    """
    require_keras_model(model, "compare")
    options = Options.parse(layers, keep_float32, tolerance, gradients, max_memory)
    first, second = Request.parse(reference, "reference"), Request.parse(target, "target")
    if gradients and not second.can_train:
        name = other_library_of(target) and f"A {other_library_of(target)} target"
        raise UsageError(f"{name or f'target={target!s}'} has no gradients. Leave gradients= out.")
    report, _ = check_once(model, x, (first, second), options, y, sample_weight, training)
    if report.note:
        warnings.warn(report.note, KerasDebugWarning, stacklevel=2)
    return report


def check_once(
    model: Any,
    x: Any,
    requests: tuple[Request, Request],
    options: Options,
    y: Any = None,
    sample_weight: Any = None,
    training: bool = False,
) -> tuple[Report, Target]:
    """Return the report for `compare`'s parsed arguments, and the target, which is closed.

    `requests` has the reference's first, then the target's.
    """
    backend, (first, second) = load_backend(), requests
    places = places_of(backend, first, second, eager_defaults(backend), model)
    places = places[0], replace(places[1], exports_again=options.studies_faults)
    if y is not None:
        _require_training(second)
    require_labels_fit(model, y, sample_weight)
    if first.model is not None:
        model = first.model  # The rows are the reference's.
    for each in (model, places[1].model):
        if each is not None:
            build_for_input(backend, each, x)
    training, gradients = options.modes(training or y is not None, second.can_train)
    whole = whole_batch(model, x, y, sample_weight)
    subject = subject_of(backend, model, whole, y is not None, training)
    checker = Checker(backend, places, options)

    def check(batch: Any) -> Report:
        part = subject
        if batch is not whole:
            part = subject_of(backend, model, batch, y is not None, training)
        if y is None or not training:
            no_step = SINGLE if second.words.self_check == "single" else NO_LABELS
            return checker.check(part, Objective() if gradients else None, training, no_step)
        objective = objective_of_batch(backend, model, batch, {}) if gradients else None
        return checker.check(part, objective, training, Step(batch, is_the_users=True))

    with checker.used_once():
        return OutOfMemoryRetry().check(check, whole), checker.target


def _require_training(target: Request) -> None:
    if library := other_library_of(target.original):
        raise UsageError(f"A {library} model is compared in inference only. Leave y= out.")
    if target.is_runtime:
        raise UsageError(
            "Converted models don't train, so there is no step to check. Leave y= out."
        )
