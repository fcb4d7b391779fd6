"""Words for what checks covered and left out. Reports, the terminal and logs share them."""

from collections import Counter
from collections.abc import Iterable

from kerasdebug.diff.records import Part
from kerasdebug.text import count

# In the order of a report's rows. The dashboard's format.js has the same words.
NOUNS: dict[Part, str] = {
    "layer": "layer",
    "state": "state variable",
    "loss": "loss term",
    "update": "update",
    "metric": "metric",
}


def count_rows(parts: Iterable[Part], adjective: str = "", last: str = "and") -> str:
    """Return "3 layers, 1 loss term and 4 updates", given each row's part. No rows are "0 layers".

    Args:
        parts: The part of each row.
        adjective: A word to put before each noun, as in "2 other layers".
        last: The word before the last count.
    """
    counts = Counter(parts) or {"layer": 0}
    nouns = {part: f"{adjective} {noun}".strip() for part, noun in NOUNS.items() if part in counts}
    *most, final = (count(counts[part], noun) for part, noun in nouns.items())
    return f"{', '.join(most)} {last} {final}" if most else final


def count_checks(compared: int, total: int) -> str:
    """Return "11 checks", or "3 of 11 checks" if only 3 of them could compare the outputs."""
    return count(total, "check") if compared == total else f"{compared:,} of {total:,} checks"


def left_out(sentences: Counter[str], checks: int) -> list[str]:
    """Return what a series of checks did not compare, given how many of them said each sentence."""
    return [
        text if times >= checks else f"{text.rstrip('.')} (in {times:,} of {checks:,} checks)."
        for text, times in sentences.items()
    ]
