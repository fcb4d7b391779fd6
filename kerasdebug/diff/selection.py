"""Index selections: which rows to store or export."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from kerasdebug.diff.records import FAULTS, LayerDiff
from kerasdebug.errors import UsageError

MAX_CHARACTERS = 20_000
_RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_REMEDY = "Write indices and ranges as in '0-3,9,10-100', '-1' for all, or 'faults'."


@dataclass(frozen=True)
class IndexSelection:
    """A set of rows. It is false when it can select nothing.

    Attributes:
        ranges: First and last index of each range.
        everything: Whether every row is selected.
        faults: Whether the rows at fault are selected too.
    """

    ranges: tuple[tuple[int, int], ...] = ()
    everything: bool = False
    faults: bool = False

    @classmethod
    def parse(cls, text: str | int | None) -> "IndexSelection":
        """Read "0-3,9,faults" or "-1". None, False, "" and "none" select nothing."""
        if text is None or text is False:
            return cls()
        if text is True or not isinstance(text, str | Integral):
            raise UsageError(f"{text!r:.60} is not an index selection. {_REMEDY}")
        text = str(text)
        if len(text) > MAX_CHARACTERS:
            raise UsageError(f"An index selection may have {MAX_CHARACTERS:,} characters at most.")
        if text.strip().lower() in ("", "none"):
            return cls()
        parts = [part.strip() for part in text.split(",")]
        words = {part.lower() for part in parts}
        ranges = (_parse_range(part) for part in parts if part.lower() not in ("-1", "faults"))
        return cls(tuple(ranges), everything="-1" in words, faults="faults" in words)

    def pick(self, rows: Iterable[LayerDiff]) -> list[LayerDiff]:
        """Give the selected rows of a report, each once, smallest index first.

        A range that starts among the layers ends with them. Otherwise "0-9" would take in the
        weights' changes on a small model, but not on a large one.
        """
        ordered = sorted(rows, key=lambda row: row.index)
        layers_end = next((row.index for row in ordered if row.part != "layer"), 0)

        def is_selected(row: LayerDiff) -> bool:
            if self.everything or (self.faults and row.verdict in FAULTS):
                return True
            lowest = 0 if row.part == "layer" else layers_end
            return any(lowest <= first <= row.index <= last for first, last in self.ranges)

        return list(filter(is_selected, ordered))

    def __bool__(self) -> bool:
        return bool(self.ranges) or self.everything or self.faults

    def __str__(self) -> str:
        parts = [str(first) if first == last else f"{first}-{last}" for first, last in self.ranges]
        return ",".join(parts + ["-1"] * self.everything + ["faults"] * self.faults) or "none"


def _parse_range(part: str) -> tuple[int, int]:
    if not part:
        raise UsageError(f"The index selection has a comma too many. {_REMEDY}")
    if (match := _RANGE.fullmatch(part)) is None:
        raise UsageError(f"{part[:40]!r} is not an index or a range. {_REMEDY}")
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise UsageError(f"The range {part!r} runs backwards. Write '{last}-{first}'.")
    return first, last
