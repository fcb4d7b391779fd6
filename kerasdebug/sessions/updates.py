"""Finds the gradients and the learning rates behind a run's updates."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from kerasdebug.arrays import Array
from kerasdebug.sessions import graphs
from kerasdebug.sessions.graphs import Op, Tensor, Variable
from kerasdebug.sessions.runs import Run, Values


@dataclass(frozen=True, eq=False)
class Gradient:
    """A variable's gradient. With `indices`, the values are only those rows of it."""

    variable: Variable
    values: Tensor
    indices: Tensor | None = None

    @staticmethod
    def of(gradient: Tensor, variable: Variable) -> "Gradient":
        if isinstance(gradient, tf.IndexedSlices):
            return Gradient(variable, gradient.values, gradient.indices)
        return Gradient(variable, gradient)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values] if self.indices is None else [self.values, self.indices]

    def dense(self, computed: Values) -> Array:
        values = computed[self.values.name]
        if self.indices is None:
            return values
        whole = np.zeros(self.variable.shape, values.dtype)
        np.add.at(whole, computed[self.indices.name], values)
        return whole


def find_gradient(run: Run, variable: Variable) -> Gradient | None:
    """The gradient as `tf.gradients` gave it, or else as the optimizer was handed it."""
    writes = run.writes_to(variable)
    values, indices = _trace_back(run, variable, writes)
    if len(values) == len(indices) == 1:
        return Gradient(variable, values[0], indices[0])
    if len(values) == 1 and not indices and values[0].shape.is_compatible_with(variable.shape):
        return Gradient(variable, values[0])
    for op in writes:
        given = _optimizer_inputs(op)
        if (applied := given.get("grad", given.get("delta"))) is not None:
            return Gradient(variable, applied, given.get("indices"))
    return None


def find_rates(run: Run) -> list[Tensor]:
    inputs = (_optimizer_inputs(op) for weight in run.weights for op in run.writes_to(weight))
    return [given[name] for given in inputs for name in ("lr", "alpha") if name in given]


def _optimizer_inputs(op: Op) -> dict[str, Tensor]:
    is_optimizer = "Apply" in op.type
    return {argument.name: x for argument, x in graphs.named_inputs(op)} if is_optimizer else {}


def _trace_back(
    run: Run, variable: Variable, writes: list[Op]
) -> tuple[list[Tensor], list[Tensor]]:
    """Follow what is shaped like the variable's rows, and their indices, back to `tf.gradients`.

    This passes through clipping and hand-written rules, but not through a global norm, which
    is a scalar and leads to every other gradient.
    """
    rows = tf.TensorShape([None, *variable.shape[1:]] if variable.shape.rank else [])
    found: dict[str, Tensor] = {}

    def earlier(op: Op) -> list[Op]:
        # A slot is tied to its own update by a control edge only.
        makers = list(op.control_inputs) if op.type == "ReadVariableOp" else []
        for tensor in op.inputs:
            shape = rows if tensor.dtype.is_floating else tf.TensorShape([None])
            if graphs.is_numeric(tensor) and tensor.shape.is_compatible_with(shape):
                if graphs.GRADIENT_SCOPE.match(tensor.name):
                    found[tensor.name] = tensor
                else:
                    makers.append(tensor.op)
        return makers

    graphs.ancestors(writes, earlier)
    usable = [x for x in found.values() if x.op not in run.hidden]
    return [x for x in usable if x.dtype.is_floating], [x for x in usable if x.dtype.is_integer]
