"""What differs between two graphs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kerasdebug.structure.matching import match
from kerasdebug.structure.nodes import Node, Source
from kerasdebug.structure.structure import Structure
from kerasdebug.structure.text import Lines, outputs_text, shapes_text
from kerasdebug.text import printable


@dataclass(frozen=True)
class Difference:
    """A node that only one graph has, or that changed. With neither name, the model's outputs.

    Attributes:
        first: Its name in the first graph.
        second: Its name in the second.
        text: A line that starts with "-", "+" or "~".
    """

    first: str | None
    second: str | None
    text: str


def differences(first: Structure, second: Structure) -> list[Difference]:
    """List them in the order of the nodes."""
    pairs = match(first, second)
    ours, theirs = Lines(first.nodes), Lines(second.nodes)

    def rewiring(what: str, old: Sequence[Source], new: Sequence[Source]) -> list[str]:
        if [(pairs.get(place), output) for place, output in old] == list(new):
            return []
        before, after = (
            ", ".join(graph.nodes[at].name + f":{output}" * (output > 0) for at, output in sources)
            for graph, sources in ((first, old), (second, new))
        )
        return [_change(what, before, after)]

    found: list[tuple[float, Difference]] = []
    for place, node in enumerate(first.nodes):
        if place not in pairs:
            found.append((place, Difference(node.name, None, f"- {ours.line(place)}")))
            continue
        other = second.nodes[pairs[place]]
        if changes := [*_changes(node, other), *rewiring("inputs", node.inputs, other.inputs)]:
            titles = " / ".join(dict.fromkeys((ours.title(place), theirs.title(pairs[place]))))
            text = printable(f"~ {titles}: {'; '.join(changes)}")
            found.append((place, Difference(node.name, other.name, text)))
    counterparts, previous = {new: old for old, new in pairs.items()}, -1
    for place, node in enumerate(second.nodes):
        previous = counterparts.get(place, previous)
        if place not in counterparts:
            found.append((previous + 0.5, Difference(None, node.name, f"+ {theirs.line(place)}")))
    for change in rewiring("outputs", first.outputs, second.outputs):
        found.append((len(first.nodes), Difference(None, None, printable(f"~ {change}"))))
    return [difference for _, difference in sorted(found, key=lambda item: item[0])]


def _changes(old: Node, new: Node) -> Iterator[str]:
    before, after = _facts(old), _facts(new)
    for key in {**before, **after}:
        if before.get(key, "") != after.get(key, ""):
            yield _change(key.rstrip("="), before.get(key, ""), after.get(key, ""))


def _facts(node: Node) -> Mapping[str, str]:
    return {
        "kind": node.kind,
        **{f"{key}=": value for key, value in node.settings.items()},
        "output": outputs_text(node.outputs),
        "weights": shapes_text(node.weights),
        "device": node.device,
    }


def _change(what: str, old: str, new: str) -> str:
    return f"{what} {old or 'unset'} -> {new or 'unset'}"
