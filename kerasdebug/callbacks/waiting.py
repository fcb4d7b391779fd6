"""Adds up how long training waits for its data."""

from kerasdebug.callbacks.dispatcher import FinishedStep


class WaitTracker:
    """Sums the waiting time and the total time of the steps whose wait could be measured.

    Attributes:
        last_share: The share of the latest such step that was spent waiting.
    """

    def __init__(self) -> None:
        self.last_share = 0.0
        self._waited = self._seconds = 0.0
        self._steps = 0

    def add(self, finished: FinishedStep) -> None:
        """Count one step."""
        if finished.waited is None:
            return
        seconds = finished.waited + finished.seconds
        self.last_share = finished.waited / seconds if seconds else 0.0
        if not finished.begins_epoch:  # Any pipeline is slow there, as it fills its buffers.
            self._waited += finished.waited
            self._seconds += seconds
            self._steps += 1

    def take(self) -> dict[str, float]:
        """Return the totals since the last call, and start again from zero."""
        totals = {"waited": self._waited, "seconds": self._seconds, "steps": self._steps}
        self._waited = self._seconds = self._steps = 0
        return totals
