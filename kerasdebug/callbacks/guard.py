"""The guard that lets training go on when we fail, for callbacks and hooks alike."""

import contextlib
from collections.abc import Iterator

from kerasdebug.errors import KerasDebugWarning, UsageError, brief


class FailureGuard:
    """A mixin that turns our own failures into warnings, at most one for each topic.

    A subclass implements `_warn` and `_may_raise`, and empties `_warned` when a run begins.
    """

    _warned: set[str]

    def _warn(self, message: str) -> None:
        raise NotImplementedError

    def _may_raise(self, error: UsageError) -> bool:
        """Return whether this bad argument was found so early that raising loses no training."""
        raise NotImplementedError

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(message)

    @contextlib.contextmanager
    def _guard(self, topic: str, what: str) -> Iterator[None]:
        """Turn an exception in the block into a warning that begins with the words `what`."""
        try:
            yield
        except KerasDebugWarning:  # The user has made warnings errors.
            raise
        except Exception as error:
            if isinstance(error, UsageError) and self._may_raise(error):
                raise
            reason = str(error).rstrip(".") if isinstance(error, UsageError) else brief(error)
            self._warn_once(topic, f"{what}: {reason}. Training goes on.")
