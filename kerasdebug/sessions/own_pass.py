"""Runs many operations at once, each from inputs of its own, so that no error is handed on."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from kerasdebug.arrays import Array
from kerasdebug.errors import brief
from kerasdebug.sessions import replay
from kerasdebug.sessions.forward import Forward
from kerasdebug.sessions.graphs import Op
from kerasdebug.sessions.places import Place
from kerasdebug.sessions.replay import DtypeOf, Replay
from kerasdebug.sessions.runs import Values

OpInputs = dict[tuple[Op, int], Array]


class OwnPass:
    """Runs operations in one place, each from inputs of its own.

    Attributes:
        errors: Why an operation can't run there.
    """

    def __init__(self, forward: Forward, place: Place, dtype_of: DtypeOf) -> None:
        self.place, self.dtype_of = place, dtype_of
        self.errors: dict[Op, str] = {}
        self._forward = forward
        self._replays: dict[Op, Replay] = {}
        self._parts: dict[Replay, Sequence[Op]] = {}

    def run(self, ops: Sequence[Op], operands: Callable[[Sequence[Op]], OpInputs]) -> Values:
        """Return their results. Operations that once ran together always run together."""
        values: Values = {}
        for part in dict.fromkeys(self._replays[op] for op in ops if op in self._replays):
            values |= part.run(operands(self._parts[part]))
        new = [op for op in ops if op not in self._replays and op not in self.errors]
        return values | self._run_new(new, operands) if new else values

    def replay_of(self, op: Op) -> Replay:
        """Return the replay that has run an operation."""
        return self._replays[op]

    def _run_new(self, ops: Sequence[Op], operands: Callable[[Sequence[Op]], OpInputs]) -> Values:
        try:
            part = replay.separate(self.place, ops, self._forward, self.dtype_of)
            values = part.run(operands(ops))
        except (tf.errors.OpError, TypeError) as error:
            if len(ops) == 1:
                self.errors[ops[0]] = brief(error)
                return {}
            # Bisect by type first, since a missing kernel fails every operation of its type.
            ops, half = sorted(ops, key=lambda op: op.type), len(ops) // 2
            return self._run_new(ops[:half], operands) | self._run_new(ops[half:], operands)
        self._parts[part] = ops
        self._replays |= dict.fromkeys(ops, part)
        return values
