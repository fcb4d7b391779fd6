"""Values for TensorBoard's own dashboards: scalars, histograms and images."""

from typing import TypeAlias

import numpy as np
from tensorboard.compat.proto import summary_pb2
from tensorboard.plugins.histogram import metadata as histogram_metadata
from tensorboard.plugins.image import metadata as image_metadata
from tensorboard.plugins.scalar import metadata as scalar_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from kerasdebug.arrays import Array
from kerasdebug.stats.pictures import png
from kerasdebug.stats.snapshot import Numbers
from kerasdebug.stats.statistics import Statistics

Value: TypeAlias = summary_pb2.Summary.Value

STATISTICS_PLUGIN = "kerasdebug_statistics"
_STATISTICS = summary_pb2.SummaryMetadata(
    plugin_data=summary_pb2.SummaryMetadata.PluginData(plugin_name=STATISTICS_PLUGIN)
)


def as_stored(value: float) -> float:
    """A scalar as a reader will see it."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def scalar(tag: str, value: float) -> Value:
    tensor = make_tensor_proto(np.array(as_stored(value), np.float32))
    return Value(tag=tag, tensor=tensor, metadata=scalar_metadata.create_summary_metadata("", ""))


def statistics(tag: str, found: Statistics) -> Value:
    row = np.array(Numbers.of(found), np.float64)
    return Value(tag=f"{tag}/statistics", tensor=make_tensor_proto(row), metadata=_STATISTICS)


def histogram(tag: str, found: Statistics) -> list[Value]:
    """The finite values' histogram, all the statistics, and any NaN or Inf as scalars."""
    values = [statistics(tag, found)]
    if found.finite:
        metadata = histogram_metadata.create_summary_metadata("", "")
        values.append(Value(tag=tag, tensor=make_tensor_proto(found.buckets()), metadata=metadata))
    nonfinite = (("nan_count", found.nans), ("inf_count", found.infs))
    return values + [scalar(f"{tag}/{name}", count) for name, count in nonfinite if count]


def images(tag: str, pixels: Array) -> Value:
    _, height, width, _ = pixels.shape
    items = np.array([b"%d" % width, b"%d" % height, *map(png, pixels)], dtype=object)
    metadata = image_metadata.create_summary_metadata("", "")
    return Value(tag=tag, tensor=make_tensor_proto(items), metadata=metadata)
