"""What kerasdebug uses of Python's private functions, and its walks up the call stack."""

import importlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType


def calling_frames() -> Iterator[FrameType]:
    """Return the frames on this thread's stack, from the caller's own outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def is_running(frame: FrameType, thread_id: int) -> bool:
    """Return whether a frame is still on a thread's stack. Any thread may ask."""
    top = sys._current_frames().get(thread_id)
    return top is not None and any(each is frame for each, _ in traceback.walk_stack(top))


def before_thread_pools_stop(function: Callable[[], None]) -> None:
    """Call a function when Python exits, while thread pools still work. `atexit` is too late.

    Raises a RuntimeError if the exit has begun.
    """
    # The pools register their own shutdown on this import, and the list is run backwards.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(function)  # type: ignore[attr-defined]
