"""Decides what is logged of one kind of training run, and computes it from a step's sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kerasdebug.arguments import whole_number
from kerasdebug.errors import UsageError
from kerasdebug.sessions import graphs, replay
from kerasdebug.sessions.forward import Forward, Origin
from kerasdebug.sessions.graphs import Op, Tensor
from kerasdebug.sessions.losses import find_losses, terms_of
from kerasdebug.sessions.places import Place
from kerasdebug.sessions.runs import Capture, Run, Values
from kerasdebug.sessions.updates import Gradient, find_gradient, find_rates
from kerasdebug.stats.pictures import looks_like_images
from kerasdebug.stats.units import Units
from kerasdebug.summaries.recorder import Recorder

_IMAGES = 3
_KERNEL_OPS = ("MatMul", "BatchMatMulV2", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
_LARGEST_CONSTANT = 1024  # In bytes. A larger one may be a whole data set.


@dataclass(frozen=True)
class Choices:
    """The user's tensors. None stands for those that are to be found."""

    activations: dict[str, Tensor] | None
    losses: list[Tensor] | None
    gradients: list[Gradient] | None
    images: Tensor | None
    image_count: int

    @staticmethod
    def parse(activations: Any, loss: Any, grads_and_vars: Any, images: Any) -> "Choices":
        is_tensor = tf.is_tensor(images)
        if is_tensor and images.shape.rank not in (None, 3, 4):
            raise UsageError(f"images= has shape {images.shape}, not (images, height, width, ...).")
        return Choices(
            _named(activations),
            None if loss is None else graph_tensors(loss, "loss"),
            None if grads_and_vars is None else _gradients(grads_and_vars),
            graph_tensors(images, "images")[0] if is_tensor else None,
            _IMAGES if is_tensor else whole_number(images or 0, "images", least=0) or 0,
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [
            *(self.activations or {}).values(),
            *(self.losses or ()),
            *(x for gradient in self.gradients or () for x in gradient.tensors),
            *(() if self.images is None else [self.images]),
        ]


class Summaries:
    """The summaries of one kind of training run.

    Attributes:
        capture: What a logged step must give.
        running_losses: The terms that every step can give, for the averages.
        gaps: A sentence for each thing that could not be found.
    """

    def __init__(self, run: Run, choices: Choices, place: Place) -> None:
        self.gaps: list[str] = []
        losses = choices.losses or find_losses(run)
        if not losses:
            self.gaps.append("No loss was found, nor the activations before it. Pass loss=.")
        forward = Forward(run, losses)
        self._terms = {} if choices.losses == [] else terms_of(losses)
        self.running_losses = {term: x for term, x in self._terms.items() if run.provides(x)}
        given = choices.activations
        self._activations = forward.activations() if given is None else given
        hidden = graphs.ancestors(_kernel_ops(forward), run.makers)
        self._units = {row: _units_of(x, forward, hidden) for row, x in self._activations.items()}
        self._inputs = _raw_inputs(forward) if self._activations else {}
        self._gradients = self._found(run) if choices.gradients is None else choices.gradients
        self._rates = find_rates(run)
        self._image_count, self._guesses_images = choices.image_count, choices.images is None
        inputs = [
            x for x in forward.inputs if graphs.is_numeric(x) and x.shape.rank in (None, 3, 4)
        ]
        images = inputs if choices.images is None else [choices.images]
        self._images = images if self._image_count else []
        self._weights = {weight.op.name: weight for weight in run.weights}
        wanted = [
            *self._terms.values(),
            *self._activations.values(),
            *self._inputs.values(),
            *(x for gradient in self._gradients for x in gradient.tensors),
            *self._rates,
            *self._images,
        ]
        self.capture = Capture(run, wanted)
        self._replay = replay.chained(place, self.capture.ops, self.capture.sources, wanted)

    def log_weights(self, recorder: Recorder, session: Any, step: int) -> None:
        recorder.weights(self._read_weights(session), step)

    def log_update(self, recorder: Recorder, session: Any, step: int) -> None:
        recorder.updated(self._read_weights(session), step)

    def _read_weights(self, session: Any) -> list[tuple[str, Any]]:
        return [(tag, replay.widened(x)) for tag, x in session.run(self._weights).items()]

    def log_step(self, recorder: Recorder, sources: Values, step: int) -> None:
        """Replay the step, and log all but the weights."""
        values = self._replay.run(sources)
        raw = {term: float(np.sum(values[x.name])) for term, x in self._terms.items()}
        for term, value in raw.items():
            recorder.averages[term].add(value)
        recorder.losses(raw, step)
        outputs = ((row, values[x.name]) for row, x in self._activations.items())
        recorder.activations(outputs, step, self._units)
        recorder.layer_inputs(((row, values[x.name]) for row, x in self._inputs.items()), step)
        recorder.histograms(
            ((f"{x.variable.op.name}/gradients", x.dense(values)) for x in self._gradients), step
        )
        rates = dict.fromkeys(float(values[x.name]) for x in self._rates)
        tags = ["learning_rate", *(f"learning_rate/{n}" for n in range(2, len(rates) + 1))]
        recorder.scalars(dict(zip(tags, rates, strict=False)), step)
        batches = {graphs.label_of(x): values[x.name] for x in self._images}
        if self._guesses_images:
            batches = {k: x for k, x in batches.items() if looks_like_images(x.shape, x.dtype.name)}
        for name, batch in batches.items():
            tag = "images" if len(batches) == 1 else f"images/{name}"
            recorder.images(tag, batch[: self._image_count], step)

    def _found(self, run: Run) -> list[Gradient]:
        found = {x.op.name: find_gradient(run, x) for x in run.weights if run.writes_to(x)}
        missing = [name for name, gradient in found.items() if gradient is None]
        if missing or not found:
            names = ", ".join(missing[:3]) + (" and others" if missing[3:] else "")
            self.gaps.append(
                f"No gradient was found for {names or 'any variable'}. Pass grads_and_vars=."
            )
        return [gradient for gradient in found.values() if gradient is not None]


def _kernel_ops(forward: Forward) -> list[Op]:
    products = (op for op in forward.ops if op.type in _KERNEL_OPS)
    return [op for op in products if forward.origin(op.inputs[1]) == Origin.WEIGHTS]


def _units_of(tensor: Tensor, forward: Forward, hidden_layers: set[Op]) -> Units:
    maker = forward.maker(tensor)
    behind = maker.inputs[0].op.node_def.attr if maker.inputs else {}
    is_channels_first = "data_format" in behind and behind["data_format"].s.startswith(b"NC")
    is_float16 = tensor.dtype.base_dtype == tf.float16
    axis = 1 if is_channels_first else -1
    return Units(maker.type.lower(), axis, maker not in hidden_layers, is_float16)


def _raw_inputs(forward: Forward) -> dict[str, Tensor]:
    """Where data first meets a kernel, unless a batch normalization comes right after."""
    found = {}
    for op in _kernel_ops(forward):
        data, users = op.inputs[0], op.outputs[0].consumers()
        is_raw = forward.origin(data) & (Origin.BATCH | Origin.WEIGHTS) == Origin.BATCH
        is_normalized = any("BatchNorm" in x.type or "moments/" in x.name for x in users)
        if is_raw and not is_normalized and op not in forward.run.hidden:
            found[graphs.scope_of(op.name) or op.name] = data
    return found


def graph_bytes(graph: Any) -> bytes:
    """The graph for TensorBoard, without the values of its large constants."""
    definition = graph.as_graph_def(add_shapes=True)
    for node in definition.node:
        if node.op == "Const" and node.attr["value"].ByteSize() > _LARGEST_CONSTANT:
            del node.attr["value"]
    return bytes(definition.SerializeToString())


def graph_tensors(value: Any, argument: str) -> list[Tensor]:
    """Accept one tensor of a graph, or a list of them."""
    tensors = list(value) if isinstance(value, list | tuple) else [value]
    for tensor in tensors:
        if not tf.is_symbolic_tensor(tensor) or not graphs.is_numeric(tensor):
            raise UsageError(f"{argument}= takes numeric tensors of the graph, not {tensor!r}.")
    return tensors


def _named(activations: Any) -> dict[str, Tensor] | None:
    if activations is None:
        return None
    if isinstance(activations, Mapping):
        tensors = graph_tensors(list(activations.values()), "activations")
        return dict(zip(map(str, activations), tensors, strict=True))
    return {graphs.label_of(x): x for x in graph_tensors(activations, "activations")}


def _gradients(grads_and_vars: Any) -> list[Gradient]:
    try:
        pairs = [(gradient, variable) for gradient, variable in grads_and_vars]
    except (TypeError, ValueError):
        pairs = [(None, None)]
    if not all(isinstance(variable, tf.Variable) for _, variable in pairs):
        raise UsageError(
            "grads_and_vars= takes (gradient, variable) pairs, as compute_gradients gives them."
        )
    gradients = [Gradient.of(*pair) for pair in pairs if pair[0] is not None]
    graph_tensors([x for gradient in gradients for x in gradient.tensors], "grads_and_vars")
    return gradients
