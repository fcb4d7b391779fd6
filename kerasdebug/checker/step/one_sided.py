"""The rows for a loss term or an update that only one side has."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NoReturn

from kerasdebug.checker.passes import Passes
from kerasdebug.checker.step.names import row_name
from kerasdebug.checker.step.results import PARTS, JudgedRow
from kerasdebug.diff.judging.forward import judge_rows
from kerasdebug.diff.judging.limits import FORMATS, Limits, NumberFormat
from kerasdebug.diff.judging.questions import Key, Row
from kerasdebug.diff.records import LayerDiff
from kerasdebug.targets.protocol import OneSided

# For each kind: the class that a report shows and the cause.
_WORDS = {
    "regularizer": ("Regularizer", "only the {} regularizes this weight."),
    "added loss": ("Loss", "only on the {} does this layer add a loss."),
    "update": ("Optimizer", "only the {} trains this weight; the other has frozen it."),
}


class _OneSidedRow(Row):
    def __init__(self, part: OneSided, owner: str) -> None:
        self.class_name, cause = _WORDS[part.kind]
        self.name, self.kind = row_name(part.kind, owner), part.kind
        self.setup_difference = cause.format(part.side)

    @property
    def number_format(self) -> NumberFormat:
        return FORMATS["float32"]

    def tensors(self) -> list[Key]:
        return []

    def pair(self, key: Key) -> NoReturn:
        raise KeyError(key)


def one_sided_rows(
    passes: Passes,
    parts: Iterable[OneSided],
    layers: Container[str],
    weights: Mapping[int, str],
    limits: Limits,
) -> Iterator[JudgedRow]:
    """Yield a row for each part that belongs to one of these layers or named weights."""
    for part in parts:
        if isinstance(part.owner, str):
            call_name, owner = part.owner, part.owner in layers and passes.label(part.owner)
        else:
            call_name = owner = weights.get(part.owner, "")
        if owner:
            row = _OneSidedRow(part, owner)
            outcome = judge_rows([row], limits)[row.name]
            metrics = outcome.metrics(math.nan, row.pair)
            record = LayerDiff(0, row.name, row.class_name, None, metrics, part=PARTS[row.kind])
            yield JudgedRow(record, outcome, call_name, None)
