"""What every data route answers with: JSON, followed by the bytes of its arrays.

static/api.js reads it. Numbers as bytes are exact and hundreds of times quicker than as text.
"""

import json
import math
from typing import Any

import numpy as np

_ALIGNMENT = 8


def pack(fields: Any) -> bytes:
    """Encode nested values. Arrays must be uint8, float32 or float64, and arrive flat."""
    buffer = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"$number": json.dumps(value)}
        if isinstance(value, np.ndarray):
            buffer.extend(bytes(-len(buffer) % _ALIGNMENT))
            place = {"$array": value.dtype.name, "start": len(buffer), "length": value.size}
            buffer.extend(value.tobytes())
            return place
        return value

    text = json.dumps(plain(fields), separators=(",", ":"), allow_nan=False).encode()
    text += b" " * (-(4 + len(text)) % _ALIGNMENT)
    return b"".join((len(text).to_bytes(4, "little"), text, buffer))
