"""Reads summaries back through TensorBoard's own reader."""

import numpy as np
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.compat.proto import graph_pb2
from tensorboard.util.tensor_util import make_ndarray


class Logged:
    def __init__(self, folder):
        self._events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
        self.tags = set(self._events.Tags()["tensors"])

    def __getitem__(self, tag):
        """The values of a tag, by step."""
        return {event.step: make_ndarray(event.tensor_proto) for event in self._events.Tensors(tag)}

    def tags_of(self, plugin):
        return set(self._events.PluginTagToContent(plugin))

    def graph(self):
        nodes = graph_pb2.GraphDef.FromString(self._events.SerializedGraph()).node
        return {node.name: node for node in nodes}


def assert_histogram(logged, tag, step, expected, rtol=1e-4):
    """A value within rounding of an edge may fall on either side of it."""
    buckets, row = logged[tag][step], logged[f"{tag}/statistics"][step]
    values = np.sort(np.asarray(expected, np.float64).reshape(-1))
    slack = rtol * np.abs(values).max() + 1e-7
    ends = [values[0], values[-1]]
    np.testing.assert_allclose([buckets[0, 0], buckets[-1, 1]], ends, atol=slack, err_msg=tag)
    np.testing.assert_allclose(
        row[4:], [*ends, values.mean(), values.std()], atol=slack, err_msg=tag
    )
    below = np.cumsum(buckets[:, 2])
    assert below[-1] == row[0] == values.size, tag
    assert np.all(np.searchsorted(values, buckets[:-1, 1] - slack) <= below[:-1]), tag
    assert np.all(below[:-1] <= np.searchsorted(values, buckets[:-1, 1] + slack)), tag
