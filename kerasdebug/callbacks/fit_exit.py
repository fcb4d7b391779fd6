"""Notices that `fit` has raised an exception. Keras calls no callback then."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kerasdebug.internals.keras import running_callback_list
from kerasdebug.internals.python import is_running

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
    if (running := running_callback_list("on_train_batch_begin")) is None:
        raise RuntimeError("no fit is running")
    callbacks, fit_frame = running

    def guarded_hook(hook: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        try:
            hook(*arguments, **keywords)
        except BaseException:
            action()
            raise

    def wait_for_exit() -> None:
        while not context_left.wait(_POLL_SECS):
            if not is_running(fit_frame, training_thread):
                action()
                return

    context_left, training_thread = threading.Event(), threading.get_ident()
    with contextlib.ExitStack() as undo:
        for name in _HOOKS:
            setattr(callbacks, name, functools.partial(guarded_hook, getattr(callbacks, name)))
            undo.callback(vars(callbacks).pop, name, None)
        undo.callback(context_left.set)
        threading.Thread(target=wait_for_exit, name="kerasdebug-profile").start()
        yield
