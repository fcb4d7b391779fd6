"""`tf.distribute`: each replica runs the step on its share, with its own copy of each variable."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from kerasdebug.capture.backend import Backend, held_by
from kerasdebug.capture.calls import Tensor
from kerasdebug.capture.intercept import borrow
from kerasdebug.capture.subject import layers_of
from kerasdebug.capture.tensorflow import local_copies, short_name
from kerasdebug.distributed.collectives import team_of
from kerasdebug.distributed.engine import Copy, Engine
from kerasdebug.internals import keras as private
from kerasdebug.internals.tensorflow import outside_strategy_scope


def engine_of(backend: Backend, model: Any) -> Engine:
    return (Replicated if private.has_strategy(model) else Engine)(backend, model)


class Replicated(Engine):
    def __init__(self, backend: Backend, model: Any) -> None:
        super().__init__(backend, model)
        self._strategy = model.distribute_strategy
        self.team = team_of(self._strategy)
        self.devices = [short_name(device) for device in self._strategy.extended.worker_devices]
        self._learnt = {id(v) for x in layers_of(model) for v in private.created_as_trainable(x)}

    @contextlib.contextmanager
    def apart(self, device: str | None = None) -> Iterator[None]:
        # Reading a distributed variable may wait for every worker, and assigning sets every copy.
        model, at = self._model, self.devices.index(device) if device else 0
        optimizers = held_by(layers_of(model), (keras.optimizers.Optimizer,))
        slots = (v for optimizer in optimizers for v in optimizer.variables)
        held = (
            (v, local_copies(private.stored_value(v)))
            for v in (*model.variables, *model.metrics_variables, *slots)
        )
        changes = {id(v): (v, {private.VARIABLE_VALUE: x[min(at, len(x) - 1)]}) for v, x in held}
        with (
            borrow(list(changes.values())),
            outside_strategy_scope(),
            _counting_replicas(self._strategy.num_replicas_in_sync),
        ):
            yield

    def step_batches(self, batch: Any, shares: Sequence[Any]) -> dict[str | None, Any]:
        return dict(zip(self.devices, shares, strict=True))

    def device_batches(self, whole: Any, batch: Any, shares: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.devices, shares, strict=True))

    def copies(self, variable: Any, state: Mapping[int, Tensor]) -> list[Copy]:
        # Each replica keeps its own moving statistics, and its own float8 scales.
        is_agreed = id(variable) in self._learnt or variable.aggregation != "none"
        is_own = variable.synchronization == "on_read" or variable.overwrite_with_gradient
        values = local_copies(private.stored_value(variable)) if is_agreed and not is_own else ()
        return [Copy(device, "", x) for device, x in zip(self.devices, values, strict=False)]

    def caveat(self) -> str | None:
        layers = layers_of(self._model)
        name = next((x.name for x in layers if getattr(x, "synchronized", False) is True), None)
        if name is None or not self.has_replicas:
            return None
        return (
            f"{name} is synchronized among the replicas, but what is logged comes from normalizing "
            "each replica's share by itself. Activations, gradients and raw losses are inexact."
        )


@contextlib.contextmanager
def _counting_replicas(number: int) -> Iterator[None]:
    """Losses divide by this. A step of the user's own may not, so it can't be done afterwards."""
    default, thread = type(tf.distribute.get_strategy()), threading.get_ident()
    default.num_replicas_in_sync = property(
        lambda _: number if threading.get_ident() == thread else 1
    )
    try:
        yield
    finally:
        del default.num_replicas_in_sync
