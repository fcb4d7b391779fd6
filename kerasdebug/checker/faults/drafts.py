"""The code and the arrays of a reproducer, while they are being collected."""

import textwrap
from dataclasses import dataclass, field

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Slot
from kerasdebug.checker.faults.faulty_call import FaultyCall
from kerasdebug.checker.faults.user_code import ScriptSource, Unwritable
from kerasdebug.diff.judging.limits import coarsest
from kerasdebug.diff.judging.questions import TensorPair


@dataclass
class Draft:
    """What a kind of row adds to a script. `FaultCase` describes the parts.

    Attributes:
        setup: The statements that make the layer, the loss or the optimizer.
        body: The statements of the function of the inputs.
        dtypes: What `make` is given for the reference and for the target.
        pair: Both sides' values of what the script compares, as the check saw them.
        gradient_at: The input whose gradient is compared, if one is.
    """

    fault: FaultyCall
    pair: TensorPair
    source: ScriptSource = field(default_factory=ScriptSource)
    setup: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    inputs: dict[str, Array] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    dtypes: tuple[str, str] = ("float32", "float32")
    gradient_at: str | None = None

    def add_input(self, stem: str, values: Array) -> str:
        """Add an argument of the function, and return its name."""
        self.inputs[name := self._new_name(stem)] = _copied(values)
        return name

    def add_constant(self, stem: str, values: Array) -> str:
        """Add an array that the code uses, and return its name."""
        self.constants[name := self._new_name(stem)] = _copied(values)
        return name

    def dtypes_of(self, slot: Slot) -> tuple[str, str]:
        """Return a tensor's dtypes on the reference and on the target."""
        passes = self.fault.passes
        first = passes.expected.calls[slot.row].dtypes[slot]
        return first, passes.own.calls[slot.row].dtypes.get(slot, first)

    def is_narrow(self, slot: Slot) -> bool:
        """Return whether a side has a tensor in 16 bits."""
        return coarsest(self.dtypes_of(slot)).is_narrow

    def arguments(self) -> dict[str, Array]:
        """Return the inputs, with the one whose gradient is compared coming first."""
        return dict(sorted(self.inputs.items(), key=lambda item: item[0] != self.gradient_at))

    def code(self) -> str:
        """Return the body of `make`."""
        arguments = ", ".join(self.arguments())
        if len(self.body) == 1:
            function = [f"return lambda {arguments}: {self.body[0].removeprefix('return ')}"]
        else:
            body = textwrap.indent("\n".join(self.body), "    ")
            function = [f"def function({arguments}):", body, "return function"]
        return "\n".join([*self.setup, *function])

    def _new_name(self, stem: str) -> str:
        names = (f"{stem}{number if number > 1 else ''}" for number in range(1, 10_000))
        return next(x for x in names if x not in self.inputs and x not in self.constants)


def _copied(values: Array) -> Array:
    """Training goes on, and may overwrite a weight."""
    if values.dtype.kind not in "biuf":
        raise Unwritable("its inputs are not all plain numbers")
    return np.array(values)
