"""Train on two workers on this machine, one of which computes a layer wrongly.

    python examples/multi_worker.py [--log-dir logs/multi_worker]

On a real cluster, each machine runs `train` with its own TF_CONFIG.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import kerasdebug as kd

WORKERS = 2


def train(log_dir):
    import keras
    import numpy as np
    import tensorflow as tf

    class Strategy(tf.distribute.MultiWorkerMirroredStrategy):
        """Keras 3's `fit` asks it to reduce whole batches, and scalars along an axis."""

        def reduce(self, reduce_op, value, axis):
            reduce = super().reduce
            return tf.nest.map_structure(lambda leaf: reduce(reduce_op, leaf, None), value)

    strategy = Strategy()  # Before any other use of TensorFlow.
    is_broken = strategy.cluster_resolver.task_id == 1

    class Halve(keras.layers.Layer):
        """Stands in for bad hardware: on worker 1, its compiled form is 5% off."""

        def call(self, x):
            return x * (0.525 if is_broken and not tf.executing_eagerly() else 0.5)

    with strategy.scope():
        hidden = [keras.layers.Dense(16, activation="relu"), Halve(name="halve")]
        model = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(1)])
        model.compile("adam", "mse")

    x = np.random.default_rng(0).standard_normal((1024, 8)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, x.sum(axis=1, keepdims=True))).batch(64)
    # The same callbacks on every worker. Only the chief prints and writes.
    callbacks = [kd.DiffCallback(log_dir), kd.SummaryCallback(log_dir, every_steps=10)]
    model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)


def free_addresses():
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(WORKERS)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def start_workers(log_dir):
    """Run this script once for each worker, and end them all if one fails."""
    cluster, workers = {"worker": free_addresses()}, []
    command = [sys.executable, __file__, "--worker", "--log-dir", log_dir]
    try:
        for index in range(WORKERS):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**os.environ, "TF_CONFIG": config, "KERAS_BACKEND": "tensorflow"}
            workers.append(subprocess.Popen(command, env=environment))
        while (codes := {worker.poll() for worker in workers}) != {0}:
            if codes - {0, None}:
                sys.exit("A worker failed.")
            time.sleep(0.2)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--log-dir", default="logs/multi_worker")
    parser.add_argument("--worker", action="store_true", help="be one worker, as TF_CONFIG says")
    arguments = parser.parse_args()
    if arguments.worker:
        train(arguments.log_dir)
    else:
        start_workers(arguments.log_dir)
        for finding in kd.findings(arguments.log_dir):
            print(f"{finding.run}: {finding}")
