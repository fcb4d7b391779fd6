"""Globs over row names."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from kerasdebug.errors import UsageError

_CALL_NUMBER = re.compile(r"#\d+(?=/|$)")


def as_patterns(value: str | Iterable[str], argument: str) -> tuple[str, ...]:
    """Accept one glob or several."""
    patterns = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else (*value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(f"{argument}={value!r} must be a glob, such as 'block1/*', or a list.")
    return patterns


def matches(pattern: str, name: str) -> bool:
    """Whether a glob names this row or a row around it, by its path or by its own name."""
    for spelling in {name, _CALL_NUMBER.sub("", name)}:
        parts = spelling.split("/")
        for end, part in enumerate(parts, 1):
            # Equality comes first, because a name may itself hold brackets.
            candidates = (part, "/".join(parts[:end]))
            if any(text == pattern or fnmatchcase(text, pattern) for text in candidates):
                return True
    return False
