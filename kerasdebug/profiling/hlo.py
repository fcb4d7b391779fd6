"""Finds, in a program that XLA has compiled, the operation that each instruction came from."""

from collections.abc import Iterator

from kerasdebug.structure.wire import LENGTH, fields

# Field numbers in XLA's hlo.proto, whose generated classes come only with TensorFlow.
_MODULE, _COMPUTATIONS, _INSTRUCTIONS = 1, 3, 2
_NAME, _OPCODE, _METADATA, _OP_NAME = 1, 2, 7, 2
# Their time is that of the instructions which they run.
_CONTAINERS = (b"while", b"call", b"conditional")


def origins(program: bytes) -> dict[str, str | None]:
    """Give each instruction's operation: "" if it has none, and None if it only runs others."""
    found: dict[str, str | None] = {}
    for instruction in _below(program, _MODULE, _COMPUTATIONS, _INSTRUCTIONS):
        parts = dict(_parts(instruction))
        origin = b"".join(_below(parts.get(_METADATA, b""), _OP_NAME)).decode(errors="replace")
        name = parts.get(_NAME, b"").decode(errors="replace")
        found[name] = None if parts.get(_OPCODE) in _CONTAINERS else origin
    return found


def _parts(message: bytes) -> Iterator[tuple[int, bytes]]:
    for field in fields(message, 0, len(message)):
        if field.wire_type == LENGTH:
            yield field.number, message[field.payload : field.stop]


def _below(message: bytes, number: int, *deeper: int) -> Iterator[bytes]:
    for each, part in _parts(message):
        if each == number:
            yield from _below(part, *deeper) if deeper else [part]
