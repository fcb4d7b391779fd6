"""Pieces of the sentences that users read."""


def count(number: int, noun: str) -> str:
    """Give "1 layer" or "2 layers"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Escape control characters, so that a layer's name can't steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
