"""Event files: TFRecord framing, appending, and reading that survives damage.

A record is its length (8 bytes), that length's checksum (4), the payload, and its checksum (4).
"""

import contextlib
import functools
import os
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

import google_crc32c
import numpy as np
from tensorboard.compat.proto import event_pb2

from kerasdebug.arrays import Array
from kerasdebug.events.appending import append_all
from kerasdebug.events.names import event_name, last_event_number
from kerasdebug.events.remote.spool import spool_of

MAX_RECORD_BYTES = 256 * 2**20
_HEAD = struct.Struct("<QI")
_FOOT = struct.Struct("<I")
_SEARCH_BYTES = 2**20

_Checksum = TypeVar("_Checksum", int, Array)


def frame(payload: bytes) -> bytes:
    """Wrap a payload as one record."""
    if len(payload) > MAX_RECORD_BYTES:
        raise ValueError(f"A record of {len(payload):,} bytes is over {MAX_RECORD_BYTES:,}.")
    length = len(payload).to_bytes(8, "little")
    return b"".join(
        (length, _FOOT.pack(_checksum(length)), payload, _FOOT.pack(_checksum(payload)))
    )


class EventFile:
    """A new event file, which is open only while something is appended.

    Files are numbered in the order of their creation, so no clock decides which is the latest.
    Writing moves on to a new one if this was deleted or changed, or is full for a remote store.
    """

    def __init__(self, folder: Path, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._spool = spool_of(folder)
        self.number = 0
        self._create()

    def _create(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        number = max(self.number, last_event_number(os.listdir(self._folder)))
        while True:
            number += 1
            path = self._folder / event_name(number, self._suffix)
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        self.number, self.path, self._size, self._is_full = number, path, 0, False

    def _is_spent(self) -> bool:
        try:
            # After `rm -r logs`, this name may be another job's.
            return self._is_full or self.path.stat().st_size != self._size
        except FileNotFoundError:
            return True

    def is_empty(self) -> bool:
        """Whether the next event will be the first of its file."""
        return self._size == 0 or self._is_spent()

    def append(self, *events: event_pb2.Event) -> None:
        """Hand events to the operating system: all of them, or, on an error, none."""
        if self._is_spent():
            self._create()
        if is_new := self._size == 0:
            version = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
            events = (version, *events)
        data = b"".join(frame(event.SerializeToString()) for event in events)
        self._size = append_all(self.path, [data])
        if self._spool:
            self._is_full = self._spool.add_events(self.path, self._size, is_new=is_new)


@dataclass(frozen=True)
class Record:
    """A payload whose checksums hold, and where its record lies in the file."""

    start: int
    stop: int
    payload: bytes


@dataclass(frozen=True)
class Gap:
    """Bytes that hold no record.

    Attributes:
        at_end: Whether no record follows. A writer may yet complete such a tail.
    """

    start: int
    stop: int
    reason: str
    at_end: bool


class BadRecord(ValueError):
    """There is no sound record at an offset. The message says why."""


class _Oversized(BadRecord):
    def __init__(self, length: int, stop: int) -> None:
        super().__init__(f"a record claims {length:,} bytes, over the {MAX_RECORD_BYTES:,} allowed")
        self.stop = stop


def read_record(file: BinaryIO, start: int, size: int) -> Record:
    """Read the record at an offset in a file of `size` bytes."""
    file.seek(start)
    head = file.read(_HEAD.size)
    if len(head) < _HEAD.size:
        raise BadRecord("a record is cut short")
    length, checksum = _HEAD.unpack(head)
    if checksum != _checksum(head[:8]):
        raise BadRecord("a record is damaged")
    stop = start + _HEAD.size + length + _FOOT.size
    if length > MAX_RECORD_BYTES:
        raise _Oversized(length, stop)
    if stop > size:
        raise BadRecord("a record is cut short")
    payload = file.read(length)
    if file.read(_FOOT.size) != _FOOT.pack(_checksum(payload)):
        raise BadRecord("a record is damaged")
    return Record(start, stop, payload)


def read_records(file: BinaryIO, start: int, size: int) -> Iterator[Record | Gap]:
    """Read from an offset to `size`, and report what had to be skipped."""
    while start < size:
        try:
            record = read_record(file, start, size)
        except BadRecord as error:
            # Where such a record really is that long, searching it would take many seconds.
            after = (
                error.stop if isinstance(error, _Oversized) and error.stop <= size else start + 1
            )
            following = _next_record(file, after, size)
            yield Gap(start, following.start if following else size, str(error), not following)
            if following is None:
                return
            record = following
        yield record
        start = record.stop


def _next_record(file: BinaryIO, start: int, size: int) -> Record | None:
    for block in range(start, size, _SEARCH_BYTES):
        file.seek(block)
        data = file.read(min(_SEARCH_BYTES + _HEAD.size - 1, size - block))
        for offset in _find_heads(data):
            with contextlib.suppress(BadRecord):
                return read_record(file, block + int(offset), size)
    return None


def _find_heads(data: bytes) -> Array:
    """Find every offset at which a length below 2^32 is followed by its checksum."""
    count = len(data) - _HEAD.size + 1
    if count <= 0:
        return np.zeros(0, int)
    words: Array = np.ndarray((count + 8,), "<u4", data, strides=(1,))
    offsets = np.flatnonzero(words[4 : count + 4] == 0)
    octets = np.frombuffer(data, np.uint8)
    crc: Array = np.full(len(offsets), google_crc32c.value(bytes(8)), np.uint32)
    for place, table in enumerate(_length_tables()):
        crc ^= table[octets[offsets + place]]
    return offsets[_mask(crc) == words[offsets + 8]]  # type: ignore[no-any-return]


@functools.cache
def _length_tables() -> Array:
    """What each value of each low byte adds to a length's CRC, which is linear in its bits."""
    lengths = [(value << 8 * place) for place in range(4) for value in range(256)]
    crcs = np.array([google_crc32c.value(n.to_bytes(8, "little")) for n in lengths], np.uint32)
    return np.reshape(crcs ^ crcs[0], (4, 256))


def _checksum(data: bytes) -> int:
    return _mask(int(google_crc32c.value(data)))


def _mask(crc: _Checksum) -> _Checksum:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
