"""Small TensorFlow 1 training programs."""

import contextlib
from types import SimpleNamespace

import numpy as np
import tensorflow.compat.v1 as tf

STEPS = 6
_random = np.random.default_rng(0)
X = _random.normal(size=(STEPS, 16, 6, 6, 1)).astype("float32")
Y = _random.integers(4, size=(STEPS, 16)).astype("int32")


@contextlib.contextmanager
def new_graph(old_control_flow=False):
    was_new = tf.control_flow_v2_enabled()
    (tf.disable_control_flow_v2 if old_control_flow else tf.enable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            tf.set_random_seed(0)
            yield graph
    finally:
        (tf.enable_control_flow_v2 if was_new else tf.disable_control_flow_v2)()


def inputs(kind):
    """Images, labels, and the feeds of a step."""
    if kind == "feed":
        x, y = tf.placeholder("float32", [None, 6, 6, 1]), tf.placeholder("int32", [None])
        return x, y, lambda step: {x: X[step], y: Y[step]}
    if kind == "dataset":
        x, y = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices((X, Y))).get_next()
    else:
        queue = tf.FIFOQueue(STEPS, ["float32", "int32"], [X.shape[1:], Y.shape[1:]], name="queue")
        tf.train.add_queue_runner(tf.train.QueueRunner(queue, [queue.enqueue_many((X, Y))]))
        x, y = queue.dequeue()
    return x, y, lambda step: None


def dense(x, units, name, resource=True, activation=tf.nn.relu):
    with tf.variable_scope(name, use_resource=resource, dtype=x.dtype):
        kernel = tf.get_variable("kernel", [x.shape[-1], units])
        bias = tf.get_variable("bias", [units], initializer=tf.constant_initializer(0.1))
        return activation(tf.nn.bias_add(tf.matmul(x, kernel), bias))


def classifier(kind="feed", resource=True, middle=lambda x: x, update=None):
    x, y, feeds = inputs(kind)
    hidden = dense(tf.reshape(x, [-1, 36]), 24, "hidden", resource)
    logits = dense(middle(hidden), 4, "logits", resource, lambda x: x)
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits)
    entropy = tf.reduce_mean(each, name="entropy")
    decay = tf.multiply(tf.nn.l2_loss(tf.trainable_variables()[0]), 0.01, name="decay")
    loss = entropy + decay
    with tf.variable_scope("", use_resource=resource):
        keys = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.GLOBAL_STEP]
        step = tf.get_variable(
            "global_step", [], "int64", tf.zeros_initializer(), trainable=False, collections=keys
        )
    rate = tf.train.exponential_decay(0.1, step, 1, 0.5)
    train_op = (update or tf.train.MomentumOptimizer(rate, 0.9).minimize)(loss, step)
    return SimpleNamespace(**locals())


def dropout(x):
    return tf.nn.dropout(x, rate=0.3)


def train(model, hooks, steps=range(STEPS), before_step=None, **options):
    """Give the final variables."""
    variables = {x.op.name: x for x in tf.global_variables()}
    with tf.train.MonitoredTrainingSession(hooks=hooks, **options) as session:
        for step in steps:
            if before_step:
                before_step(session, step)
            session.run(model.train_op, model.feeds(step))
        return session.run(variables)


def assert_identical(ours, theirs):
    assert {k: x.tobytes() for k, x in ours.items()} == {k: x.tobytes() for k, x in theirs.items()}
