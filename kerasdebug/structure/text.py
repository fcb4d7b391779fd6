"""One line for each node."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kerasdebug.structure.nodes import CONTROL, Node, Output, Shape, Source
from kerasdebug.text import count, printable

# A longer name loses its middle. Its end says the most.
_MAX_NAME, _NAME_START = 64, 16
# A longer cell, such as a list of many inputs, sticks out and doesn't widen every line.
_MAX_COLUMN = len("<- ") + _MAX_NAME
_MAX_LISTED_OUTPUTS = 20


class Lines:
    """Spells out the nodes of one graph.

    Attributes:
        numbers: Each node's index. Inputs have none.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        counter = itertools.count()
        self.numbers = [None if node.is_input else next(counter) for node in nodes]

    def header(self, format: str, outputs: Sequence[Source], notes: Sequence[str]) -> list[str]:
        inputs = self.numbers.count(None)
        sizes = f"{count(inputs, 'input')}, {count(len(self._nodes) - inputs, 'node')}"
        more = ",..." * (len(outputs) > _MAX_LISTED_OUTPUTS)
        results = f"; output {self.sources(outputs[:_MAX_LISTED_OUTPUTS])}{more}" * bool(outputs)
        if any(len(node.name) > _MAX_NAME for node in self._nodes):
            notes = [*notes, "Long names are shortened. --format json has them in full."]
        return [printable(f"# {line}") for line in (f"{format}: {sizes}{results}", *notes)]

    def table(self) -> list[str]:
        """Return a line for each node, in columns."""
        short = Lines([_with_short_name(node) for node in self._nodes])
        rows = [short._cells(place) for place in range(len(self._nodes))]
        widths = [_width(column) for column in zip(*rows, strict=True)]
        digits = len(str(len(rows)))
        return [
            "  ".join([number.rjust(digits), *map(str.ljust, cells, widths[1:])]).rstrip()
            for number, *cells in rows
        ]

    def line(self, place: int) -> str:
        """A node's line on its own, without padding."""
        return "  ".join(filter(None, self._cells(place)))

    def title(self, place: int) -> str:
        return " ".join(filter(None, self._cells(place)[:2]))

    def sources(self, sources: Iterable[Source]) -> str:
        return ",".join(map(self._source, sources))

    def _source(self, source: Source) -> str:
        number = self.numbers[source.place]
        text = self._nodes[source.place].name if number is None else str(number)
        if source.output == CONTROL:
            return f"^{text}"
        return f"{text}:{source.output}" if source.output else text

    def _cells(self, place: int) -> list[str]:
        node, number = self._nodes[place], self.numbers[place]
        details = [f"{key}={value}" for key, value in node.settings.items()]
        details += [f"weights={shapes_text(node.weights)}"] * bool(node.weights)
        details += [f"device={node.device}"] * bool(node.device)
        cells = [
            "" if number is None else str(number),
            node.name,
            node.kind,
            f"<- {self.sources(node.inputs)}" * bool(node.inputs),
            outputs_text(node.outputs),
            " ".join(details),
        ]
        return [cell if cell.isprintable() else printable(cell) for cell in cells]


def _with_short_name(node: Node) -> Node:
    if len(node.name) <= _MAX_NAME:
        return node
    start = f"{node.name[:_NAME_START]}..."
    return replace(node, name=start + node.name[len(start) - _MAX_NAME :])


def _width(column: Sequence[str]) -> int:
    return max((len(cell) for cell in column if len(cell) <= _MAX_COLUMN), default=0)


def shapes_text(shapes: Iterable[Shape | None]) -> str:
    return "".join(map(_shape_text, shapes))


def outputs_text(outputs: Iterable[Output]) -> str:
    return ", ".join(f"{_shape_text(shape)} {dtype}".rstrip() for shape, dtype in outputs)


def _shape_text(shape: Shape | None) -> str:
    if shape is None:
        return "(...)"
    return f"({','.join('?' if size is None else str(size) for size in shape)})"
