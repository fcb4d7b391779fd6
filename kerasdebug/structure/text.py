"""One line for each node."""

import itertools
from collections.abc import Iterable, Sequence

from kerasdebug.structure.nodes import CONTROL, Node, Output, Shape, Source
from kerasdebug.text import count, printable

# A cell this much longer than its column's median sticks out, and doesn't widen every line.
_MAX_PADDING = 20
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
        return [printable(f"# {line}") for line in (f"{format}: {sizes}{results}", *notes)]

    def table(self) -> list[str]:
        rows = [self._cells(place) for place in range(len(self._nodes))]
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


def _width(column: Sequence[str]) -> int:
    lengths = sorted(map(len, column))
    return max(n for n in lengths if n <= lengths[len(lengths) // 2] + _MAX_PADDING)


def shapes_text(shapes: Iterable[Shape | None]) -> str:
    return "".join(map(_shape_text, shapes))


def outputs_text(outputs: Iterable[Output]) -> str:
    return ", ".join(f"{_shape_text(shape)} {dtype}".rstrip() for shape, dtype in outputs)


def _shape_text(shape: Shape | None) -> str:
    if shape is None:
        return "(...)"
    return f"({','.join('?' if size is None else str(size) for size in shape)})"
