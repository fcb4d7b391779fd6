"""The graph in a TensorBoard event file."""

from pathlib import Path
from typing import Any

from tensorboard.compat.proto import config_pb2, event_pb2, graph_pb2, meta_graph_pb2

from kerasdebug.errors import UsageError
from kerasdebug.events.records import BadRecord, Gap, read_record, read_records
from kerasdebug.structure import wire


class NoGraph(UsageError):
    """An event file is sound, but has no graph."""


def is_event_file(path: Path, size: int) -> bool:
    with open(path, "rb") as file:
        try:
            read_record(file, 0, size)
        except BadRecord as error:
            # Only a length whose checksum holds can claim more than there is.
            return size >= 12 and "cut short" in str(error)
    return True


def graph_in(path: Path, size: int, everything: bool) -> Any:
    """Give the last Keras config as text, or else the last GraphDef or MetaGraphDef."""
    config, graph, damage = None, None, None
    with open(path, "rb") as file:
        for record in read_records(file, 0, size):
            if isinstance(record, Gap):
                damage = record.reason
                continue
            event = event_pb2.Event.FromString(record.payload)
            if event.graph_def:
                graph = wire.parse(graph_pb2.GraphDef, event.graph_def)
            elif event.meta_graph_def:
                graph = wire.parse(meta_graph_pb2.MetaGraphDef, event.meta_graph_def)
            for value in event.summary.value:
                plugin = value.metadata.plugin_data.plugin_name
                if plugin == "graph_keras_model":
                    config = value.tensor.string_val[0].decode()
                elif plugin in ("graph_run_metadata", "graph_run_metadata_graph"):
                    run = wire.parse(config_pb2.RunMetadata, value.tensor.string_val[0])
                    graphs = [each.pre_optimization_graph for each in run.function_graphs]
                    graph = max(graphs, key=lambda each: len(each.node), default=graph)
    # Beside a Keras config, the graph is that of the training step.
    found = (graph or config) if everything else (config or graph)
    if found is None and damage:
        raise UsageError(f"it is an event file in which {damage}, and no graph is left")
    if found is None:
        raise NoGraph("it is an event file without a graph")
    return found
