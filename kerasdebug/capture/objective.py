"""The gradient that a backward pass starts from: the real loss's, or a seeded one."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.backend import Backend, Mark, is_dense_float
from kerasdebug.capture.calls import ROOT, Slot, Template, Tensor, Trace
from kerasdebug.capture.entries import as_tensors, has_custom_step, run_to_gradient
from kerasdebug.capture.subject import attributes_restored, layers_of, live_values, stateless
from kerasdebug.internals.keras import training_loss

Gradients = dict[Slot, Tensor]


@dataclass(frozen=True)
class Objective:
    """What is differentiated. The default is a seeded random sum of the outputs.

    Attributes:
        loss_gradient: Gives the real loss's gradient at the outputs of a pass.
        scale: What training multiplies that by, or None if training has no float16 to protect.
        adapts: Whether training lowers the scale when gradients overflow.
        reaches_inputs: Whether the gradient goes on to the inputs, past the first trainable weight.
    """

    loss_gradient: Callable[[Trace], Gradients] | None = None
    scale: float | None = None
    adapts: bool = False
    reaches_inputs: bool = True

    def start(self, backend: Backend, trace: Trace) -> tuple[dict[Slot, Array], bool]:
        """The unscaled gradient at each float output, and whether it is the real one.

        Any gradient tests the layers, so a seeded one stands in where the loss gives none.
        """
        real: dict[Slot, Array] = {}
        if self.loss_gradient is not None:
            with contextlib.suppress(Exception):
                real = {s: backend.to_numpy(g) for s, g in self.loss_gradient(trace).items()}
        largest = [float(np.max(np.abs(gradient), initial=0)) for gradient in real.values()]
        if 0 < sum(largest) < math.inf:
            return real, True
        random = np.random.default_rng(0)
        shapes = _output_shapes(trace).items()
        return {s: np.asarray(random.standard_normal(x, np.float32)) for s, x in shapes}, False


def objective_of_batch(
    backend: Backend, model: Any, batch: Any, state: Mapping[int, Tensor]
) -> Objective:
    """The loss that `fit` would compute for this batch."""
    optimizer = model.optimizer
    adapts = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    scale = None
    if any(layer.compute_dtype == "float16" for layer in layers_of(model)):
        scale = 1.0
        # A step of the user's own has scaled its loss by the time that it asks for a gradient.
        if optimizer is not None and not has_custom_step(model):
            known = [(v, state[id(v)]) for v in optimizer.variables if id(v) in state]
            with stateless(backend, known):
                scale = float(keras.ops.convert_to_numpy(optimizer.scale_loss(1.0)))
    find = _through_train_step if has_custom_step(model) else _through_compute_loss
    gradient = functools.partial(find, backend, model, as_tensors(model, batch), state)
    return Objective(gradient, scale, adapts, reaches_inputs=False)


def _output_shapes(trace: Trace) -> dict[Slot, tuple[int, ...]]:
    entries = (call for call in trace.calls.values() if call.parent is None)
    outputs = {slot: trace.values[slot] for call in entries for slot in call.slots("out")}
    return {slot: tuple(value.shape) for slot, value in outputs.items() if is_dense_float(value)}


def _through_compute_loss(
    backend: Backend, model: Any, batch: Any, state: Mapping[int, Tensor], trace: Trace
) -> Gradients:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    call, shapes, layers = trace.calls[ROOT], _output_shapes(trace), tuple(layers_of(model))
    device = backend.training_device(model)

    def run(mark: Mark) -> list[tuple[Tensor, Tensor]]:
        outputs = []
        for slot in call.slots("out"):
            output = backend.place(trace.values[slot], device)
            outputs.append(mark(slot, output) if slot in shapes else output)
            if slot.mask in trace.values:
                backend.set_mask(outputs[-1], backend.place(trace.values[slot.mask], device))
        with attributes_restored(layers), stateless(backend, live_values(backend, model, state)):
            loss = training_loss(model, x, y, call.result.fill(outputs), sample_weight)
        return [(loss, keras.ops.ones_like(loss))]

    with backend.isolated(layers):
        return backend.pull_back(run, shapes)


def _through_train_step(
    backend: Backend, model: Any, batch: Any, state: Mapping[int, Tensor], trace: Trace
) -> Gradients:
    shapes = _output_shapes(trace)

    def run(mark: Mark) -> list[tuple[Tensor, Tensor]]:
        def marked(name: str, call: Callable[[], Any], layer: Any, arguments: Any) -> Any:
            result, outputs = Template.split(call())
            for position, output in enumerate(outputs):
                if (slot := Slot(name, "out", position)) in shapes:
                    outputs[position] = mark(slot, output)
                    backend.set_mask(outputs[position], backend.get_mask(output))
            return result.fill(outputs)

        losses = Template.split(run_to_gradient(backend, model, batch, state, marked))[1]
        return [(loss, keras.ops.ones_like(loss)) for loss in losses]

    with backend.isolated(layers_of(model)):
        return backend.pull_back(run, shapes)
