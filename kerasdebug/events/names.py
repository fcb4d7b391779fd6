"""How folders and event files are numbered, on a disk and in a remote store alike."""

import re
from collections.abc import Collection, Iterable

EVENT_PREFIX = "events.out.tfevents."
TENSORS = "tensors"
MAX_DEPTH = 32


def event_name(number: int, suffix: str) -> str:
    return f"{EVENT_PREFIX}{number:06d}{suffix}"


def last_event_number(names: Iterable[str]) -> int:
    """The highest number of an event file, or 0."""
    matches = (re.match(re.escape(EVENT_PREFIX) + "([0-9]+)", name) for name in names)
    return max((int(match[1]) for match in matches if match), default=0)


def folder_name(name: str, number: int) -> str:
    return name if number <= 1 else f"{name}.{number}"


def last_folder_number(name: str, entries: Iterable[str]) -> int:
    """The highest number among `name`, `name.2` and so on, or 0."""
    pattern = re.compile(re.escape(name) + r"(?:\.([2-9]|[1-9][0-9]+))?")
    return max(
        (int(match[1] or 1) for match in map(pattern.fullmatch, entries) if match), default=0
    )


def newer_runs(runs: Collection[str]) -> dict[str, str]:
    """For each of these folders that a later training has followed, return the newest one."""
    found = {}
    for run in runs:
        name = re.sub(r"\.[0-9]+$", "", run)
        newest = folder_name(name, last_folder_number(name, runs))
        if newest != run and newest in runs:
            found[run] = newest
    return found
