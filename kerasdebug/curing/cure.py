"""`cure`: the fewest layers to keep in float32, so that a check in 16 bits or int8 passes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from kerasdebug.capture.backend import load_backend
from kerasdebug.capture.calls import Trace
from kerasdebug.capture.entries import build_for_input
from kerasdebug.capture.generators import own_generators_restored
from kerasdebug.capture.subject import Subject
from kerasdebug.checker.batches import require_labels_fit, subject_of, whole_batch
from kerasdebug.checker.compare import compare
from kerasdebug.checker.sides import run_reference
from kerasdebug.curing import files, wording
from kerasdebug.curing.layers import LayerGraph
from kerasdebug.curing.result import Cure, Figures
from kerasdebug.curing.search import Incurable, fewest_layers
from kerasdebug.curing.trials import CureTrials
from kerasdebug.curing.words import precision_words
from kerasdebug.diff.render import headline
from kerasdebug.diff.report import Report
from kerasdebug.errors import ReloadFailed, UsageError
from kerasdebug.other_libraries import require_keras_model
from kerasdebug.targets.local import PLAIN, LocalTarget
from kerasdebug.targets.precision import variable_dtypes
from kerasdebug.targets.words import Words


def cure(model: Any, x: Any, target: str, *, y: Any = None) -> Cure:
    """Find the fewest layers to keep in float32, so that `compare` passes.

    The model is left as it was. Without any one of the layers found, the check fails.

    Example:
        cure = kerasdebug.cure(model, x, "litert:int8")
        print(cure)
        cure.save("model.tflite")

    Args:
        model: A Keras model.
        x: One batch of real inputs. An int8 model is calibrated on it, and takes its shapes.
        target: "litert:int8", or words with a 16-bit precision, such as "mixed_float16" or
            "gpu+xla+mixed_bfloat16".
        y: The labels. With them, a whole training step of the compiled model has to pass, its
            gradients too. Without them, only inference has to.

    Returns:
        A `Cure`. Its `report.ok` is false if there is none, and printing it says why.

    Raises:
        UsageError: An argument is wrong, or the target can't really run.
    """
    require_keras_model(model, "cure")
    words = precision_words(target, "target")
    require_labels_fit(model, y, None)
    graph = LayerGraph(*_plain_pass(model, x, y), is_quantized=not words.precision)
    subject = graph.subject
    trials = CureTrials(graph, x, y, words)
    first = trials.keeping(())
    assert first.report is not None
    before = _figures(first.report, first.size or _weight_bytes(subject, words, frozenset()))
    try:
        keep = fewest_layers(graph, trials)
    except Incurable as why:
        report = compare(model, x, target, y=y)
        summary = f"No cure was found for {target}. {why}"
        if y is not None and words.precision in ("float16", "bfloat16"):
            summary += f" To train, try mixed_{words.precision}, which keeps weights in float32."
        return Cure([], report, summary, [], before, None, trials.checks)

    kept, content, no_file = graph.ids(keep), trials.exported, ""
    if words.precision:
        try:
            policies = _policies(subject, words, kept)
            content, loaded = files.keras_file(subject, policies)
            files.require_policies(graph.calls, policies, _plain_pass(loaded, x, y)[1])
            report = files.check_keras_file(model, x, y, words, loaded)
            if not report.ok:
                raise ReloadFailed(f"The saved model differs from this one: {headline(report)}")
        except UsageError as error:
            content, no_file = b"", str(error)
            report = compare(model, x, target, y=y, keep_float32=keep)
    else:
        report = files.check_tflite_file(model, x, content)
    size = _weight_bytes(subject, words, kept) if words.precision else len(content)
    return Cure(
        keep,
        report,
        wording.summary(graph, keep, target, first.report, report),
        wording.changes(graph, keep, words.precision),
        before,
        _figures(report, size),
        trials.checks,
        [
            *wording.notes(subject, words.precision, y is not None, no_file),
            *wording.own_dtypes(graph, keep, words.precision),
            *filter(None, [report.note]),
        ],
        content,
        ".keras" if words.precision else ".tflite",
    )


def _plain_pass(model: Any, x: Any, y: Any) -> tuple[Subject, Trace]:
    backend, has_labels = load_backend(), y is not None
    build_for_input(backend, model, x)
    subject = subject_of(backend, model, whole_batch(model, x, y, None), has_labels, has_labels)
    with own_generators_restored(subject.layers):
        return subject, run_reference(LocalTarget(backend, model, PLAIN), subject)


def _figures(report: Report, size: int) -> Figures:
    return Figures(len(report.faults), size, report.output_error)


def _policies(subject: Subject, words: Words, kept: frozenset[int]) -> dict[int, str]:
    return replace(PLAIN, precision=words.precision, kept=kept).policies(subject.layers)


def _weight_bytes(subject: Subject, words: Words, kept: frozenset[int]) -> int:
    """A mixed policy stores its weights in float32, and a pure one in 16 bits."""
    dtypes = variable_dtypes(subject.layers, _policies(subject, words, kept))
    stored = (
        (weight.shape, dtypes.get(id(weight), weight.dtype)) for weight in subject.model.weights
    )
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in stored)
