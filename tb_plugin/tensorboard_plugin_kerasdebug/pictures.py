"""One layer's values, reduced to what a screen can show without losing the worst of them."""

import math
from typing import Any

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.records import LayerValues

MAX_SIDE = 128
MAX_BARS = 128
WORST_ELEMENTS = 6


def describe(values: LayerValues, channel: int | str | None) -> dict[str, Any]:
    """Give the pictures, the error per channel and the worst elements.

    `channel` is a number, "all", or None for the worst of an image and all of anything else.
    """
    reference, target = np.atleast_1d(values.reference, values.target)
    if reference.shape != target.shape:
        return {"message": f"The shapes differ: {reference.shape} and {target.shape}."}
    if not reference.size or {reference.dtype.kind, target.dtype.kind} - set("biuf"):
        return {"message": "This output holds no real numbers to draw."}
    axis = 1 if values.channel_axis == 1 and reference.ndim > 1 else reference.ndim - 1
    pair = _Pair(reference, target, values.example or 0)
    scores = np.moveaxis(pair.scores, axis, -1)
    channels = scores.shape[-1]
    worst = np.unravel_index(scores.argmax(), scores.shape)
    is_image = scores.ndim >= 4
    if channel is None:
        channel = int(worst[-1]) if is_image else "all"

    # A picture is a matrix view of the scores, with the leading and trailing indices fixed.
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    if not isinstance(channel, str):
        channel = min(max(channel, 0), channels - 1)
        scores, after = scores[..., channel], (channel,)
        if is_image:
            before = (int(np.unravel_index(scores.argmax(), scores.shape)[0]),)
            scores = scores[before]
    scores = np.atleast_1d(scores)
    matrix = scores.reshape(-1, scores.shape[-1])
    picks = _worst_in_blocks(matrix, MAX_SIDE, MAX_SIDE)
    index: list[Any] = [*before, *np.unravel_index(picks, scores.shape), *after]
    index = index[-reference.ndim :]
    index.insert(axis, index.pop())
    return {
        "shape": reference.shape,
        "example": values.example,
        "channels": channels,
        "channel": channel,
        "picture": {
            "size": picks.shape,
            "covers": matrix.shape,
            "example": before[0] + (values.example or 0) if before else None,
            **pair.at(np.broadcast_arrays(*index, picks)[:-1]),
        },
        "bars": _channel_errors(np.moveaxis(pair.scores, axis, -1).reshape(-1, channels)),
        "worst": pair.at(pair.worst_elements()),
    }


class _Pair:
    """Both sides, and each element's score: its absolute difference, or Inf if NaN is misplaced."""

    def __init__(self, reference: Array, target: Array, first_example: int) -> None:
        self._reference, self._target, self._first_example = reference, target, first_example
        with np.errstate(all="ignore"):
            wide = np.result_type(reference, target, np.float32)
            self.scores: Array = np.abs(np.subtract(target, reference, dtype=wide))
        self.scores[np.isnan(self.scores)] = np.inf
        self.scores[(target == reference) | (np.isnan(target) & np.isnan(reference))] = 0

    def worst_elements(self) -> tuple[Array, ...]:
        flat = self.scores.reshape(-1)
        count = min(WORST_ELEMENTS, flat.size)
        top = np.sort(np.argpartition(flat, -count)[-count:])
        top = top[np.argsort(-flat[top], kind="stable")]
        return np.unravel_index(top[flat[top] > 0], self.scores.shape)

    def at(self, axes: Any) -> dict[str, Any]:
        """Give the values at some indices, and those indices as they were in the whole batch."""
        index = tuple(axes)
        reference = self._reference[index].astype(np.float64)
        target = self._target[index].astype(np.float64)
        with np.errstate(all="ignore"):
            difference = np.where(self.scores[index] == 0, 0.0, target - reference)
        in_batch = index[0] + self._first_example, *index[1:]
        return {
            "index": [axis.astype(np.float64) for axis in in_batch],
            "reference": reference,
            "target": target,
            "difference": difference,
        }


def _worst_in_blocks(matrix: Array, height: int, width: int) -> Array:
    """Cut a matrix into at most height × width blocks. Give the flat index of each one's worst."""
    rows, columns = matrix.shape
    tall, wide = math.ceil(rows / height), math.ceil(columns / width)
    padded = np.pad(matrix, ((0, -rows % tall), (0, -columns % wide)), constant_values=-1)
    blocks = padded.reshape(len(padded) // tall, tall, -1, wide).swapaxes(1, 2)
    down, across = np.divmod(blocks.reshape(*blocks.shape[:2], -1).argmax(axis=-1), wide)
    top, left = np.indices(down.shape)
    flat: Array = (top * tall + down) * columns + left * wide + across
    return flat


def _channel_errors(scores: Array) -> dict[str, Array]:
    """Give each channel's rms difference, or the worst channel's of each group of many."""
    with np.errstate(over="ignore"):
        errors = np.sqrt(np.einsum("ij,ij->j", scores, scores, dtype=np.float64) / len(scores))
    channels = _worst_in_blocks(errors[None], 1, MAX_BARS)[0]
    return {"channel": channels.astype(np.float64), "error": errors[channels]}
