"""The records that a model's graph is made of, whatever its format."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from kerasdebug.errors import UsageError

# A size is None where it is not known, and a name where the file gives one.
Shape = tuple[int | str | None, ...]

CONTROL = -1
MAX_NODES = 1_000_000
MAX_NESTING = 64
MAX_NUMBERS = 8
_MAX_CHARACTERS = 60

_Key = TypeVar("_Key", bound=Hashable)


class Source(NamedTuple):
    """An output of the node at a place in the graph. CONTROL only says what runs first."""

    place: int
    output: int = 0


class Output(NamedTuple):
    """A tensor's shape and dtype. None and "" stand for what the format doesn't say."""

    shape: Shape | None = None
    dtype: str = ""


@dataclass(frozen=True)
class Node:
    """An input, or one call of a layer or an operation.

    Attributes:
        name: Unique in its graph.
        kind: Its class, or its operation's type.
        inputs: Where its tensors come from.
        outputs: What it gives.
        settings: What sets it apart from others of its kind, as text.
        weights: The shapes of the weights that it uses.
        device: Where it was told to run, if anywhere.
        parent: The name of the layer that called it.
        is_input: Whether it is an input of the model.
    """

    name: str
    kind: str
    inputs: tuple[Source, ...] = ()
    outputs: tuple[Output, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    weights: tuple[Shape | None, ...] = ()
    device: str = ""
    parent: str | None = None
    is_input: bool = False


def value_text(value: Any) -> str:
    """Spell a setting briefly. Of a long list only the length shows, since it may be weights."""
    if isinstance(value, bytes):
        is_short = len(value) <= _MAX_CHARACTERS
        value = value.decode(errors="replace") if is_short else f"<{len(value)} bytes>"
    if isinstance(value, list | tuple):
        if len(value) > MAX_NUMBERS:
            return f"<{len(value)} values>"
        return f"[{','.join(map(value_text, value))}]"
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 3]}..."


class Names:
    """Hands out names, with `#2` and so on for those that come again."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def claim(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self.claim(f"{name}#{self._uses[name]}")


def sources_first(roots: Iterable[_Key], sources: Callable[[_Key], Iterable[_Key]]) -> list[_Key]:
    """All that the roots depend on, depth first, each after its sources except around a loop."""
    order: list[_Key] = []
    seen: set[_Key] = set()
    for root in roots:
        stack = [] if root in seen else [(root, iter(sources(root)))]
        seen.add(root)
        while stack:
            for source in stack[-1][1]:
                if source not in seen:
                    seen.add(source)
                    stack.append((source, iter(sources(source))))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def require_within_limits(nodes: int, nesting: int) -> None:
    if nodes > MAX_NODES:
        raise UsageError(f"it has over {MAX_NODES:,} nodes, which is the limit")
    if nesting > MAX_NESTING:
        raise UsageError(f"it is nested over {MAX_NESTING} deep, which is the limit")
