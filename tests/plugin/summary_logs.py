"""Summaries with planted answers, made without a model."""

import numpy as np

from kerasdebug.events import times
from kerasdebug.stats.findings import Finding
from kerasdebug.summaries.recorder import Recorder

NAMES = ("dense", "relu", "dense_1", "l2_norm", "logits")
DEAD = Finding("dead_units", "relu", 57, "95% of its units are <b>dead</b>.", "Use leaky_relu.")


def log_step(recorder, step, changes=None, names=NAMES):
    """Activations are 1, and gradients 0.01, but for the `changes`, which go by tag."""
    tensors = {f"{name}/activations": np.ones(4) for name in names}
    tensors |= {f"{name}/kernel/gradients": np.full(4, 0.01) for name in names if name != "relu"}
    tensors |= changes or {}
    recorder.histograms(((tag, np.float32(x)) for tag, x in tensors.items()), step)
    recorder.scalars({"loss/total_raw": 2.0}, step)


def write_summaries(log_dir, steps, changes=None, findings=(), layer_times=None, names=NAMES):
    """`changes` go by step. Gives the recorder, for more."""
    log_dir.mkdir(exist_ok=True)
    recorder = Recorder(log_dir, 0.9)
    for step in steps:
        log_step(recorder, step, (changes or {}).get(step), names)
    for finding in findings:
        recorder.report(finding, steps[-1])
    if layer_times:
        recorder.log.add(steps[-1], lambda: [times.encode(layer_times)])
    recorder.log.jobs.wait()
    return recorder
