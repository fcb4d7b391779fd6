"""Uploads in the background: in rounds, again after a failure, and never in training's way."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Hashable

ROUND_SECS = 10.0
STUCK_SECS = 60.0

Upload = Callable[[], None]


class Backlog:
    """What has yet to be uploaded. Its thread ends when there is nothing.

    Attributes:
        error: Why the last round failed, if it did.
    """

    def __init__(self, on_trouble: Callable[[], None]) -> None:
        self.error: Exception | None = None
        self._on_trouble = on_trouble
        self._changed = threading.Condition()
        self._urgent: dict[Hashable, Upload] = {}
        self._bulky: dict[Hashable, Upload] = {}
        self._is_working = False
        self._next_round = 0.0
        self._rounds = self._failed_round = 0
        self._last_moved = 0.0
        self._given_up_at: float | None = None

    def __len__(self) -> int:
        return len(self._urgent) + len(self._bulky)

    def add(self, key: Hashable, upload: Upload, *, bulky: bool = False) -> None:
        """Queue an upload, in the place of an earlier one with this key. Bulky ones go last."""
        with self._changed:
            (self._bulky if bulky else self._urgent)[key] = upload
            if not self._is_working:
                self._last_moved = time.monotonic()
                # A daemon, since a driver may never return. None can start as Python shuts down.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(
                        target=self._work, name="kerasdebug-upload", daemon=True
                    ).start()
                    self._is_working = True
            is_stuck = time.monotonic() - self._last_moved > STUCK_SECS
        if is_stuck:
            self._on_trouble()

    def hurry(self) -> None:
        """Start the next round now."""
        with self._changed:
            self._next_round = 0.0
            self._changed.notify_all()

    def wait(self, seconds: float) -> None:
        """Wait until all is uploaded, a fresh attempt has failed, or the time is up."""
        with self._changed:
            self.hurry()
            began = self._rounds
            self._changed.wait_for(
                lambda: not self._is_working or self._failed_round > began, seconds
            )

    def finish(self, seconds: float, *, forgive_after: float = math.inf) -> None:
        """Wait, but not again for a store that has taken nothing since a wait in vain."""
        with self._changed:
            if self._given_up_at is None or time.monotonic() - self._given_up_at > forgive_after:
                self.wait(seconds)
                self._given_up_at = time.monotonic() if len(self) else None

    def clear(self) -> None:
        with self._changed:
            self._urgent.clear()
            self._bulky.clear()
            self._changed.notify_all()

    def _work(self) -> None:
        while self._begin_round():
            try:
                self._send(self._urgent, is_bounded=False)
                self._send(self._bulky, is_bounded=True)
                self.error = None
            except Exception as error:
                self.error = error
                self._on_trouble()
                with self._changed:
                    self._failed_round = self._rounds
                    self._changed.notify_all()

    def _begin_round(self) -> bool:
        with self._changed:
            while len(self) and (pause := self._next_round - time.monotonic()) > 0:
                self._changed.wait(pause)
            self._is_working = len(self) > 0
            self._changed.notify_all()
            if self._is_working:
                self._rounds += 1
                self._next_round = time.monotonic() + ROUND_SECS
            return self._is_working

    def _send(self, queue: dict[Hashable, Upload], is_bounded: bool) -> None:
        with self._changed:
            uploads = list(queue.items())
        for key, upload in uploads:
            upload()
            with self._changed:
                if queue.get(key) is upload:
                    del queue[key]
                self._last_moved, self._given_up_at = time.monotonic(), None
                if is_bounded and self._last_moved > self._next_round:
                    return
