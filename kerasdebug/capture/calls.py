"""What goes into one pass through a model, and what comes out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import keras

from kerasdebug.diff.quantization import Quantization

Tensor = Any  # A backend's tensor, or a NumPy array on its way to becoming one.
Role = Literal["in", "out", "in_mask", "out_mask", "draw", "loss", "weight", "state", "logits"]

ROOT = ""  # The row name of the model itself.


class Slot(NamedTuple):
    """A tensor's place in a pass: a row's input, output, mask, draw, added loss or weight.

    A weight's position is its place in the layer's `weights`. A "state" is the value that a row
    writes to the variable at that place in its `writable_variables`. "logits" are what a softmax
    or a sigmoid made an output from.
    """

    row: str
    role: Role
    position: int

    @property
    def mask(self) -> "Slot":
        return Slot(self.row, "in_mask" if self.role == "in" else "out_mask", self.position)


def is_within(row: str, outer: str) -> bool:
    """Return whether a row is `outer`, or is called inside it."""
    return outer in (ROOT, row) or row.startswith(f"{outer}/")


# For a slot that a layer's own code computes: the slots that it is made from.
Links = Mapping[Slot, Sequence[Slot]]


@dataclass(frozen=True)
class _Hole:
    position: int


def _is_tensor(leaf: Any) -> bool:
    return keras.ops.is_tensor(leaf) and not isinstance(leaf, keras.Variable)


@dataclass(frozen=True)
class Template:
    """A nest of arguments or results with its tensors taken out."""

    nest: Any

    @staticmethod
    def split(
        nest: Any, is_taken: Callable[[Any], bool] = _is_tensor
    ) -> tuple["Template", list[Tensor]]:
        """Return the template, and the leaves that were taken out of it."""
        tensors: list[Tensor] = []

        def take(leaf: Any) -> Any:
            if not is_taken(leaf):
                return leaf
            tensors.append(leaf)
            return _Hole(len(tensors) - 1)

        return Template(_map(take, nest)), tensors

    def fill(self, tensors: list[Tensor]) -> Any:
        def put(leaf: Any) -> Any:
            return tensors[leaf.position] if isinstance(leaf, _Hole) else leaf

        return _map(put, self.nest)


def _map(change: Callable[[Any], Any], nest: Any) -> Any:
    """`keras.tree.map_structure`, but quick for the plain nests that nearly every call has."""
    if type(nest) in (tuple, list):
        return type(nest)([_map(change, item) for item in nest])
    if type(nest) is dict:
        changed = {key: _map(change, nest[key]) for key in sorted(nest, key=str)}
        return {key: changed[key] for key in nest}
    if isinstance(nest, Collection) and not hasattr(nest, "dtype") and not isinstance(nest, str):
        return keras.tree.map_structure(change, nest)
    return change(nest)


class StepOperation(keras.Operation):
    """A part of a training step that is no layer, such as a loss, in a form that a pass can call.

    So every side runs it, compiles it and takes its gradient just as it does for a layer.

    Attributes:
        layers: The layers that its code may use. Their calls count as part of it.
        settings: Changes whenever a compiled pass of it is out of date.
    """

    layers: Sequence[Any] = ()
    settings: str = ""

    def __init__(self) -> None:
        super().__init__(name="step")

    def parts(self) -> list[Any]:
        """Return the losses, metrics or the like that it runs, or their blueprints."""
        return []

    def part_behind(self, arguments: Mapping[str, Any], result: str | None) -> Any:
        """Return which of several parts gives a result. Call it inside a stateless scope."""
        return None


@dataclass
class Statement:
    """One run of one statement in the user's code. The first of a row's is the call itself.

    Attributes:
        name: The lines that led to it, each with a count. It is the same on both sides.
        file: Its file's path, or "" for the call itself.
        line: Its first line.
        dtypes: The dtype of each tensor that it reads ("in") or makes ("out").
        sources: For a tensor that it reads, the slot at which another statement made it.
        may_inherit: Whether it reads a computed value that can't be fed, such as a NumPy array.
    """

    name: str
    file: str
    line: int
    dtypes: dict[Slot, str] = field(default_factory=dict)
    sources: dict[Slot, Slot] = field(default_factory=dict)
    may_inherit: bool = False


@dataclass
class Call:
    """One row as a pass saw it.

    Attributes:
        name: The row's name.
        parent: The row that made the call, or None at the top of the pass.
        operation: The layer or plain operation.
        arguments: Its `(args, kwargs)`.
        is_graph: Whether it only wires its sublayers together, as Sequential does.
        compute_dtype: A layer's, as it was during the pass.
        autocast_dtype: What Keras cast its float inputs to, if anything.
        context: What Keras handed down to it besides, such as `training`.
        result: The nest of its outputs.
        dtypes: The dtype of each of its slots.
        shapes: The shape of each of its inputs and outputs.
        sources: For an input, the slot that it came from unchanged: an input of the parent or an
            output of a sibling. For an output, one of its own inputs or a sublayer's output.
        children: The rows that it called.
        writes: The dtype of each variable that it assigned to, by its "state" slot.
        activations: For an outermost call's outputs that come straight from a softmax or a sigmoid:
            that function's name and its axis.
        global_draws: The functions of NumPy's and Python's global generators that it called.
        stateful_draws: The functions that it called on a generator that can't be wound back.
        unshared_draws: Whether it drew random numbers that the other side can't be given.
        gives_mask: For an outermost call, whether an output has a mask.
        error: What it raised, if it did.
        left_the_cpu: Why it ran on an accelerator in a pass on the CPU, as a sentence, if it did.
        incomparable: Why its outputs have no counterpart on this side, as a sentence, if so.
        setup_difference: How this side is wired differently, as a sentence, if no value shows it.
        fused_into: The later row that answers for it, where its outputs are never made.
        quantized: How the tensors that it answers for are quantized, for those that are.
        statements: Those of its code, in the order in which they finished, if they were watched.
    """

    name: str
    parent: str | None
    operation: Any
    arguments: Template
    is_graph: bool
    compute_dtype: str | None
    autocast_dtype: str | None
    context: Mapping[str, Any] = field(default_factory=dict)
    result: Template = field(default_factory=lambda: Template(None))
    dtypes: dict[Slot, str] = field(default_factory=dict)
    shapes: dict[Slot, tuple[int | None, ...]] = field(default_factory=dict)
    sources: dict[Slot, Slot] = field(default_factory=dict)
    children: list[str] = field(default_factory=list)
    writes: dict[Slot, str] = field(default_factory=dict)
    activations: dict[Slot, tuple[str, int]] = field(default_factory=dict)
    global_draws: set[str] = field(default_factory=set)
    stateful_draws: set[str] = field(default_factory=set)
    unshared_draws: bool = False
    gives_mask: bool = False
    error: str | None = None
    left_the_cpu: str | None = None
    incomparable: str | None = None
    setup_difference: str | None = None
    fused_into: str | None = None
    quantized: Mapping[Slot, Quantization] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)

    def slots(self, role: Role) -> list[Slot]:
        return [slot for slot in self.dtypes if slot.role == role]


@dataclass(frozen=True)
class Pull:
    """Turns a pass into a backward one, whose trace holds gradients in place of values.

    Attributes:
        seeds: The gradient to hand to the tensor that arrives at each of these slots.
        shapes: The slots whose gradients are wanted. One that no gradient reaches may be left out
            of the trace.
        cut_at: The rows at whose edges gradients stop, so that each gets only its own seeds. Any
            other row counts as part of its parent's own code.
        crosses_feeds: Whether a gradient passes through a fed value, to the tensor it replaced.
    """

    seeds: Mapping[Slot, Tensor]
    shapes: Mapping[Slot, tuple[int, ...]]
    cut_at: frozenset[str] = frozenset()
    crosses_feeds: bool = False


@dataclass(frozen=True)
class Plan:
    """What one pass records, and what it hands on in place of the model's own values.

    Attributes:
        record: The slots to record, or None for all of them.
        feeds: Values that replace these slots, after they are recorded.
        guide: The reference's calls. An input that comes from the same source as there is left
            alone, and a layer that raises is replaced by its feeds.
        perturb: Changes every layer's float outputs. For eager passes only.
        pull: The gradients to take.
        skipped: Rows that are not run, since the feeds have all of their outputs.
        is_watched: If false, no call is a row, so the model runs as it does without kerasdebug.
        source_files: If given, each statement of the outermost row has slots too, which are always
            recorded. It holds the text of files by their paths, for a process that can't read them.
    """

    record: frozenset[Slot] | None = None
    feeds: Mapping[Slot, Tensor] = field(default_factory=dict)
    guide: Mapping[str, Call] = field(default_factory=dict)
    perturb: Callable[[Tensor], Tensor] | None = None
    pull: Pull | None = None
    skipped: frozenset[str] = frozenset()
    is_watched: bool = True
    source_files: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Trace:
    """The result of one pass.

    Attributes:
        calls: In the order in which they finished.
        values: What was recorded, in the host's memory.
        devices: Those that recorded outputs were computed on, as far as that was looked at.
    """

    calls: Mapping[str, Call]
    values: Mapping[Slot, Tensor]
    devices: Collection[str] = field(default=(), kw_only=True)

    def origin(self, slot: Slot) -> Slot:
        """Return the slot where a tensor was first seen, before any rows that only handed it on."""
        while slot.row in self.calls and (source := self.calls[slot.row].sources.get(slot)):
            slot = source
        return slot

    def graph(self, links: Links | None = None) -> dict[Slot, Sequence[Slot]]:
        """Return each input and output, in the order of the pass, with the slots that feed it.

        A tensor that is only handed on is fed by its source. One that a layer's own code computes
        is fed by its `links`. Without links, it is fed by all that this code could have used: the
        layer's inputs, and the outputs of the sublayers that had finished.
        """
        graph: dict[Slot, Sequence[Slot]] = {}

        def add(call: Call, role: Role, available: list[Slot]) -> list[Slot]:
            for slot in (slots := call.slots(role)):
                computed_from = available if links is None else links.get(slot, ())
                graph[slot] = [call.sources[slot]] if slot in call.sources else [*computed_from]
            return slots

        def visit(call: Call, outside: list[Slot]) -> list[Slot]:
            available = add(call, "in", outside)
            for child in filter(self.calls.__contains__, call.children):
                available += visit(self.calls[child], available)
            return add(call, "out", available)

        for call in self.calls.values():
            if call.parent is None:
                visit(call, [])
        return graph
