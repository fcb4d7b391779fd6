"""Reduces a tensor where it lies, so that only a few numbers leave an accelerator."""

import math

import numpy as np
from keras import ops

from kerasdebug.capture.calls import Tensor
from kerasdebug.stats.statistics import MAX_BINS, Grid, Statistics

# Counts are 32-bit on some backends, and the temporaries are each as large as a share.
_SHARE = 1 << 24


def summarize_on_device(tensor: Tensor) -> Statistics:
    """What `summarize` gives, for a tensor of the running backend that float32 can hold."""
    flat = ops.reshape(tensor, (-1,))
    shares = (flat[start : start + _SHARE] for start in range(0, flat.shape[0], _SHARE))
    return sum((_summarize_share(ops.cast(share, "float32")) for share in shares), Statistics())


def _summarize_share(values: Tensor) -> Statistics:
    is_finite = ops.isfinite(values)
    ends = (
        ops.min(ops.where(is_finite, values, math.inf)),
        ops.max(ops.where(is_finite, values, -math.inf)),
    )
    low, high = map(float, ops.convert_to_numpy(ops.stack(ends)))
    tallies = [ops.sum(ops.cast(x, "int32")) for x in (is_finite, ops.isnan(values), values == 0)]
    finite, nans, zeros = map(int, ops.convert_to_numpy(ops.stack(tallies)))
    infs = values.shape[0] - finite - nans
    if not finite:
        return Statistics(nans=nans, infs=infs)

    grid = Grid.covering(low, high)
    scaled = ops.where(is_finite, values * 2.0**-grid.exponent, 0.0)
    floors = ops.floor(scaled)
    # Scaling down can round a tiny negative value to zero.
    floors = ops.where(values < 0, ops.minimum(floors, -1.0), floors)
    bins = ops.cast(ops.where(is_finite, floors - float(grid.first), MAX_BINS), "int32")
    counts = ops.segment_sum(ops.ones_like(bins), bins, num_segments=MAX_BINS + 1)
    centre = ops.sum(scaled) / finite
    offsets = ops.where(is_finite, scaled - centre, 0.0)
    moments = ops.stack([centre, ops.sum(offsets) / finite, ops.sum(offsets * offsets) / finite])
    guess, offset, square = map(float, ops.convert_to_numpy(moments))
    return Statistics.from_moments(
        grid,
        np.asarray(ops.convert_to_numpy(counts)[: grid.size], np.int64),
        (low, high),
        (guess, offset, square),
        zeros,
    ) + Statistics(nans=nans, infs=infs)
