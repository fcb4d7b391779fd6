"""Borrows functions and attributes for the length of a `with`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Handler = Callable[..., Any]

# The functions are replaced for the whole process, so only one thread borrows them at a time.
_lock = threading.RLock()
_handlers: dict[tuple[int, str], list[Handler | None]] = {}
_MISSING = object()


@contextlib.contextmanager
def intercept(owner: Any, name: str, handler: Handler | None) -> Iterator[None]:
    """Turn this thread's calls of `owner.name` into `handler(original, *args, **kwargs)`.

    Other threads reach the original. An inner interception replaces an outer one and is cheap, so
    a `handler` of None prepares for many short ones.
    """
    key = (id(owner), name)
    with _lock:
        if key in _handlers:
            _handlers[key].append(handler)
            try:
                yield
            finally:
                _handlers[key].pop()
            return

        original, own = getattr(owner, name), vars(owner).get(name, _MISSING)
        stack, thread = [handler], threading.get_ident()

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            current = stack[-1] if threading.get_ident() == thread else None
            return current(original, *args, **kwargs) if current else original(*args, **kwargs)

        try:
            _handlers[key] = stack
            setattr(owner, name, replacement)
            yield
        finally:
            stack[0] = None  # Someone may have kept the replacement.
            if own is _MISSING and isinstance(owner, type):
                delattr(owner, name)
            else:
                setattr(owner, name, original)
            del _handlers[key]


@contextlib.contextmanager
def borrow(changes: list[tuple[Any, Mapping[str, Any]]]) -> Iterator[None]:
    """Overwrite existing attributes, behind the back of Keras's tracking of assignments."""
    before = [(owner, {name: vars(owner)[name] for name in new}) for owner, new in changes]
    try:
        for owner, new in changes:
            vars(owner).update(new)
        yield
    finally:
        for owner, old in before:
            vars(owner).update(old)


def via_stateless_call(handler: Handler) -> Handler:
    """Make a handler of `Layer.__call__` serve for `Layer.stateless_call`, which skips it."""

    def on_stateless_call(original: Handler, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        attributes, call = vars(layer), layer.call
        before = {"call": call} if "call" in attributes else {}

        def restore() -> None:
            attributes.pop("call", None)
            attributes.update(before)

        def call_once(*args: Any, **kwargs: Any) -> Any:
            restore()
            return handler(lambda layer, /, *a, **k: call(*a, **k), layer, *args, **kwargs)

        try:
            attributes["call"] = call_once
            return original(layer, *args, **kwargs)
        finally:
            restore()

    return on_stateless_call
