"""`keras.distribution` on JAX: one step runs on the whole batch, over arrays that are sharded."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Tensor
from kerasdebug.distributed.engine import Copy, Engine
from kerasdebug.errors import UsageError
from kerasdebug.internals.keras import stored_value


def engine_of(backend: Backend, model: Any) -> Engine:
    values = map(stored_value, model.variables)
    spread = [x for x in values if isinstance(x, jax.Array) and len(x.sharding.device_set) > 1]
    if not spread:
        return Engine(backend, model)
    if not spread[0].is_fully_addressable:
        raise UsageError(
            "This model is spread over several JAX processes, and kerasdebug follows only the "
            "devices of one. Try it on one host."
        )
    engine = Sharded(backend, model)
    held = {backend.device_of(shard.data) for shard in spread[0].addressable_shards}
    engine.devices = [device for device in backend.devices() if device in held]
    return engine


class Sharded(Engine):
    @contextlib.contextmanager
    def apart(self, device: str | None = None) -> Iterator[None]:
        # A distribution would spread layers' outputs and new variables over its mesh again.
        distribution = keras.distribution.distribution()
        keras.distribution.set_distribution(None)
        try:
            yield
        finally:
            keras.distribution.set_distribution(distribution)

    def device_batches(self, whole: Any, batch: Any, shares: Sequence[Any]) -> dict[str, Any]:
        first = next(x for x in jax.tree.leaves(batch) if x.ndim)
        rows = {self._backend.device_of(x.data): x.index[0] for x in first.addressable_shards}

        def share(device: str) -> Any:
            return jax.tree.map(lambda x: x[rows.get(device, slice(None))] if x.ndim else x, whole)

        return {device: share(device) for device in self.devices}

    def whole(self, batch: Any) -> Any:
        return jax.tree.map(self._gathered, batch)

    def whole_state(self, state: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        model = self._model
        variables = (*self._backend.variables_of(model), *getattr(model.optimizer, "variables", ()))
        return _OnDemand(state or {id(v): v.value for v in variables}, self._gathered)

    def _gathered(self, value: Tensor) -> Tensor:
        return self._backend.place(value, self._backend.training_device(self._model))

    def copies(self, variable: Any, state: Mapping[int, Tensor]) -> list[Copy]:
        shards = (state[id(variable)] if state else variable.value).addressable_shards
        return [Copy(self._backend.device_of(x.data), str(x.index), x.data) for x in shards]


class _OnDemand(Mapping[int, Tensor]):
    """An optimizer's variables are seldom needed, and may not fit on one device."""

    def __init__(self, values: Mapping[int, Tensor], fetch: Callable[[Tensor], Tensor]) -> None:
        self._values = values
        self._fetch = functools.cache(lambda key: fetch(values[key]))

    def __getitem__(self, key: int) -> Tensor:
        return self._fetch(key)

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
