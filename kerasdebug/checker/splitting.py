"""Splits a pass into several, each of which gives a part of its tensors."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from kerasdebug.capture.calls import Call, Plan, Slot


def bytes_of(shape: Iterable[int | None], dtype: str | None) -> int:
    """Return the memory that a tensor takes in a check, which widens 16 bits to float32."""
    return (8 if dtype == "float64" else 4) * math.prod(1 if x is None else x for x in shape)


def split(plan: Plan, most_bytes: int, is_float64: bool = False) -> list[Plan]:
    """Return plans that together give what `plan` gives.

    The sizes come from its guide, and so do the dtypes unless the side runs in float64.
    """
    calls, pull = plan.guide, plan.pull
    if not calls or (pull is None and plan.record is None):
        return [plan]
    shapes = pull.shapes if pull else {s: calls[s.row].shapes.get(s, ()) for s in plan.record or ()}
    sizes = {
        slot: bytes_of(shape, "float64" if is_float64 else calls[slot.row].dtypes.get(slot))
        for slot, shape in shapes.items()
    }
    if sum(sizes.values()) <= most_bytes:
        return [plan]

    def owner(slot: Slot, role: str) -> str | None:
        """A slot in this role lies between a row and its parent's own code."""
        return calls[slot.row].parent if slot.role == role else slot.row

    by_row: dict[str | None, list[Slot]] = {name: [] for name in (None, *calls)}
    for slot in shapes:
        by_row[owner(slot, "out") if pull and pull.cut_at else slot.row].append(slot)
    parts: list[list[Slot]] = [[]]
    taken = 0
    for slots in by_row.values():
        size = sum(sizes[slot] for slot in slots)
        if taken and taken + size > most_bytes:
            parts.append([])
            taken = 0
        parts[-1] += slots
        taken += size

    def narrowed(slots: list[Slot]) -> Plan:
        if pull is None:
            return _with_needed_feeds(replace(plan, record=frozenset(slots)), slots)
        part = replace(pull, shapes={slot: pull.shapes[slot] for slot in slots})
        if not pull.cut_at:
            return replace(plan, pull=part)
        rows = {owner(slot, "out") for slot in slots}
        seeds = {slot: seed for slot, seed in pull.seeds.items() if owner(slot, "in") in rows}
        return _with_needed_feeds(replace(plan, pull=replace(part, seeds=seeds)), seeds)

    return [narrowed(slots) for slots in parts if slots]


def _with_needed_feeds(plan: Plan, ends: Iterable[Slot]) -> Plan:
    """Leave out the feeds that reach `ends` only by way of other feeds."""
    seen: set[Slot] = set()
    pending = [slot for end in ends for slot in _made_from(end, plan.guide)]
    while pending:
        if (slot := pending.pop()) not in seen:
            seen.add(slot)
            # An input that is handed on unchanged takes its source's feed.
            if slot not in plan.feeds or slot.role == "in":
                pending += _made_from(slot, plan.guide)
    needed = {s: v for s, v in plan.feeds.items() if s in seen or s.role not in ("in", "out")}
    return replace(plan, feeds=needed)


def _made_from(slot: Slot, calls: Mapping[str, Call]) -> Iterator[Slot]:
    """The slots that the tensor arriving at `slot` may be computed from."""
    call = calls[slot.row]
    if slot in call.sources:
        yield call.sources[slot]
    elif (maker := call.parent if slot.role == "in" else call.name) is not None:
        yield from calls[maker].slots("in")
        for child in calls[maker].children:
            if child == call.name:
                break
            yield from calls[child].slots("out")
