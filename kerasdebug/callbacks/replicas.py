"""Finds replicas whose weights have drifted apart. All our callbacks in a `fit` share the work."""

import functools
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kerasdebug.capture.calls import Tensor
from kerasdebug.distributed.engine import Engine
from kerasdebug.distributed.team import WorkerFailed
from kerasdebug.events.summary_log import write_finding
from kerasdebug.stats.drift import Sketched, find_drift, sketch
from kerasdebug.stats.findings import Finding
from kerasdebug.summaries.models import weights_of
from kerasdebug.summaries.tensors import as_array

StoreFinding = Callable[[Finding, int], object]

_detectors: "weakref.WeakKeyDictionary[Any, DriftDetector]" = weakref.WeakKeyDictionary()


class DriftDetector:
    """Compares the replicas' weights at each due step, until it has made one finding."""

    def __init__(self) -> None:
        self._finding: Finding | None = None
        self._last_compared: int | None = None
        self._agreed_at: int | None = None
        self._stores: dict[Path, StoreFinding] = {}

    @staticmethod
    def shared_by(dispatcher: Any) -> "DriftDetector":
        """Return the one detector of the `fit` that this `StepDispatcher` serves."""
        return _detectors.setdefault(dispatcher, DriftDetector())

    def add_log_dir(self, log_dir: Path | None, store: StoreFinding | None = None) -> None:
        """Have the finding stored there once: by `store`, or else as a run named "replicas"."""
        if log_dir is not None and (store or log_dir not in self._stores):
            self._stores[log_dir] = store or functools.partial(write_finding, log_dir, "replicas")

    def compare(
        self, engine: Engine, model: Any, state: Mapping[int, Tensor], trained: int, step: int
    ) -> Finding | None:
        """Return a finding if the replicas differ, only once. Call this inside `Team.together`."""
        if self._finding is not None or trained == self._last_compared:
            return None
        self._last_compared, team = trained, engine.team
        weights = [x for x in weights_of(model, model.weights) if "float" in x.variable.dtype]
        sketches = [
            Sketched(at, part, team.name_device(device, team.rank), sketch(as_array(value)))
            for at, weight in enumerate(weights)
            for device, part, value in engine.copies(weight.variable, state)
        ]
        everyone = team.gather((len(weights), sketches), Sketched)
        if any(number != len(weights) for number, _ in everyone):
            raise WorkerFailed("the workers' models have different weights")
        copies = (copy for _, worker_sketches in everyone for copy in worker_sketches)
        named = [(weight.tag, weight.variable.dtype) for weight in weights]
        found = find_drift(copies, named, step, self._agreed_at) if team.is_chief else None
        self._finding, self._agreed_at = team.gather(found, Finding)[0], step
        return self._finding

    def store(self) -> None:
        """Write the finding, if there is one, to each log directory that lacks it."""
        while self._finding is not None and self._stores:
            self._stores.popitem()[1](self._finding, self._finding.step)
