"""Turns plain values, arrays and named dataclasses into bytes and back. Nothing is pickled."""

import dataclasses
import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

_LENGTH_BYTES = 8


def encode(value: Any) -> bytes:
    """A dataclass goes without its functions, so these must have defaults."""
    arrays = bytearray()

    def plain(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            start = len(arrays)
            arrays.extend(item.tobytes())
            return ["array", item.dtype.str, item.shape, start]
        if isinstance(item, list | tuple):
            return ["list" if isinstance(item, list) else "tuple", *map(plain, item)]
        if isinstance(item, dict):
            return ["dict", *([plain(key), plain(x)] for key, x in item.items())]
        if dataclasses.is_dataclass(item):
            fields = ((x.name, getattr(item, x.name)) for x in dataclasses.fields(item))
            return [type(item).__name__, {name: plain(x) for name, x in fields if not callable(x)}]
        raise TypeError(f"a {type(item).__name__} can't be sent to another worker")

    text = json.dumps(plain(value)).encode()
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text + arrays


def decode(message: bytes, kinds: Iterable[type] = ()) -> Any:
    """`kinds` are the only dataclasses that may be made."""
    end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little")
    makers = {kind.__name__: kind for kind in kinds}

    def made(item: Any) -> Any:
        if not isinstance(item, list):
            return item
        kind, *parts = item
        if kind == "array":
            dtype, shape, start = parts
            return np.frombuffer(message, dtype, math.prod(shape), end + start).reshape(shape)
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(made, parts))
        if kind == "dict":
            return {made(key): made(x) for key, x in parts}
        if kind not in makers:
            raise ValueError(f"another worker sent a {kind}, which doesn't belong here")
        return makers[kind](**{name: made(x) for name, x in parts[0].items()})

    return made(json.loads(message[_LENGTH_BYTES:end]))
