"""A change to one Keras layer that may make it agree, and the layer that it is meant for."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Call, Slot
from kerasdebug.targets.pytorch.parameters import ModuleParameters
from kerasdebug.targets.pytorch.run import ModuleRun, TorchCall
from kerasdebug.targets.runtimes.anchors import Anchors
from kerasdebug.targets.runtimes.pairing import KerasPass

Function = Callable[..., Any]
_MISSING = object()


@dataclass(frozen=True)
class Remedy:
    """One change to try. The report says: "{fact}, and it would agree with … {advice}".

    Attributes:
        fact: What is so now, as in "its epsilon is 0.001". If it takes work to find that out, a
            function that does, which is called once the remedy has worked.
        advice: The change in words, as in "with epsilon=1e-05".
        attributes: For the layer or a part of it, the attributes to set.
        weights: New values, by the `id` of their variables.
        wrap: Runs as `wrap(call, *args, **kwargs)` in place of the layer's `call`.
        values: Tensors that replace these points.
        around: Makes a context that the run is made in.
        proves_little: Whether a healthy layer might agree with some tensor too, as it does with an
            earlier one when its activation is left off. Then the next pair has to agree.
    """

    fact: str | Callable[[], str]
    advice: str
    attributes: Sequence[tuple[Any, Mapping[str, Any]]] = ()
    weights: Mapping[int, Array] = field(default_factory=dict)
    wrap: Function | None = None
    values: Mapping[Slot, Array] = field(default_factory=dict)
    around: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    proves_little: bool = False

    def sentence(self, original: TorchCall, later: str | None) -> str:
        """Return the cause, once the remedy has made the layer, or a later one, agree."""
        if later:
            return f"{self._fact_in_words()}; {self.advice}, it makes {later} agree with {original}"
        return f"{self._fact_in_words()}, and it would agree with {original} {self.advice}"

    def plus(self, other: "Remedy") -> "Remedy":
        """Return new weights together with another change."""
        return Remedy(
            lambda: f"{self._fact_in_words()}, {other._fact_in_words()}",
            f"{self.advice} and {other.advice}",
            [*self.attributes, *other.attributes],
            self.weights,
            other.wrap,
            other.values,
            other.around,
            other.proves_little,
        )

    @contextlib.contextmanager
    def applied(self, layer: Any) -> Iterator[None]:
        """Change the layer for a while, behind the back of Keras's tracking of assignments."""
        changes, wrap, call = list(self.attributes), self.wrap, layer.call
        if wrap:
            changes.append((layer, {"call": lambda *args, **kwargs: wrap(call, *args, **kwargs)}))
        with contextlib.ExitStack() as undo:
            for owner, new in changes:
                for name, value in new.items():
                    undo.callback(_put_back, owner, name, vars(owner).get(name, _MISSING))
                    vars(owner)[name] = value
            undo.enter_context(self.around())
            yield

    def _fact_in_words(self) -> str:
        return self.fact if isinstance(self.fact, str) else self.fact()


def _put_back(owner: Any, name: str, value: Any) -> None:
    if value is _MISSING:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value


@dataclass(frozen=True)
class Suspicion:
    """A Keras layer that may be wrong, and what is known around it.

    Attributes:
        call: The layer's row.
        nearby: The module's unpaired tensors that may stand for it, the likeliest first.
        run: The module's run.
        parameters: The module's.
        anchors: The pairs so far.
        keras_pass: The Keras model's pass.
    """

    call: Call
    nearby: Sequence[int]
    run: ModuleRun
    parameters: ModuleParameters
    anchors: Anchors
    keras_pass: KerasPass

    @property
    def layer(self) -> Any:
        """The layer, or the plain operation."""
        return self.call.operation

    @property
    def parts(self) -> list[Any]:
        """The layer, and what computes for it without being a row: its cell, or what it wraps."""
        inner = (getattr(self.layer, name, None) for name in ("cell", "layer"))
        return [self.layer, *([] if self.call.children else (x for x in inner if x is not None))]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """That of its first input."""
        shapes = (self.call.shapes[slot] for slot in self.call.slots("in"))
        return tuple(size or 0 for size in next(shapes, ()))

    def torch_calls(self, *words: str) -> list[TorchCall]:
        """Return the module's nearby calls, or those that have one of the words in their names."""
        calls = dict.fromkeys(self.run.calls[node] for node in self.nearby)
        return [call for call in calls if not words or any(x in call.function for x in words)]

    def numbers(self) -> list[float]:
        """Return the floats that the module uses nearby."""
        return list(dict.fromkeys(x for call in self.torch_calls() for x in call.numbers))

    def sizes(self, rank: int, *words: str) -> list[tuple[int, ...]]:
        """Return the sizes, one for each of `rank` axes, that such calls are given nearby."""
        found = (x for call in self.torch_calls(*words) for x in call.sizes)
        full = (x * rank if len(x) == 1 else x for x in found)
        return list(dict.fromkeys(x for x in full if len(x) == rank))

    def weight(self, variable: Any) -> Array:
        """Return the value of one of its variables."""
        keras_pass = self.keras_pass
        return keras_pass.backend.to_numpy(keras_pass.subject.weights[id(variable)])
