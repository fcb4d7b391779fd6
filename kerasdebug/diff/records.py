"""The frozen records that a check produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import nan
from typing import Literal

import numpy as np

from kerasdebug.arrays import Array

Verdict = Literal["ok", "nonfinite", "precision", "wrong", "unchecked"]
Phase = Literal["forward", "backward"]
Part = Literal["layer", "loss", "metric", "update", "state"]
SideName = Literal["reference", "target"]

FAULTS: frozenset[Verdict] = frozenset({"nonfinite", "precision", "wrong"})
GRADIENT_ARRAYS = ("reference_gradient", "target_gradient")


@dataclass(frozen=True)
class Side:
    """Where and how one side of a comparison ran.

    Attributes:
        words: Backend, device, execution and precision, as in "jax+cpu+xla+float32".
        detail: What the words leave out, such as layers kept in float32 or a second model.
        hardware: The device's own name.
        versions: Library versions by name.
    """

    words: str
    detail: str = ""
    hardware: str = ""
    versions: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return f"{self.words} ({self.detail})" if self.detail else self.words


@dataclass(frozen=True)
class Metrics:
    """One phase of one layer, or the model's outputs. What was not measured is NaN.

    Attributes:
        verdict: The judgement.
        own_error: Relative L2 error when fed the reference's inputs. It is infinite when NaN or
            Inf stand in different places.
        carried_error: The same when the whole model runs on the target.
        limit: The own error that rounding could explain.
        rms_ratio: The size of the whole difference, as a multiple of its limit.
        scale_ratio: The part of it that is a wrong scale, likewise.
        channel_ratio: The worst channel, likewise.
        element_ratio: The worst element, likewise.
        max_abs_error: The largest finite difference.
        nonfinite: How many elements are NaN or infinite in a way that the other side's are not.
        harm: For a quantized layer, the relative L2 error that it alone causes in the outputs.
        symptom: A few words that follow the layer's name, such as "overflows in float16".
        cause: One sentence: what happened, and what to try. Empty when `ok`.
        difference: Absolute differences, max-pooled into a float32 matrix of (examples and
            positions) × channels: a few values when healthy, up to 64 × 64 for a fault.
    """

    verdict: Verdict
    own_error: float = nan
    carried_error: float = nan
    limit: float = nan
    rms_ratio: float = nan
    scale_ratio: float = nan
    channel_ratio: float = nan
    element_ratio: float = nan
    max_abs_error: float = nan
    nonfinite: int = 0
    symptom: str = ""
    cause: str = ""
    difference: Array = field(
        default_factory=lambda: np.zeros((0, 0), np.float32), compare=False, repr=False
    )
    harm: float = nan

    @property
    def ratio(self) -> float:
        """The worst of the four ratios: 1 is the limit."""
        ratios = (self.rms_ratio, self.scale_ratio, self.channel_ratio, self.element_ratio)
        return float(np.fmax.reduce(ratios))


@dataclass(frozen=True)
class LayerDiff:
    """The result for one call of a layer or of a plain operation, or for another part of a step.

    Attributes:
        index: Its place in `Report.rows`, where layers are in the order in which their calls
            finish. `layers=` leaves gaps.
        name: Its path below the model, with "#2" for a second call. Any other row's name starts
            with its part, as in "update:dense/kernel".
        kind: Its class name.
        parent: The name of the row that called it, or None at the top level.
        forward: The metrics of its outputs: for an update or a state, of the variable's change.
        backward: The metrics of its gradients, or None when they were not compared.
        shape: The shape of its worst output.
        dtype: That output's dtype on the target.
        line: Its line as `describe` writes it, on the reference at the first check.
        inputs: The names of the rows that feed it.
        part: "layer", a "loss" term, a "metric", a weight's "update" with its optimizer slots, or
            the "state" in a variable that a layer writes.
        source: For a fault, its place in the code, as in "model.py:42". This is the first line
            whose own error is too large or, where that can't be told, the layer's `call`.
        source_code: The text of the line to blame, or nothing if `source` is only the function.
        wrong_side: For a fault, the side that float64 or finite differences show to be wrong. None
            if both are defensible, or if it could not be told.
    """

    index: int
    name: str
    kind: str
    parent: str | None
    forward: Metrics
    backward: Metrics | None = None
    shape: tuple[int, ...] = ()
    dtype: str = ""
    line: str = ""
    inputs: tuple[str, ...] = ()
    part: Part = "layer"
    source: str | None = None
    source_code: str = ""
    wrong_side: SideName | None = None

    @property
    def phase(self) -> Phase:
        """The phase that the verdict speaks of: backward only if that fared worse."""
        if self.backward is None or self.forward.verdict in FAULTS:
            return "forward"
        is_gap = (self.forward.verdict, self.backward.verdict) == ("ok", "unchecked")
        return "backward" if is_gap or self.backward.verdict in FAULTS else "forward"

    @property
    def _deciding(self) -> Metrics:
        return self.backward if self.backward and self.phase == "backward" else self.forward

    @property
    def verdict(self) -> Verdict:
        return self._deciding.verdict

    @property
    def symptom(self) -> str:
        return self._deciding.symptom

    @property
    def cause(self) -> str:
        return self._deciding.cause

    @property
    def own_error(self) -> float:
        return self._deciding.own_error

    @property
    def carried_error(self) -> float:
        return self._deciding.carried_error

    @property
    def harm(self) -> float:
        return self.forward.harm


def quoted_source(row: LayerDiff) -> str:
    """Return a row's place in the code with the text of that line, as far as these are known."""
    return ": ".join(filter(None, (row.source, row.source_code)))


@dataclass(frozen=True, eq=False)
class LayerValues:
    """Both sides' values for a layer's worst output. 16-bit floats are widened to float32.

    Attributes:
        reference: The reference's output.
        target: The target's output when fed the reference's inputs. Its shape differs from the
            reference's only when that is the fault.
        inputs: The reference's inputs to the layer, where they were kept.
        example: Which example of the batch this is, or None for the whole batch. One example
            keeps its leading axis, with length 1. A variable's change has no batch axis, so for
            it this is a place along its first axis.
        channel_axis: -1, or 1 for a channels-first layer.
        gradients: For a fault in the backward pass: the reference's and the target's values of the
            gradient at fault.
        gradient_slice: Which place along their first axis the gradients were cut to, or None if
            they are whole.
    """

    reference: Array
    target: Array
    inputs: tuple[Array, ...] = ()
    example: int | None = None
    channel_axis: int = -1
    gradients: tuple[Array, Array] | None = None
    gradient_slice: int | None = None

    def arrays(self) -> dict[str, Array]:
        """Every array, by the name that it has in an .npz file."""
        inputs = {f"input{number}": array for number, array in enumerate(self.inputs)}
        gradients = dict(zip(GRADIENT_ARRAYS, self.gradients or (), strict=False))
        return {"reference": self.reference, "target": self.target, **inputs, **gradients}
