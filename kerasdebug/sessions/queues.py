"""Reads how full a graph's input queues are."""

from typing import Any

import tensorflow as tf

from kerasdebug.sessions.graphs import Tensor

_QUEUES = ("FIFOQueueV2", "PaddingFIFOQueueV2", "PriorityQueueV2", "RandomShuffleQueueV2")


class Queues:
    """Adds a size operation to each queue that has none, while the graph still takes any."""

    def __init__(self, graph: Any) -> None:
        self._sizes: dict[str, Tensor] = {}
        self._capacities: dict[str, int] = {}
        for queue in (op for op in graph.get_operations() if op.type in _QUEUES):
            handle, capacity = queue.outputs[0], queue.get_attr("capacity")
            sizes = [
                op.outputs[0]
                for op in handle.consumers()
                if op.type == "QueueSizeV2" and not op.control_inputs and graph.is_fetchable(op)
            ]
            if not sizes and not graph.finalized:
                with graph.name_scope("kerasdebug/"), graph.device(queue.device):
                    sizes = [tf.raw_ops.QueueSizeV2(handle=handle)]
            if sizes:
                tag = f"input/{queue.name}/{'fill' if capacity > 0 else 'size'}"
                self._sizes[tag], self._capacities[tag] = sizes[0], max(capacity, 1)

    def read(self, session: Any) -> dict[str, float]:
        """Each queue's share of its capacity, or its size if it has none, by tag."""
        sizes = session.run(self._sizes) if self._sizes else {}
        return {tag: float(size) / self._capacities[tag] for tag, size in sizes.items()}
