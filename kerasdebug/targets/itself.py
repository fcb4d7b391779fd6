"""What the sides share that run the model against itself, in this process."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from kerasdebug.capture.backend import Backend
from kerasdebug.capture.calls import Trace
from kerasdebug.diff.judging.questions import SelfCheck
from kerasdebug.diff.records import Side
from kerasdebug.targets.local import LocalTarget
from kerasdebug.targets.protocol import TargetWrapper

_MEANINGS = {
    "single": "one example at a time",
    "reloaded": "saved, and loaded in a new process",
    "again": "a second run",
}


def labelled(side: Side, word: SelfCheck) -> Side:
    """Return a side's description, with what the word does to it."""
    parts = f"{word}: {_MEANINGS[word]}", side.detail
    return replace(side, detail="; ".join(filter(None, parts)))


class SameModel(TargetWrapper):
    """Runs the model in the reference's own `place`, but for the one thing that a word names."""

    self_check: SelfCheck
    _place: LocalTarget

    def __init__(self, backend: Backend, place: LocalTarget) -> None:
        self._backend, self._place = backend, place
        self._caveats: list[str] = []

    @functools.cached_property
    def side(self) -> Side:
        return labelled(self._place.side, self.self_check)

    def in_float32(self) -> "SameModel":
        place = self._place.in_float32()
        return self if place is self._place else type(self)(self._backend, place)

    def require_really_ran(self, trace: Trace, role: str) -> None:
        self._place.require_really_ran(trace, role)

    def caveats(self) -> Sequence[str]:
        return self._caveats
