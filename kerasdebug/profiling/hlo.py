"""Finds, in a program that XLA has compiled, the operation that each instruction came from."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from kerasdebug.profiling.scopes import as_backward, is_backward
from kerasdebug.structure.wire import fields

# Field numbers in XLA's hlo.proto, whose generated classes come only with TensorFlow.
_MODULE, _COMPUTATIONS, _INSTRUCTIONS, _COMPUTATION_ID = 1, 3, 2, 5
_NAME, _OPCODE, _SHAPE, _METADATA, _ID, _OPERANDS, _CALLS = 1, 2, 3, 7, 35, 36, 38
_OP_NAME, _DIMENSIONS = 2, 3
# Their time is that of the instructions which they run.
_CONTAINERS = ("while", "call", "conditional")
_PRODUCTS = ("convolution", "dot")
_INPUTS = ("parameter", "get-tuple-element")


class InstructionSource(NamedTuple):
    """An instruction's operation, or "", and whether it holds a convolution or a matrix product."""

    operation: str
    is_product: bool = False


@dataclass(frozen=True, eq=False)
class _Instruction:
    id: int
    name: str
    opcode: str
    operation: str
    sizes: list[int]
    operands: list[int]
    calls: list[int]


def origins(program: bytes) -> dict[str, InstructionSource | None]:
    """By the instruction's name. One that only runs others has None."""
    computations = {}
    for message in _fields(_joined(_fields(program), _MODULE))[_COMPUTATIONS]:
        parts = _fields(message)
        key = sum(_numbers(_joined(parts, _COMPUTATION_ID)))
        computations[key] = [_instruction(_fields(each)) for each in parts[_INSTRUCTIONS]]
    found: dict[str, InstructionSource | None] = {}
    for instructions in computations.values():
        own = {x: _origin(x, computations) for x in instructions}
        for each, origin in own.items():
            if origin.is_product and not origin.operation:
                origin = InstructionSource(_weight_gradient(each, own), True)
            found[each.name] = None if each.opcode in _CONTAINERS else origin
    return found


def _origin(
    instruction: _Instruction, computations: dict[int, list[_Instruction]]
) -> InstructionSource:
    """A fusion bears the name of its last operation, but a product in it takes the time."""
    parts = [instruction]
    for part in parts:
        if part.opcode == "fusion":
            parts += [x for key in part.calls for x in reversed(computations.get(key, []))]
    products = [x for x in parts if x.opcode in _PRODUCTS]
    named = (x.operation for x in products or parts if x.operation and x.opcode != "parameter")
    return InstructionSource(next(named, ""), bool(products))


def _weight_gradient(product: _Instruction, own: dict[_Instruction, InstructionSource]) -> str:
    """XLA rewrites a kernel's gradient without its name.

    Tensors of the kernel's shape lead from it, through the update, to the product that reads it.
    """
    by_id = {x.id: x for x in own}
    users = defaultdict(list)
    for each in own:
        for operand in each.operands:
            users[operand].append(each)
    reached = [product]
    for each in reached:
        for user in users[each.id]:
            operation, is_product = own[user]
            if is_product and operation and not is_backward(operation):
                is_weight = any(x.opcode in _INPUTS for x in reached)
                return as_backward(operation) if is_weight else ""
        operands = [] if each is product else [by_id[x] for x in each.operands if x in by_id]
        alike = (x for x in (*users[each.id], *operands) if x.sizes == product.sizes)
        reached += [x for x in alike if x not in reached and not own[x].is_product]
    return ""


def _instruction(parts: dict[int, list[bytes]]) -> _Instruction:
    sizes = _numbers(_joined(_fields(_joined(parts, _SHAPE)), _DIMENSIONS))
    return _Instruction(
        sum(_numbers(_joined(parts, _ID))),
        _joined(parts, _NAME).decode(errors="replace"),
        _joined(parts, _OPCODE).decode(errors="replace"),
        _joined(_fields(_joined(parts, _METADATA)), _OP_NAME).decode(errors="replace"),
        sorted(size for size in sizes if size != 1),
        _numbers(_joined(parts, _OPERANDS)),
        _numbers(_joined(parts, _CALLS)),
    )


def _fields(message: bytes) -> dict[int, list[bytes]]:
    found = defaultdict(list)
    for field in fields(message, 0, len(message)):
        found[field.number].append(message[field.payload : field.stop])
    return found


def _joined(parts: dict[int, list[bytes]], number: int) -> bytes:
    return b"".join(parts[number])


def _numbers(varints: bytes) -> list[int]:
    numbers, value, shift = [], 0, 0
    for byte in varints:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(value)
            value = shift = 0
    return numbers
