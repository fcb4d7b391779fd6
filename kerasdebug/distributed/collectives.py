"""A channel among the workers of `MultiWorkerMirroredStrategy`, on TensorFlow's own collectives.

So it opens no port, and a worker's death ends a wait here just as it does in training.
"""

import contextlib
import time
from collections import Counter
from typing import Any

import numpy as np
import tensorflow as tf

from kerasdebug.arrays import Array
from kerasdebug.distributed.team import Team
from kerasdebug.internals.tensorflow import set_shared_key, wait_for_shared_key

# Far above those that strategies count up from 1.
_KEY = 0x6B640000
# Most messages fit the round that tells their lengths.
_FIRST_ROUND = 256
_HEAD = 16
_LARGEST_SUM = 1 << 22

_roll_calls: Counter[str] = Counter()


def team_of(strategy: Any) -> Team:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return Team()
    resolver = strategy.cluster_resolver
    cluster = resolver.cluster_spec()
    jobs = [job for job in ("chief", "worker") if job in cluster.jobs]
    tasks = [(job, index) for job in jobs for index in cluster.task_indices(job)]
    if len(tasks) < 2 or (resolver.task_type, resolver.task_id) not in tasks:
        return Team()
    rank = tasks.index((resolver.task_type, resolver.task_id))
    names = ["the chief" if job == "chief" else f"worker {index}" for job, index in tasks]
    return Team(names, rank, _Collectives(rank, len(tasks)))


class _Collectives:
    """One CPU of each worker takes part. A key stands for one shape, so sizes are powers of 2."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def absent(self, topic: str, seconds: float) -> list[int]:
        # Not by a collective, since one that times out aborts those of training too.
        end = time.monotonic() + seconds
        _roll_calls[topic] += 1
        prefix = f"kerasdebug/{topic}/{_roll_calls[topic]}"
        with contextlib.suppress(tf.errors.AlreadyExistsError):
            set_shared_key(f"{prefix}/{self._rank}", "here")
        missing = []
        for rank in range(self._size):
            try:
                left = max(end - time.monotonic(), 0.1)
                wait_for_shared_key(f"{prefix}/{rank}", left)
            except tf.errors.DeadlineExceededError:
                missing.append(rank)
        return missing

    def gather(self, message: bytes) -> list[bytes]:
        whole = np.array([self._rank, len(message)], "<i8").tobytes() + message
        frames = self._gather(whole[:_FIRST_ROUND], _FIRST_ROUND)
        heads = [np.frombuffer(frame, "<i8", 2).tolist() for frame in frames]
        if (longest := _HEAD + max(length for _, length in heads)) > _FIRST_ROUND:
            frames = self._gather(whole, _power_of_two(longest))
        pairs = sorted(zip(heads, frames, strict=True))
        return [frame[_HEAD : _HEAD + length] for (_, length), frame in pairs]

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        words = np.frombuffer(data.ljust(size, b"\0"), "<i4").reshape(1, -1)
        return [row.tobytes() for row in self._run(tf.raw_ops.CollectiveGatherV2, words, 0)]

    def add_up(self, values: Array) -> None:
        for start in range(0, values.size, _LARGEST_SUM):
            part = values[start : start + _LARGEST_SUM]
            padded = np.pad(part, (0, _power_of_two(part.size) - part.size))
            add = {"merge_op": "Add", "final_op": "Id"}
            total = self._run(tf.raw_ops.CollectiveReduceV2, padded, values.itemsize, **add)
            part[:] = total[: part.size]

    def _run(self, operation: Any, values: Array, family: int, **options: str) -> Array:
        with tf.device("CPU:0"):
            result = operation(
                input=values,
                group_size=self._size,
                group_key=_KEY,
                instance_key=_KEY + 64 * family + values.size.bit_length(),
                ordering_token=[],
                communication_hint="ring",
                **options,
            )
        return np.asarray(result)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
