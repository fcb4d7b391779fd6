"""Reads a request's query, and refuses a bad one with its cause."""

import math
from collections.abc import Mapping
from typing import Any

from kerasdebug.errors import UsageError

Query = Mapping[str, str]
Fields = dict[str, Any]


def choice_of(query: Query, key: str, choices: tuple[str, ...]) -> str:
    if (value := query.get(key, choices[0])) not in choices:
        raise UsageError(f"{key}={value!r} must be one of {', '.join(choices)}.")
    return value


def number_of(query: Query, key: str) -> float:
    try:
        number = float(query.get(key, ""))
    except ValueError:
        number = math.nan
    if not abs(number) <= 2**53:
        raise UsageError(f"{key}={query.get(key)!r} must be a number, of 2^53 at most.")
    return number
