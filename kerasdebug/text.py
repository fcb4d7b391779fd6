"""Pieces of the sentences that users read."""


def count(number: int, noun: str) -> str:
    """Return "1 layer" or "2 layers"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Escape control characters, so that a layer's name can't steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_share(share: float) -> str:
    """Return a share as a percentage with two digits."""
    if share >= 10:
        return "over 1,000%"
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def as_number(value: float) -> str:
    """Return a number as it is easiest to read: "65,504", or with three digits."""
    return f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.3g}"
