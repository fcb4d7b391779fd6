"""Messages over a pipe between a process and its own worker. Imports no Keras."""

import pickle
import struct
from typing import IO, Any

# What a worker writes first. Python's start-up files may have printed before it.
GREETING = b"kerasdebug worker\n"

_SIZE = struct.Struct("<Q")


def send(stream: IO[bytes], message: Any) -> None:
    """Write one message. Its arrays are written from their own memory, with no copy."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    stream.write(b"".join(map(_SIZE.pack, (len(parts), *map(len, parts)))))
    for part in parts:
        stream.write(part)
    stream.flush()


def receive(stream: IO[bytes]) -> list[bytearray]:
    """Return the parts of one message, for `decode`. Raise EOFError if the sender has gone."""
    (count,) = _SIZE.unpack(_read(stream, _SIZE.size))
    sizes = _SIZE.iter_unpack(_read(stream, count * _SIZE.size))
    return [_read(stream, size) for (size,) in sizes]


def decode(parts: list[bytearray]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


def _read(stream: Any, size: int) -> bytearray:
    data = bytearray(size)
    if stream.readinto(data) != size:
        raise EOFError
    return data
