"""The processes that train one model, and exchanges among them that leave none waiting."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.distributed import wire
from kerasdebug.errors import UsageError, brief

T = TypeVar("T")

ROLL_CALL_SECS = 60.0
_VALUE, _FAILURE = b"v", b"f"


class Channel(Protocol):
    """Every worker must make the same calls in the same order."""

    def absent(self, topic: str, seconds: float) -> list[int]:
        """The ranks that don't make this call in time. It alone gives up waiting."""

    def gather(self, message: bytes) -> list[bytes]:
        """Every worker's message, by rank."""

    def add_up(self, values: Array) -> None:
        """Replace a flat array by the sum of every worker's."""


class WorkerFailed(Exception):
    """Another worker could not do its part, or can't be reached."""


class Team:
    """The default is one process, whose exchanges cost nothing.

    Exchanges belong inside `together`, and outside of any other `try` there.

    Attributes:
        names: The workers by rank. The first is the chief.
        rank: This one's.
        is_lost: Whether the channel has broken, as when a worker dies.
    """

    def __init__(
        self, names: Sequence[str] = ("",), rank: int = 0, channel: Channel | None = None
    ) -> None:
        self.names, self.rank, self._channel = names, rank, channel
        self.is_lost = False
        self._known_to_all: BaseException | None = None

    @property
    def is_alone(self) -> bool:
        return self._channel is None

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def name_device(self, device: str, rank: int) -> str:
        return device if self.is_alone else f"{device} of {self.names[rank]}"

    def call_the_roll(self, callback: str) -> None:
        """A worker without the callback would leave the others waiting for good."""
        if self._channel and (absent := self._channel.absent(callback, ROLL_CALL_SECS)):
            raise UsageError(
                f"No {callback} began on {', '.join(self.names[x] for x in absent)} within "
                f"{ROLL_CALL_SECS:g} seconds. Give every worker the same callbacks in the same "
                "order. Only the chief writes."
            )

    def require_same(self, settings: Mapping[str, Any]) -> None:
        everyone = self.gather({name: repr(value) for name, value in settings.items()})
        for worker, theirs in zip(self.names, everyone, strict=True):
            for name, ours in everyone[0].items():
                if theirs.get(name) != ours:
                    raise UsageError(
                        f"{name} is {ours} on {self.names[0]}, and {theirs.get(name)} on {worker}. "
                        "Give every worker the same."
                    )

    @contextlib.contextmanager
    def together(self, is_fatal: Callable[[Exception], bool]) -> Iterator[None]:
        """An exception on one worker ends the block on all, at their next exchange.

        The others get a `UsageError` if it `is_fatal`, and otherwise `WorkerFailed`.
        """
        try:
            yield
        except Exception as error:
            if not self.is_alone and not self.is_lost and error is not self._known_to_all:
                reason = str(error) if isinstance(error, UsageError) else brief(error)
                self._exchange(_FAILURE + wire.encode((is_fatal(error), reason)), (), error)
            raise
        self.gather(None)

    def gather(self, value: T, *kinds: type) -> list[T]:
        """Every worker's value, by rank. `kinds` are the dataclasses in it."""
        if self.is_alone:
            return [value]
        return self._exchange(_VALUE + wire.encode(value), kinds, None)

    def totals(self, arrays: Sequence[Array]) -> list[Array]:
        """Each array, summed over the workers."""
        if self._channel is None:
            return list(arrays)
        dtype = np.result_type(np.float32, *{array.dtype for array in arrays})
        flat = np.concatenate([np.zeros(0, dtype), *arrays], axis=None, dtype=dtype)
        # Also the last chance to hear of a failure.
        layouts = self.gather((dtype.name, tuple(array.shape for array in arrays)))
        if len(set(layouts)) > 1:
            raise WorkerFailed("the workers have different weights to add up")
        with self._reaching():
            self._channel.add_up(flat)
        parts = np.split(flat, np.cumsum([array.size for array in arrays], dtype=int))[:-1]
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def _exchange(self, message: bytes, kinds: Sequence[type], own: Exception | None) -> list[Any]:
        assert self._channel is not None
        self._known_to_all = None  # Its traceback may hold tensors.
        with self._reaching():
            messages = self._channel.gather(message)
        failures = [
            (*wire.decode(each[1:]), rank)
            for rank, each in enumerate(messages)
            if each.startswith(_FAILURE)
        ]
        if not failures:
            return [wire.decode(each[1:], kinds) for each in messages]
        is_fatal, reason, rank = max(failures, key=lambda x: (x[0], x[2] == self.rank))
        if own is None or rank != self.rank:
            own = (UsageError if is_fatal else WorkerFailed)(f"on {self.names[rank]}: {reason}")
        self._known_to_all = own
        raise own

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        if self.is_lost:
            raise WorkerFailed("the other workers can't be reached")
        try:
            yield
        except Exception as error:
            self.is_lost = True
            raise WorkerFailed(f"the other workers can't be reached ({brief(error)})") from error
