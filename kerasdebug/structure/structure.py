"""A model's graph, and its views."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.errors import UsageError
from kerasdebug.structure import views
from kerasdebug.structure.drawing import draw
from kerasdebug.structure.nodes import Node, Source
from kerasdebug.structure.text import Lines


@dataclass(frozen=True, repr=False)
class Structure:
    """What is connected to what. `str()` gives a header and one line for each node.

    Attributes:
        nodes: The inputs, and then every other node after those that feed it.
        outputs: The model's results.
        format: What it was read from.
        notes: What could not be seen.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[Source, ...]
    format: str
    notes: tuple[str, ...] = ()

    @property
    def labels(self) -> list[str]:
        """The nodes' names, in the order of `adjacency`."""
        return [node.name for node in self.nodes]

    @property
    def adjacency(self) -> Array:
        """A dense matrix, made anew each time, in which `[i][j]` is 1 if node i feeds node j."""
        # Wide enough for products of the matrix, which count paths.
        matrix = np.zeros((len(self.nodes),) * 2, np.int32)
        for place, node in enumerate(self.nodes):
            matrix[[source.place for source in node.inputs], place] = 1
        return matrix

    @property
    def compact(self) -> str:
        """NAS-Bench-201's string: a group of `operation~source` for each node after the first."""
        return views.compact(self.nodes)

    def view(self, format: str = "text") -> str:
        """The graph as "text", "ascii", "compact", "adjacency", "json" or "dot"."""
        if format not in VIEWS:
            raise UsageError(f"format={format!r} must be one of {', '.join(VIEWS)}.")
        return VIEWS[format](self)

    def __repr__(self) -> str:
        lines = Lines(self.nodes)
        return "\n".join([*lines.header(self.format, self.outputs, self.notes), *lines.table()])


VIEWS: dict[str, Callable[[Structure], str]] = {
    "text": repr,
    "ascii": lambda graph: draw(graph.nodes),
    "compact": lambda graph: graph.compact,
    "adjacency": lambda graph: views.matrix(graph.nodes),
    "json": lambda graph: views.as_json(graph.nodes, graph.outputs, graph.format, graph.notes),
    "dot": lambda graph: views.dot(graph.nodes),
}
