"""Adds up how long training waits for its data."""

from kerasdebug.callbacks.dispatcher import FinishedStep


class WaitTracker:
    """Takes in every step whose wait was seen.

    Attributes:
        last_share: The share of the latest of them that was spent waiting.
    """

    def __init__(self) -> None:
        self.last_share = 0.0
        self._waited = self._seconds = 0.0
        self._steps = 0

    def add(self, outcome: FinishedStep) -> None:
        if outcome.waited is None:
            return
        seconds = outcome.waited + outcome.seconds
        self.last_share = outcome.waited / seconds if seconds else 0.0
        if not outcome.begins_epoch:  # There, any pipeline first fills its buffers.
            self._waited += outcome.waited
            self._seconds += seconds
            self._steps += 1

    def take(self) -> dict[str, float]:
        """The totals since the last call."""
        totals = {"waited": self._waited, "seconds": self._seconds, "steps": self._steps}
        self._waited = self._seconds = self._steps = 0
        return totals
