"""The forward pass of a run: what leads to its loss, and what each tensor there depends on."""

import enum
from collections import Counter

from kerasdebug.sessions import graphs
from kerasdebug.sessions.graphs import Op, Tensor
from kerasdebug.sessions.runs import Run

HANDS_ON = ("Identity", "StopGradient", "PlaceholderWithDefault")
_READS_ONLY_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape")
_ACTIVATIONS = "Relu Relu6 LeakyRelu Elu Selu Sigmoid Tanh Softplus Softsign Softmax"


class Origin(enum.Flag):
    """What a value depends on. Constants, shapes and scalars that are fed depend on nothing."""

    NOTHING = 0
    BATCH = enum.auto()
    WEIGHTS = enum.auto()
    CHANCE = enum.auto()


class Forward:
    """The operations between a run's inputs and its losses.

    Attributes:
        ops: All of them, in order.
        inputs: The sources that hold the batch.
        loss_ops: Cross-entropies, and whatever leads to a loss through scalars only.
        outputs: What the model hands to those, or else the losses.
    """

    def __init__(self, run: Run, losses: list[Tensor]) -> None:
        self.run = run
        self._members = graphs.ancestors((loss.op for loss in losses), run.makers)
        self.ops = graphs.in_order(run.graph, self._members)
        tensors = (*losses, *(x for op in self.ops for x in op.inputs))
        self._used = {x.name: x for x in tensors}
        self._origins: dict[Op, Origin] = {}
        for op in self.ops:
            self._origins[op] = self._origin_of_op(op)
        self.inputs = [
            x for x in self._used.values() if run.is_source(x) and self.origin(x) == Origin.BATCH
        ]
        self.loss_ops: set[Op] = set()
        self._find_loss_ops()
        handed = (x for op in self.ops if op in self.loss_ops for x in op.inputs)
        predictions = {x.name: x for x in handed if self._is_prediction(x)}
        self.outputs = list(predictions.values()) or losses

    def origin(self, tensor: Tensor) -> Origin:
        if tensor.name in self.run.fed:
            return Origin.NOTHING if graphs.is_scalar(tensor) else Origin.BATCH
        return self._origins.get(tensor.op, Origin.NOTHING)

    def is_live(self, tensor: Tensor) -> bool:
        """Whether it follows from the batch or the weights, as a dropout mask doesn't."""
        return bool(self.origin(tensor) & (Origin.BATCH | Origin.WEIGHTS))

    def results(self, op: Op) -> list[Tensor]:
        """The outputs that lead to the loss. The others are scratch space, or for gradients."""
        return [x for x in op.outputs if x.name in self._used and x.name not in self.run.fed]

    def maker(self, tensor: Tensor) -> Op:
        """The operation that computed it, behind any that only hand it on."""
        while tensor.op.type in HANDS_ON and not self.run.is_source(tensor):
            tensor = tensor.op.inputs[0]
        return tensor.op

    def activations(self) -> dict[str, Tensor]:
        """What an activation function gives, what leaves a scope with weights, and the outputs.

        Each is named by its layer's scope, or by itself where a scope has several.
        """
        layers = {graphs.scope_of(weight.op.name) for weight in self.run.weights} - {""}
        outputs = {x.name for x in self.outputs}
        found = []
        for tensor in (x for op in self.ops for x in self.results(op) if self._is_prediction(x)):
            layer = graphs.scope_of(tensor.name)
            while layer and layer not in layers:
                layer = graphs.scope_of(layer)
            users = (op.name for op in tensor.consumers() if op in self._members)
            leaves = layer and not all(name.startswith(f"{layer}/") for name in users)
            if leaves or tensor.name in outputs or tensor.op.type in _ACTIVATIONS.split():
                found.append((layer or graphs.label_of(tensor), tensor))
        uses = Counter(layer for layer, _ in found)
        return {layer if uses[layer] == 1 else graphs.label_of(x): x for layer, x in found}

    def _is_prediction(self, tensor: Tensor) -> bool:
        origin = self.origin(tensor)
        return (
            tensor.dtype.is_floating
            and Origin.WEIGHTS in origin
            and origin != Origin.WEIGHTS
            and tensor.op not in self.loss_ops
            and tensor.op not in self.run.hidden
        )

    def _origin_of_op(self, op: Op) -> Origin:
        if op.type in _READS_ONLY_SHAPE:
            return Origin.NOTHING
        if any(self.run.variable_behind(x) is not None for x in op.outputs):
            return Origin.WEIGHTS
        origin = Origin.CHANCE if graphs.is_random(op) else Origin.NOTHING
        for tensor in op.inputs:
            origin |= self.origin(tensor)
        brings_data = not (origin or op in self.run.hidden or op.type in graphs.CONTROL_FLOW)
        if brings_data and not graphs.is_pure(op) and not all(map(graphs.is_scalar, op.outputs)):
            return Origin.BATCH
        return origin

    def _find_loss_ops(self) -> None:
        tail: set[Op] = set()
        for op in reversed(self.ops):
            results = self.results(op)
            users = {user for x in results for user in x.consumers()} & self._members
            if all(map(graphs.is_scalar, results)) and users <= tail:
                tail.add(op)
        entropies = {op for op in self.ops if op.type.endswith("CrossEntropyWithLogits")}
        self.loss_ops = tail | entropies
        for op in self.ops:  # Per-example losses, on their way to the mean.
            makers = (x.op for x in op.inputs if self.is_live(x))
            if any(x in self.loss_ops and x not in tail for x in makers):
                self.loss_ops.add(op)
