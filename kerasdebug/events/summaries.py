"""Values for TensorBoard's own dashboards: scalars, histograms and images."""

from typing import TypeAlias

import numpy as np
from tensorboard.compat.proto import summary_pb2
from tensorboard.plugins.histogram import metadata as histogram_metadata
from tensorboard.plugins.image import metadata as image_metadata
from tensorboard.plugins.scalar import metadata as scalar_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from kerasdebug.diff.records import Array
from kerasdebug.stats.pictures import png
from kerasdebug.stats.statistics import Statistics

Value: TypeAlias = summary_pb2.Summary.Value

_STATISTICS = summary_pb2.SummaryMetadata(
    plugin_data=summary_pb2.SummaryMetadata.PluginData(plugin_name="kerasdebug_statistics")
)


def scalar(tag: str, value: float) -> Value:
    with np.errstate(over="ignore"):
        tensor = make_tensor_proto(np.array(value).astype(np.float32))
    return Value(tag=tag, tensor=tensor, metadata=scalar_metadata.create_summary_metadata("", ""))


def histogram(tag: str, found: Statistics) -> list[Value]:
    """The finite values' histogram, all the statistics, and any NaN or Inf as scalars."""
    numbers = [found.size, found.zeros, found.nans, found.infs]
    row = np.array([*numbers, found.low, found.high, found.mean, found.spread], np.float64)
    values = [Value(tag=f"{tag}/statistics", tensor=make_tensor_proto(row), metadata=_STATISTICS)]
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
