"""The text stays readable for graphs as people really build them."""

import re

import pytest
import tensorflow as tf

import kerasdebug as kd
from examples import cifar10_session
from kerasdebug.structure.nodes import Node, Output, Source
from kerasdebug.structure.structure import Structure

v1 = tf.compat.v1


def cifar10_graph(is_monitored):
    """The example's network, with or without the usual summaries and moving averages."""
    with tf.Graph().as_default() as graph:
        queue = tf.queue.FIFOQueue(8, ["float32", "int32"], [(4, 24, 24, 3), (4,)], name="batches")
        images, labels = queue.dequeue()
        _, loss = cifar10_session.build_train_op(images, labels)
        if is_monitored:
            v1.summary.image("images", images)
            v1.summary.scalar("queue", tf.cast(queue.size(), "float32") / 8)
            for op in [op for op in graph.get_operations() if op.type == "Relu"]:
                v1.summary.histogram(f"{op.name}/activations", op.outputs[0])
                v1.summary.scalar(f"{op.name}/sparsity", tf.nn.zero_fraction(op.outputs[0]))
            losses = [*v1.get_collection("losses"), loss]
            averages = tf.train.ExponentialMovingAverage(0.9, zero_debias=True, name="avg")
            averages.apply(losses)
            for each in losses:
                v1.summary.scalar(f"{each.op.name}/raw", each)
                v1.summary.scalar(f"{each.op.name}/smooth", averages.average(each))
            step, weights = v1.train.get_global_step(), v1.trainable_variables()
            tf.train.ExponentialMovingAverage(0.9999, step).apply(weights)
            for weight in weights:
                v1.summary.histogram(weight.op.name, weight)
                v1.summary.scalar(f"{weight.op.name}/mean", tf.reduce_mean(weight))
            v1.summary.merge_all()
    return graph


@pytest.mark.parametrize("control_flow_v2", [True, False])
def test_summaries_and_moving_averages_add_no_line(control_flow_v2):
    """`zero_fraction` branches, with one operation today and with Switch and Merge in old files."""
    if not control_flow_v2:
        v1.disable_control_flow_v2()
    try:
        plain, monitored = cifar10_graph(False), cifar10_graph(True)
    finally:
        v1.enable_control_flow_v2()
    assert str(kd.describe(monitored)) == str(kd.describe(plain))
    assert kd.describe(monitored).labels[-1] == "total_loss"
    assert "HistogramSummary" in str(kd.describe(monitored, all=True))


def test_what_the_model_computes_stays_even_if_only_a_summary_reads_it():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder("float32", (None, 4), name="x")
        v1.summary.histogram("scores", tf.multiply(x, tf.nn.zero_fraction(x), name="scaled"))
    labels = kd.describe(graph).labels
    assert labels[-1] == "scaled"
    assert any(label.startswith("zero_fraction/") for label in labels)


def test_long_names_and_kinds_keep_the_columns():
    names = ["a", "b", "c" * 40, f"encoder/{'attention/' * 30}query/MatMul", "d"]
    kinds = ["Add", "SparseSoftmaxCrossEntropyWithLogits", "Add", "Add", "Add"]
    outputs = (Output((2,), "float32"),)
    nodes = [Node("x" * 200, "Input", outputs=outputs, is_input=True)]
    nodes += [
        Node(*pair, (Source(at),), outputs)
        for at, pair in enumerate(zip(names, kinds, strict=True))
    ]
    structure = Structure(tuple(nodes), (Source(5),), "GraphDef")
    _, note, *lines = str(structure).splitlines()
    assert len({line.index(node.kind) for line, node in zip(lines, nodes, strict=True)}) == 1
    assert len({line.index("<-") for line in lines[1:]}) == 1
    assert len({line.index("(2)") for line in lines}) == 1
    assert max(map(len, lines)) < 200
    assert "c" * 40 in lines[3]
    assert re.search(r" encoder/\S*\.\.\.\S*/query/MatMul ", lines[4])
    assert "--format json" in note
    assert structure.labels[1:] == names
