"""What the session hooks cost at their default cadence, as ratios within one run.

A machine's speed drifts by more than the hooks cost. So the time inside a hook is measured
directly, and what its fetches add to a step is measured on steps that alternate with plain ones.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from kerasdebug.hooks import DiffHook, SummaryHook

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import cifar10_session


class Timed(tf.train.SessionRunHook):
    """Hands every call on while `is_on`, and notes how long each run spent in the hook."""

    def __init__(self, hook):
        self.hook, self.is_on, self.spent = hook, False, 0.0
        self.begin, self.after_create_session = hook.begin, hook.after_create_session
        self.end = hook.end

    def before_run(self, run_context):
        self.spent = 0.0
        return self._timed(self.hook.before_run, run_context)

    def after_run(self, run_context, run_values):
        self._timed(self.hook.after_run, run_context, run_values)

    def _timed(self, method, *arguments):
        began = time.perf_counter()
        result = method(*arguments) if self.is_on else None
        self.spent += time.perf_counter() - began
        return result


def convnet(batch_size):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(1024, 24, 24, 3)), random.integers(10, size=1024)
    batch = cifar10_session.input_queue(x.astype("float32"), y.astype("int32"), batch_size)
    return cifar10_session.build_train_op(*batch)[0]


def deep_network(batch_size, blocks=41, width=512):
    data = np.random.default_rng(0).normal(size=(batch_size, width)).astype("float32")
    x = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(data).repeat()).get_next()
    for block in range(blocks):
        with tf.variable_scope(f"block{block}"):
            kernel, biases = cifar10_session.weights([width, width], 0.01, 0.0)
            x += tf.nn.relu(tf.nn.xw_plus_b(x, kernel, biases))
    step = tf.train.get_or_create_global_step()
    return tf.train.MomentumOptimizer(1e-5, 0.9).minimize(tf.reduce_mean(tf.square(x)), step)


def step_times(session, train_op, hooks, timed):
    """Of one step: the whole, and the part inside each of the hooks that are on."""
    for hook in hooks:
        hook.is_on = hook in timed
    began = time.perf_counter()
    session.run(train_op)
    return time.perf_counter() - began, [hook.spent for hook in timed]


def steady_cost(log_dir, steps, batch_size):
    with tf.Graph().as_default():
        train_op = convnet(batch_size)
        hooks = [Timed(SummaryHook(log_dir)), Timed(DiffHook(log_dir, target="xla"))]
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            step_times(session, train_op, hooks, hooks)
            runs = [step_times(session, train_op, hooks, hooks) for _ in range(steps)]
            pairs = [
                [step_times(session, train_op, hooks, x) for x in ([], hooks)] for _ in range(40)
            ]
    training = sum(whole - sum(spent) for whole, spent in runs)
    fetching = statistics.median((on - sum(spent)) / off for (off, _), (on, spent) in pairs)
    print(f"CIFAR-10 network, batch {batch_size}, {steps} steps of {training / steps * 1e3:.0f} ms")
    for at, (name, limit) in enumerate((("SummaryHook", 3), ("DiffHook", 5))):
        share = sum(spent[at] for _, spent in runs) / training
        print(f"  {name} after its first step: {share:+.1%} (limit {limit}%)")
    print(f"  a step with both hooks' fetches, against one without: {fetching - 1:+.1%}")


def first_check(log_dir, batch_size):
    """A later check does the work of the first, less building and compiling the replays."""
    with tf.Graph().as_default() as graph:
        train_op = deep_network(batch_size)
        nodes = len(graph.get_operations())
        hooks = [Timed(DiffHook(log_dir, target="xla", every_steps=1))]
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            plain = statistics.median(
                step_times(session, train_op, hooks, [])[0] for _ in range(15)
            )
            first, *later = (step_times(session, train_op, hooks, hooks)[0] for _ in range(4))
    check = statistics.median(later) / plain - 1
    print(f"{nodes:,} nodes, batch {batch_size}, steps of {plain * 1e3:.0f} ms")
    print(f"  a check: {check:.1f} plain steps (limit 30)")
    print(f"  the first, with compilation: {first / plain - 1:.1f} plain steps, or {first:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_args()
    tf.logging.set_verbosity(tf.logging.ERROR)
    with tempfile.TemporaryDirectory() as log_dir:
        first_check(log_dir, args.batch_size)
        steady_cost(log_dir, args.steps, args.batch_size)


if __name__ == "__main__":
    main()
