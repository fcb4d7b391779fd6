"""Writes files off the training thread, through a bounded queue."""

import threading
from collections import deque
from collections.abc import Callable

THREAD_NAME = "kerasdebug-writer"
_MAX_WAITING = 16


class BackgroundJobs:
    """Runs jobs in order. Its thread ends when there are none, so nothing needs closing."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], None]] = deque()
        self._is_working = False
        self._error: Exception | None = None

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job, waiting for room if the disk has fallen behind."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._jobs) < _MAX_WAITING)
            self._jobs.append(job)
            if not self._is_working:
                # No daemon: what was logged before an exception or the exit still gets written.
                threading.Thread(target=self._work, name=THREAD_NAME).start()
                self._is_working = True

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_working)

    def take_error(self) -> Exception | None:
        """The first error of a job since the last call."""
        with self._changed:
            error, self._error = self._error, None
        return error

    def _work(self) -> None:
        while True:
            with self._changed:
                self._is_working = bool(self._jobs)
                self._changed.notify_all()
                if not self._jobs:
                    return
                job = self._jobs.popleft()
            try:
                job()
            except Exception as error:
                with self._changed:
                    self._error = self._error or error
