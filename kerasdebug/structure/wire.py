"""Reads a protocol buffer without its weights, which the library's own parser can't skip."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kerasdebug.errors import UsageError
from kerasdebug.structure.nodes import require_within_limits

VARINT, LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_SMALL_BYTES = 1024


class NotProtobuf(ValueError):
    """These bytes are no protocol buffer."""


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    payload: int
    stop: int


def fields(data: Any, start: int, stop: int) -> Iterator[Field]:
    """The fields of one message. One that runs past the end is given, and then raises."""
    while start < stop:
        key, payload = _read_varint(data, start, stop)
        number, wire_type = key >> 3, key & 7
        if number == 0 or wire_type not in (VARINT, LENGTH, *_FIXED_BYTES):
            raise NotProtobuf(f"there is no field at byte {start:,}")
        if wire_type in _FIXED_BYTES:
            end = payload + _FIXED_BYTES[wire_type]
        else:
            size, end = _read_varint(data, payload, stop)
            if wire_type == LENGTH:
                payload, end = end, end + size
        yield Field(number, wire_type, start, payload, end)
        start = end
    if start > stop:
        raise _cut_short()


def parse(message_type: Any, data: Any, start: int = 0, stop: int | None = None) -> Any:
    """Parse a message. Its large tensors keep their shapes, but their values are never touched."""
    stop = len(data) if stop is None else stop
    return message_type.FromString(_slimmed(message_type.DESCRIPTOR, data, start, stop, 0))


def _slimmed(descriptor: Any, data: Any, start: int, stop: int, depth: int) -> bytes:
    require_within_limits(0, depth)
    parts = []
    for field in list(fields(data, start, stop)):
        known = descriptor.fields_by_number.get(field.number)
        if field.stop - field.payload <= _SMALL_BYTES:
            parts.append(data[field.start : field.stop])
        elif known and known.message_type:
            inner = _slimmed(known.message_type, data, field.payload, field.stop, depth + 1)
            parts += [_varint(field.number << 3 | LENGTH), _varint(len(inner)), inner]
        elif descriptor.name != "TensorProto" or (known and known.type == known.TYPE_STRING):
            parts.append(data[field.start : field.stop])
    return b"".join(parts)


def _read_varint(data: Any, start: int, stop: int) -> tuple[int, int]:
    value = 0
    for at in range(start, start + 10):
        if at >= stop:
            raise _cut_short()
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise NotProtobuf(f"the number at byte {start:,} doesn't end")


def _varint(value: int) -> bytes:
    *groups, last = (value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7))
    return bytes([*(group | 0x80 for group in groups), last])


def _cut_short() -> UsageError:
    return UsageError("it is cut short. Copy or download it again")
