"""How one `fit` is spread over devices. One module per backend knows its ways."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Tensor
from kerasdebug.distributed.team import Team


class Copy(NamedTuple):
    """What one device holds of a variable. Copies of the same `part` are meant to be equal."""

    device: str
    part: str
    value: Tensor


class Engine:
    """The defaults suit training on one device.

    Attributes:
        team: The workers.
        devices: Those of this worker that train. Empty if training is not distributed.
    """

    def __init__(self, backend: Backend, model: Any) -> None:
        self.team = Team()
        self.devices: list[str] = []
        self._backend, self._model = backend, model

    @property
    def has_replicas(self) -> bool:
        return len(self.devices) > 1 or not self.team.is_alone

    def apart(self, device: str | None = None) -> AbstractContextManager[Any]:
        """Make the model a plain one that waits for no worker, as one device has it."""
        return contextlib.nullcontext()

    def step_batches(self, batch: Any, shares: Sequence[Any]) -> dict[str | None, Any]:
        """What each run of `train_step` is given, by its device if it has one of its own."""
        return {None: batch}

    def device_batches(self, whole: Any, batch: Any, shares: Sequence[Any]) -> dict[str, Any]:
        """The examples that each of `devices` works on, if any. `whole` is `whole(batch)`."""
        return {}

    def whole(self, batch: Any) -> Any:
        """A batch that any one device can take."""
        return batch

    def whole_state(self, state: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        """Likewise, for the variables' values."""
        return state

    def copies(self, variable: Any, state: Mapping[int, Tensor]) -> list[Copy]:
        """Empty for a variable that is meant to differ between replicas."""
        return []

    def caveat(self) -> str | None:
        """How a dry step of this model differs from the real one, if that is known."""
        return None


def engine_of(backend: Backend, model: Any) -> Engine:
    if backend.name == "torch":
        return Engine(backend, model)
    module = importlib.import_module(f"kerasdebug.distributed.{backend.name}")
    engine: Engine = module.engine_of(backend, model)
    return engine


def examples_in(batch: Any) -> int:
    shapes: Iterator[Any] = (getattr(leaf, "shape", ()) for leaf in keras.tree.flatten(batch))
    return next((int(shape[0]) for shape in shapes if len(shape)), 1)
