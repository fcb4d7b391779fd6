"""Keeps what is needed to train the last steps again: a checkpoint, and the batches since."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Call, Tensor
from kerasdebug.summaries.models import optimizers_of
from kerasdebug.summaries.tensors import as_array

_LEAST_BYTES = 12 * 10**6
_ACTIVATION_SHARE = 0.3
# Of the training time, for checkpoints between the logged steps.
_TIME_SHARE = 0.004
# A replay takes a dry step for each.
_MAX_CALLS = 200
# A bad gradient shows in the loss one step later.
_LEAST_CALLS = 2
# What opening a step costs, where the backend hides its batches from a glimpse.
_OPENING_SECS = 0.002


@dataclass(frozen=True)
class SavedCall:
    """One call of `train_function`.

    Attributes:
        step: Its first step.
        batches: Gives its batches.
        chance: The backend's generator before it.
        rates: The learning rates by `id`, where a callback is likely to have set them.
    """

    step: int
    batches: Callable[[], Iterable[Any]]
    chance: Any
    rates: Mapping[int, Array] = field(default_factory=dict)


class RecentSteps:
    """Stays within a number of bytes, and by default within a small share of the time.

    Attributes:
        checkpoint: The variables' values by `id`, all finite. Empty if they don't fit.
        start: The step before which it was taken.
        calls: Those since then, or the last of them if not all fit.
        is_whole: Whether they all do.
    """

    def __init__(self, backend: Backend, model: Any, max_bytes: int | None) -> None:
        self.checkpoint: dict[int, Array] = {}
        self.start = 0
        self.calls: deque[SavedCall] = deque()
        self.is_whole = False
        self._backend, self._model = backend, model
        self._asked = max_bytes
        self._max_bytes = _LEAST_BYTES if max_bytes is None else max_bytes
        self._state_bytes = self._call_bytes = 0
        self._room = _LEAST_CALLS
        self._affordable_at = 0.0
        self._infinite: set[int] | None = None

    @property
    def needed_bytes(self) -> int:
        """Enough for a checkpoint at every tenth call."""
        return self._state_bytes + 10 * self._call_bytes

    def is_due(self) -> bool:
        """Whether a checkpoint is needed before the next call, and can be paid for."""
        is_full = bool(self.checkpoint) and len(self.calls) >= self._room
        return is_full and (self._asked is not None or time.perf_counter() >= self._affordable_at)

    def can_open(self, step_secs: float) -> bool:
        """Whether opening each step to see its batches can be paid for."""
        return _TIME_SHARE * step_secs > _OPENING_SECS if self._asked is None else self._asked > 0

    def allow_for(self, calls: Mapping[str, Call]) -> None:
        """By default, a model may use a share of what its own activations take."""
        if self._asked is None:
            leaves = (call for call in calls.values() if not call.children)
            sizes = (
                _bytes(call.shapes.get(slot, ()), call.dtypes[slot])
                for call in leaves
                for slot in call.slots("out")
            )
            self._max_bytes = max(_LEAST_BYTES, int(_ACTIVATION_SHARE * sum(sizes)))

    def add(self, kept: SavedCall | None) -> None:
        """None is a call whose batches weren't seen."""
        if kept is None or not self._max_bytes:
            self.calls.clear()
            self.is_whole = False
            return
        self.calls.append(kept)
        while len(self.calls) > self._room:
            self.calls.popleft()
            self.is_whole = False

    def batches(self) -> Iterator[tuple[int, Any]]:
        """Each kept batch, with its step."""
        return (pair for kept in self.calls for pair in enumerate(kept.batches(), kept.step))

    def renew(self, step: int, batch: Any, state: Mapping[int, Tensor]) -> bool:
        """Take a checkpoint before this step. If a weight is spoilt, keep the old: False."""
        began, variables = time.perf_counter(), self.variables()
        tensors = (x for x in keras.tree.flatten(batch) if hasattr(x, "dtype"))
        batch_bytes = sum(_bytes(x.shape, str(x.dtype)) for x in tensors)
        self._call_bytes = max(batch_bytes * int(self._model.steps_per_execution), 1)
        self._state_bytes = sum(_bytes(v.shape, v.dtype) for v in variables)
        room = (self._max_bytes - self._state_bytes) // self._call_bytes
        if room >= 1 and self.spoilt(state):
            self._room += 1  # For the step after which it is looked into.
            return False
        self.checkpoint, self.start, self.is_whole = {}, step, room >= 1
        self._room = max(min(room, _MAX_CALLS), _LEAST_CALLS)
        if self.is_whole:
            self.calls.clear()
            self.checkpoint = {id(v): np.array(value_of(v, state)) for v in variables}
        now = time.perf_counter()
        self._affordable_at = now + (now - began + _OPENING_SECS) / _TIME_SHARE
        return True

    def spoilt(self, state: Mapping[int, Tensor]) -> list[Any]:
        """The weights that hold NaN or Inf. A frozen one may have been Inf all along, as a mask."""
        weights = (v for v in self._model.weights if "float" in v.dtype)
        bad = [v for v in weights if not np.isfinite(value_of(v, state)).all()]
        if self._infinite is None:
            self._infinite = {id(v) for v in bad if not v.trainable}
        return [v for v in bad if id(v) not in self._infinite or np.isnan(value_of(v, state)).any()]

    def variables(self) -> list[Any]:
        """All that a step may read or change."""
        slots = (
            v
            for optimizer in optimizers_of(self._model)
            for v in getattr(optimizer, "variables", ())
        )
        found = (*self._backend.variables_of(self._model), *slots)
        return list({id(v): v for v in found if "string" not in v.dtype}.values())


def value_of(variable: Any, state: Mapping[int, Tensor]) -> Array:
    """A variable's value, without a copy where possible."""
    return as_array(state.get(id(variable), variable))


def _bytes(shape: Sequence[int | None], dtype: str) -> int:
    width = next((bits // 8 for bits in (64, 16, 8) if str(bits) in dtype), 4)
    return width * math.prod(size or 1 for size in shape)
