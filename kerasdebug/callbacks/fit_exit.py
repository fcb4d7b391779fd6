"""Notices that `fit` has raised an exception. Keras calls no callback then."""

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
    """Run `action` if the `fit` whose `on_train_batch_begin` enters this context raises.

    If a callback raises, `action` runs before the exception leaves `fit`. But `fit` can also raise
    in its own code, as it does for validation data of the wrong size. No code of ours is on the
    stack then, and a notebook keeps the traceback, so not even a finalizer would run. Therefore a
    thread checks whether `fit` is still running, and if not, runs `action` a moment later.

    `action` may run more than once.
    """
    callbacks, fit = _running_fit()

    def guarded_hook(hook: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        try:
            hook(*arguments, **keywords)
        except BaseException:
            action()
            raise

    def wait_for_exit(thread: int) -> None:
        while not context_left.wait(_POLL_SECS):
            top = sys._current_frames().get(thread)
            if top is None or all(frame is not fit for frame, _ in traceback.walk_stack(top)):
                action()
                return

    context_left = threading.Event()
    with contextlib.ExitStack() as undo:
        for name in _HOOKS:
            setattr(callbacks, name, functools.partial(guarded_hook, getattr(callbacks, name)))
            undo.callback(vars(callbacks).pop, name, None)
        undo.callback(context_left.set)
        training_thread = [threading.get_ident()]
        threading.Thread(
            target=wait_for_exit, args=training_thread, name="kerasdebug-profile"
        ).start()
        yield


def _running_fit() -> tuple[Any, FrameType | None]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "on_train_batch_begin":
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.callbacks.CallbackList):
                return caller, frame.f_back
    raise RuntimeError("no fit is running")
