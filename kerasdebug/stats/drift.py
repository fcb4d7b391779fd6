"""Tells from short sketches whether the replicas' copies of a weight have drifted apart."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.stats.findings import Finding
from kerasdebug.stats.snapshot import layer_of
from kerasdebug.text import count

_COLUMNS = 64
_BLOCK = 1024 * _COLUMNS
# As a share of a weight's norm. Unlike processors may round one and the same update differently.
_LIMIT, _LIMIT_IN_16_BITS = 1e-5, 1e-2
_NAMED_DEVICES = 3


@dataclass(frozen=True)
class Sketched:
    """One device's copy of a weight, or of a part of one.

    Attributes:
        weight: The weight's place among the model's.
        part: Copies of the same part are meant to be equal.
    """

    weight: int
    part: str
    device: str
    sketch: Array


def sketch(values: Array) -> Array:
    """Sums with random signs. Every value counts, and distances are kept to within about 20%."""
    flat, sums = values.reshape(-1), np.zeros(_COLUMNS)
    with np.errstate(all="ignore"):
        for number, start in enumerate(range(0, flat.size, _BLOCK)):
            block, offset = flat[start : start + _BLOCK], number * 7919 % _BLOCK
            signed = block * _signs()[offset : offset + block.size]
            if short := -block.size % _COLUMNS:
                signed = np.concatenate([signed, np.zeros(short)])
            sums += signed.reshape(-1, _COLUMNS).sum(axis=0)
    return sums


@functools.cache
def _signs() -> Array:
    # Unlike the newer generators, this one gives the same numbers in every release of NumPy.
    return 2.0 * np.random.RandomState(0).randint(2, size=2 * _BLOCK) - 1


def find_drift(
    copies: Iterable[Sketched],
    weights: Sequence[tuple[str, str]],
    step: int,
    agreed_at: int | None,
) -> Finding | None:
    """`weights` are each one's tag and dtype, and `agreed_at` is the step of the last look."""
    groups: dict[tuple[int, str], list[Sketched]] = defaultdict(list)
    for copy in copies:
        groups[copy.weight, copy.part].append(copy)
    drifted: dict[int, str] = {}
    for (at, _), group in groups.items():
        limit = _LIMIT_IN_16_BITS if weights[at][1].endswith("float16") else _LIMIT
        if at not in drifted and (how := _difference(group, limit)):
            drifted[at] = how
    if not drifted:
        return None
    tag, others = weights[min(drifted)][0], len(drifted) - 1
    evidence = f"The replicas have drifted apart: {tag} {drifted[min(drifted)]}."
    if others:
        evidence += f" The same holds for {count(others, 'more weight')}."
    if agreed_at is None:
        advice = (
            "Build the model in the strategy's scope, and load the same weights on every worker."
        )
    else:
        evidence += f" They still agreed at step {agreed_at}."
        advice = (
            "Look for a layer, callback or train_step that sets weights from one replica's data, "
            "or on one worker only. If there is none, suspect the device or its link."
        )
    return Finding("replica_drift", layer_of(tag), step, evidence, advice)


def _difference(group: list[Sketched], limit: float) -> str | None:
    """Those that disagree with the most are blamed."""
    sketches = np.stack([copy.sketch for copy in group])
    if _distances(sketches, sketches[0]).max() <= limit:
        return None
    distances = min((_distances(sketches, x) for x in sketches), key=lambda x: (x > limit).sum())
    odd = [copy.device for copy, x in zip(group, distances, strict=True) if x > limit]
    if not odd:
        return None
    rest = [copy.device for copy in group if copy.device not in odd]
    worst = float(distances.max())
    size = f"by about {worst:.1g} of its norm" if math.isfinite(worst) else "in its NaN or Inf"
    others = rest[0] if len(rest) == 1 else f"the other {len(rest)} devices"
    return f"on {list_devices(odd)} differs from that on {others} {size}"


def _distances(sketches: Array, centre: Array) -> Array:
    is_finite = np.isfinite(centre)
    with np.errstate(all="ignore"):
        kept = sketches[:, is_finite]
        gaps = np.linalg.norm(kept - centre[is_finite], axis=1)
        sizes = np.maximum(np.linalg.norm(kept, axis=1), np.linalg.norm(centre[is_finite]))
        shares = np.where(gaps > 0, gaps / sizes, 0.0)
    return np.where((np.isfinite(sketches) == is_finite).all(axis=1), shares, math.inf)


def list_devices(devices: Sequence[str]) -> str:
    named, more = list(devices[:_NAMED_DEVICES]), len(devices) - _NAMED_DEVICES
    *first, last = [*named, f"{more} more"] if more > 0 else named
    return f"{', '.join(first)} and {last}" if first else last
