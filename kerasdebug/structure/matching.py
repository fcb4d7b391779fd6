"""Pairs the nodes of two graphs by what they are and where they stand, never by name."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from kerasdebug.structure.nodes import Node, sources_first
from kerasdebug.structure.structure import Structure

Pairs = list[tuple[int, int]]
Likeness = Callable[[Node], Hashable]

# Aligning is quadratic. Past this many pairs, only the rarer nodes guide it.
_MAX_EXACT_PAIRS = 4_000_000


def match(first: Structure, second: Structure) -> dict[int, int]:
    """Give the place in `second` of each node of `first` that has a counterpart."""
    ours, theirs = _families(first), _families(second)
    pending: list[tuple[str | bool, str | bool]] = [(False, False), (True, True)]
    found: dict[int, int] = {}
    while pending:
        one, other = pending.pop()
        left, right = ours[one], theirs[other]
        for i, j in _align([first.nodes[at] for at in left], [second.nodes[at] for at in right]):
            found[left[i]] = right[j]
            pending.append((first.nodes[left[i]].name, second.nodes[right[j]].name))
    return found


def _families(graph: Structure) -> dict[str | bool, list[int]]:
    """The inputs under True, other nodes under their parent's name, or False if they have none.

    They are ordered by their wiring, since two files may list the same branches in other orders.
    """
    nodes = graph.nodes
    results = [source.place for source in graph.outputs]
    used = {source.place for node in nodes for source in node.inputs}.union(results)
    inputs = [place for place, node in enumerate(nodes) if node.is_input]
    loose_ends = [place for place in range(len(nodes)) if place not in used]
    roots = [*inputs, *loose_ends, *results, *range(len(nodes))]
    families: dict[str | bool, list[int]] = defaultdict(list)
    for place in sources_first(roots, lambda at: (source.place for source in nodes[at].inputs)):
        families[nodes[place].parent or nodes[place].is_input].append(place)
    return families


def _align(left: Sequence[Node], right: Sequence[Node]) -> Pairs:
    def cost(pairs: Pairs) -> int:
        unpaired = len(left) + len(right) - 2 * len(pairs)
        return unpaired + sum(left[i].kind != right[j].kind for i, j in pairs)

    in_turn = [(place, place) for place in range(min(len(left), len(right)))]
    if not cost(in_turn):
        return in_turn
    aligned = _common(left, right, range(len(left)), range(len(right)), (_all_but_name, _kind))
    return min([in_turn] * (len(left) == len(right)) + [aligned], key=cost)


def _common(
    left: Sequence[Node], right: Sequence[Node], a: range, b: range, likenesses: Sequence[Likeness]
) -> Pairs:
    """Pair the nodes that are alike in the strictest way, and then those in between."""
    if not likenesses:
        return list(zip(a, b, strict=True)) if len(a) == len(b) else []
    likeness, *looser = likenesses
    ours, theirs = [likeness(left[i]) for i in a], [likeness(right[j]) for j in b]
    head = _alike(ours, theirs)
    tail = _alike(ours[head:][::-1], theirs[head:][::-1])
    middle = slice(head, -tail or None)
    is_large = len(a[middle]) * len(b[middle]) > _MAX_EXACT_PAIRS
    matcher = difflib.SequenceMatcher(None, ours[middle], theirs[middle], autojunk=is_large)
    pairs = list(zip(a[:head], b[:head], strict=True))
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        stretches = a[middle][i:i_end], b[middle][j:j_end]
        pairs += _common(left, right, *stretches, () if tag == "equal" else looser)
    return pairs + list(zip(a[len(a) - tail :], b[len(b) - tail :], strict=True))


def _alike(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def _all_but_name(node: Node) -> Hashable:
    return node.kind, node.outputs, node.weights, tuple(node.settings.items())


def _kind(node: Node) -> Hashable:
    return node.kind
