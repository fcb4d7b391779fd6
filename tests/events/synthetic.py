"""Reports and logs with planted answers, made without a model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from kerasdebug.diff.records import LayerDiff, LayerValues, Metrics, Side
from kerasdebug.diff.report import Report
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.events.writer import TimelineWriter

REFERENCE = Side("jax+cpu+eager+float32", hardware="Test CPU", versions={"keras": "3.10.0"})
TARGET = Side("jax+gpu:1+xla+mixed_float16", hardware="Test GPU", versions={"jax": "0.4.38"})
NAMES = ("dense", "relu", "dense_1", "l2_norm", "logits")
SHAPE = (4, 6, 5, 3)
WORST_EXAMPLE = 2
CAUSE = "Its squares pass float16's 65,504; give this layer dtype='float32'."
STEP_NAMES = (
    "state:bn/moving_mean",
    "loss:mse",
    "update:dense/kernel",
    "update:dense/bias",
    "metric:accuracy",
)
WEIGHT_SHAPE = (7, 3)
GRADIENTS = tuple(np.arange(6, dtype="float32").reshape(3, 2) * scale for scale in (1, 2))
NO_INFERENCE = "Inference mode was not compared."
NOTES = {
    "ok": {},
    "unchecked": {"symptom": "is unchecked", "cause": "It draws random numbers."},
    "precision": {"symptom": "overflows in float16", "cause": CAUSE},
    "wrong": {"symptom": "computes something else", "cause": "It differs in float32 too."},
    "nonfinite": {"symptom": "gives NaN", "cause": "It gives NaN.", "nonfinite": 2**24 + 1},
}


def metrics(verdict: str = "ok", ratio: float = 0.25) -> Metrics:
    if verdict == "unchecked":
        return Metrics(verdict, **NOTES[verdict])
    ratio, size = (ratio, 2) if verdict == "ok" else (64.0, 16)
    error = ratio / 512
    return Metrics(
        verdict,
        own_error=error,
        carried_error=2 * error,
        limit=1 / 512,
        rms_ratio=ratio,
        scale_ratio=ratio / 2,
        channel_ratio=ratio / 4,
        element_ratio=ratio / 8,
        max_abs_error=4 * error,
        difference=np.arange(size * size, dtype=np.float32).reshape(size, size) * np.float32(error),
        **NOTES[verdict],
    )


def values(index: int, shape: tuple[int, ...] = SHAPE) -> LayerValues:
    """The target is off by a little everywhere, and by 8 in one example's last element."""
    random = np.random.default_rng(index)
    reference = random.normal(size=shape).astype(np.float32)
    target = reference.astype(np.float16).astype(np.float32)
    target[WORST_EXAMPLE].flat[-1] += 8
    return LayerValues(reference, target, inputs=(reference * 2,))


def report(
    verdicts: Mapping[str, str] | None = None,
    *,
    names: Iterable[str] = NAMES,
    backward: Mapping[str, str] | None = None,
    output: str = "ok",
    target: Side = TARGET,
    shape: tuple[int, ...] = SHAPE,
) -> Report:
    names = list(names)
    parents = {name: name.rpartition("/")[0] for name in names}
    layers = [
        LayerDiff(
            index,
            name,
            "Dense",
            parents[name] if parents[name] in parents else None,
            metrics((verdicts or {}).get(name, "ok")),
            metrics(backward[name]) if name in (backward or {}) else None,
            shape,
            "float16",
        )
        for index, name in enumerate(names)
    ]
    return Report(layers, REFERENCE, target, metrics(output), lambda index: values(index, shape))


def with_step(
    layers: Report,
    verdicts: Mapping[str, str] | None = None,
    *,
    names: Iterable[str] = STEP_NAMES,
    backward: Mapping[str, str] | None = None,
    not_compared: Iterable[str] = (NO_INFERENCE,),
) -> Report:
    """Add the rest of a training step to a report, and gradients to its backward faults."""
    rows = []
    for index, name in enumerate(names, len(layers.layers)):
        part = name.partition(":")[0]
        forward = replace(metrics((verdicts or {}).get(name, "ok")), carried_error=np.nan)
        gradient = metrics(backward[name]) if name in (backward or {}) else None
        shape = () if part in ("loss", "metric") else WEIGHT_SHAPE
        rows.append(
            LayerDiff(index, name, "Adam", None, forward, gradient, shape, "float16", part=part)
        )

    def values_of(index: int) -> LayerValues:
        row = [*layers.layers, *rows][index]
        found = layers.values(index) if row.part == "layer" else values(index, WEIGHT_SHAPE)
        if row.shape == ():
            found = LayerValues(np.array(41.0, "float32"), np.array(12.0, "float32"))
        is_gradient_fault = row.phase == "backward" and row.verdict != "unchecked"
        return replace(found, gradients=GRADIENTS if is_gradient_fault else None)

    return replace(layers, values=values_of, step_rows=rows, not_compared=list(not_compared))


def writer(
    log_dir: Path,
    *,
    first_step: int = 0,
    tensors: str | None = "0-9,faults",
    max_bytes: int = 10**9,
    target: Side = TARGET,
) -> TimelineWriter:
    selection = IndexSelection.parse(tensors)
    return TimelineWriter(
        log_dir, target, first_step=first_step, tensors=selection, max_bytes=max_bytes
    )


def write_log(log_dir: Path, reports: Mapping[int, Report], **options) -> TimelineWriter:
    """Write a report for each step, as one `fit` does."""
    first = min(reports)
    timeline = writer(log_dir, first_step=first, target=reports[first].target, **options)
    for step, each in reports.items():
        timeline.write(step, each)
    return timeline


def overflow_from_step_340() -> dict[int, Report]:
    return {
        step: report({"l2_norm": "precision"} if step >= 340 else {}) for step in range(0, 500, 20)
    }


def event_file(timeline: TimelineWriter) -> Path:
    return max(timeline.folder.glob("*tfevents*"))
