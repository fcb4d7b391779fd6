"""Find the layer at which a Keras model goes wrong, and the step.

import kerasdebug as kd

model.fit(x, y, callbacks=[kd.DiffCallback()])  # then: tensorboard --logdir logs
print(kd.compare(model, x, target="mixed_float16"))
"""

import importlib
from typing import TYPE_CHECKING, Any

from kerasdebug.errors import KerasDebugWarning, UsageError
from kerasdebug.version import __version__

if TYPE_CHECKING:
    from kerasdebug.callbacks.diff import DiffCallback
    from kerasdebug.callbacks.summary import SummaryCallback
    from kerasdebug.checker.compare import compare
    from kerasdebug.curing.cure import cure
    from kerasdebug.curing.result import Cure
    from kerasdebug.describing.describe import describe
    from kerasdebug.diagnosing.diagnose import diagnose
    from kerasdebug.diff.records import LayerDiff
    from kerasdebug.diff.report import Report
    from kerasdebug.events.findings import findings
    from kerasdebug.events.timeline import Timeline, read
    from kerasdebug.recording.record import record
    from kerasdebug.recording.verify import verify
    from kerasdebug.stats.findings import Finding
    from kerasdebug.structure.structure import Structure
    from kerasdebug.summaries.writer import SummaryWriter

__all__ = [
    "Cure",
    "DiffCallback",
    "Finding",
    "KerasDebugWarning",
    "LayerDiff",
    "Report",
    "Structure",
    "SummaryCallback",
    "SummaryWriter",
    "Timeline",
    "UsageError",
    "__version__",
    "compare",
    "cure",
    "describe",
    "diagnose",
    "findings",
    "read",
    "record",
    "verify",
]

# Loaded on first use, so that importing kerasdebug, or reading logs, needs no Keras.
_MODULES = {
    "Cure": "curing.result",
    "DiffCallback": "callbacks.diff",
    "Finding": "stats.findings",
    "LayerDiff": "diff.records",
    "Report": "diff.report",
    "SummaryCallback": "callbacks.summary",
    "SummaryWriter": "summaries.writer",
    "Structure": "structure.structure",
    "Timeline": "events.timeline",
    "compare": "checker.compare",
    "cure": "curing.cure",
    "describe": "describing.describe",
    "diagnose": "diagnosing.diagnose",
    "findings": "events.findings",
    "read": "events.timeline",
    "record": "recording.record",
    "verify": "recording.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kerasdebug' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kerasdebug.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
