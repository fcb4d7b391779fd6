"""Walks a TensorFlow 1 graph, and says which of its operations can be run again elsewhere."""

import re
from collections.abc import Callable, Container, Iterable
from typing import Any

# TensorFlow ships no types.
Op = Any
Tensor = Any
Variable = Any

GRADIENT_SCOPE = re.compile(r"(?:.*?/)?(?:gradients|gradient_tape)(?:_\d+)?(?=/)")
ENTERS, EXITS = ("Enter", "RefEnter"), ("Exit", "RefExit")
SWITCHES, MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")
NEXT_ITERATIONS = ("NextIteration", "RefNextIteration")
CONTROL_FLOW = (*ENTERS, *EXITS, *SWITCHES, *MERGES, *NEXT_ITERATIONS, "LoopCond")
_NOT_PORTABLE = (*CONTROL_FLOW, "Placeholder", "PyFuncStateless")


def ancestors(ops: Iterable[Op], inputs_of: Callable[[Op], Iterable[Op]]) -> set[Op]:
    """These operations, and all that `inputs_of` leads to."""
    found = set(ops)
    waiting = list(found)
    while waiting:
        new = set(inputs_of(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def in_order(graph: Any, ops: Container[Op]) -> list[Op]:
    """In the order of creation, but inputs first: a `cond` makes some after their users."""
    ordered, seen = [], set()
    waiting = [(op, False) for op in reversed(graph.get_operations()) if op in ops]
    while waiting:
        op, has_inputs = waiting.pop()
        if has_inputs:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            makers = (*(tensor.op for tensor in op.inputs), *op.control_inputs)
            waiting.append((op, True))
            waiting += ((x, False) for x in makers if x in ops and x.type not in NEXT_ITERATIONS)
    return ordered


def inside_control_flow(graph: Any) -> set[Op]:
    """The operations in a `while_loop` or `cond`. Fetching one would fail the whole run.

    The wiring is followed too, since an imported graph has lost the marks of `is_fetchable`.
    """
    depths: dict[Op, int] = {}
    for op in in_order(graph, set(graph.get_operations())):
        makers = [tensor.op for tensor in op.inputs]
        depth = max((depths.get(x, 0) for x in (*makers, *op.control_inputs)), default=0)
        if op.type in CONTROL_FLOW and not any(
            x.type in ("LoopCond", *NEXT_ITERATIONS) for x in makers
        ):
            depth += (op.type in ENTERS + SWITCHES) - (op.type in EXITS + MERGES)
        depths[op] = depth
    return {op for op, depth in depths.items() if depth > 0 or not graph.is_fetchable(op)}


def is_numeric(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex)


def is_scalar(tensor: Tensor) -> bool:
    return bool(tensor.shape.rank == 0)


def is_random(op: Op) -> bool:
    words = ("Random", "TruncatedNormal", "Multinomial")
    return any(word in op.type for word in words) and "Queue" not in op.type


def calls_function(op: Op) -> bool:
    """As `while_loop` and `cond` do in TensorFlow 2, and a `tf.function`."""
    return any(attribute.type in ("func", "list(func)") for attribute in op.op_def.attr)


def is_pure(op: Op) -> bool:
    """Whether it turns numbers into numbers, the same in any graph, and touches nothing else."""
    definition = op.op_def
    return not (
        op.type in _NOT_PORTABLE
        or definition.is_stateful
        or is_random(op)
        or calls_function(op)
        or any(argument.is_ref for argument in definition.input_arg)
        or not all(map(is_numeric, (*op.inputs, *op.outputs)))
    )


def named_inputs(op: Op) -> list[tuple[Any, Tensor]]:
    """Each input, beside the argument of the operation's definition that it fills."""
    arguments = []
    for argument in op.op_def.input_arg:
        if argument.type_list_attr:
            arguments += [argument] * len(op.get_attr(argument.type_list_attr))
        else:
            number = op.get_attr(argument.number_attr) if argument.number_attr else 1
            arguments += [argument] * number
    return list(zip(arguments, op.inputs, strict=True))


def scope_of(name: str) -> str:
    return name.rpartition("/")[0]


def label_of(tensor: Tensor) -> str:
    return str(tensor.name).removesuffix(":0")
