"""Notices that `fit` has raised, of which Keras tells no callback."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras

_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_epoch_begin", "on_epoch_end")
_POLL_SECS = 0.2


@contextlib.contextmanager
def if_fit_raises(action: Callable[[], None]) -> Iterator[None]:
    """Enter it from a callback's hook. `action` may run more than once, and in another thread.

    If a callback raises, it runs before `fit` is left. For anything else, such as an error in the
    validation data, it runs a moment later.
    """
    callbacks, fit = _running_fit()

    def watched(hook: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        try:
            hook(*arguments, **keywords)
        except BaseException:
            action()
            raise

    def wait_for_exit(thread: int) -> None:
        while not is_over.wait(_POLL_SECS):
            top = sys._current_frames().get(thread)
            if top is None or all(frame is not fit for frame, _ in traceback.walk_stack(top)):
                action()
                return

    is_over = threading.Event()
    with contextlib.ExitStack() as undo:
        for name in _HOOKS:
            setattr(callbacks, name, functools.partial(watched, getattr(callbacks, name)))
            undo.callback(vars(callbacks).pop, name, None)
        undo.callback(is_over.set)
        training = [threading.get_ident()]
        threading.Thread(target=wait_for_exit, args=training, name="kerasdebug-profile").start()
        yield


def _running_fit() -> tuple[Any, FrameType | None]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "on_train_batch_begin":
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.callbacks.CallbackList):
                return caller, frame.f_back
    raise RuntimeError("no fit is running")
