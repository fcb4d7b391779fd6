"""TensorFlow's graphs, in each place where one can be found."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import kerasdebug as kd
from kerasdebug.structure.differences import differences
from tests.structure import edges

v1 = tf.compat.v1


def body(structure):
    return [" ".join(line.split()) for line in str(structure).splitlines()[1:]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A TF1 graph with its initializers, optimizer and saver, and the files that it leaves."""
    folder = tmp_path_factory.mktemp("tf1")
    with tf.Graph().as_default() as graph:
        x = v1.placeholder("float32", (None, 4), name="x")
        with v1.variable_scope("dense"), tf.device("/cpu:0"):
            hidden = tf.matmul(x, v1.get_variable("w", (4, 2), use_resource=False))
            hidden = tf.nn.bias_add(hidden, v1.get_variable("b", (2,)))
        scaled = tf.multiply(hidden, v1.get_variable("gain", ()), name="scaled")
        loss = tf.reduce_sum(scaled * 0.5, axis=1, name="loss")
        v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            v1.train.Saver().save(session, str(folder / "checkpoints/model"), global_step=3)
            frozen = v1.graph_util.convert_variables_to_constants(
                session, graph.as_graph_def(), ["loss"]
            )
        v1.summary.FileWriter(str(folder / "logs"), graph).close()
    tf.io.write_graph(graph, str(folder), "graph.pbtxt")
    tf.io.write_graph(frozen, str(folder), "frozen.pb", as_text=False)
    return graph, folder


def test_only_the_model_is_left_of_a_training_graph(trained):
    assert body(kd.describe(trained[0])) == [
        "x Placeholder (?,4) float32",
        "0 dense/BiasAdd MatMul+BiasAdd <- x (?,2) float32 weights=(4,2)(2) device=/device:CPU:0",
        "1 scaled Mul <- 0 (?,2) float32 weights=()",
        "2 mul Mul <- 1 (?,2) float32 constants=0.5",
        "3 loss Sum <- 2 (?) float32 constants=1",
    ]


@pytest.mark.parametrize(
    "name",
    [
        "graph.pbtxt",
        "frozen.pb",
        "logs",
        "checkpoints",
        "checkpoints/checkpoint",
        "checkpoints/model-3",
        "checkpoints/model-3.index",
        "checkpoints/model-3.meta",
    ],
)
def test_each_file_reads_as_the_live_graph(name, trained):
    graph, folder = trained
    assert body(kd.describe(folder / name)) == body(kd.describe(graph))


def test_all_shows_every_node_and_edge(trained):
    graph, folder = trained
    structure = kd.describe(folder / "graph.pbtxt", all=True)
    control = {(c.name, op.name) for op in graph.get_operations() for c in op.control_inputs}
    assert sorted(structure.labels) == sorted(op.name for op in graph.get_operations())
    assert edges.ours(structure) == edges.of_tensorflow(graph) | control
    assert edges.is_topological(structure)


def test_a_function_and_its_frozen_twin_read_alike():
    stack = [
        keras.layers.Embedding(9, 4),
        keras.layers.BatchNormalization(),
        keras.layers.Flatten(),
        keras.layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack])
    function = tf.function(model).get_concrete_function(tf.TensorSpec((None, 3), "int32"))
    frozen = convert_variables_to_constants_v2(function).graph.as_graph_def()
    structure = kd.describe(function)
    assert str(kd.describe(frozen)) == str(structure)
    kept = set(structure.labels)
    assert edges.ours(structure) == edges.between(kept, edges.of_tensorflow(function.graph))


def test_a_saved_model_shows_what_its_signature_computes(saved):
    structure = kd.describe(saved / "exported")
    assert structure.compact == (
        "|Conv2D_BiasAdd~0|+|Mul_AddV2~1|+|Conv2D_BiasAdd_Relu~2|+|AddV2~1|AddV2~3|+|Mean~4|"
        "+|MatMul_BiasAdd~5|"
    )
    assert structure.nodes[1].weights == ((3, 3, 3, 4), (4,))
    assert "SaveV2" in str(kd.describe(saved / "exported", all=True))


def test_a_loaded_signature_reads_as_its_file(saved):
    signature = tf.saved_model.load(str(saved / "exported")).signatures["serving_default"]
    gc.collect()
    assert differences(kd.describe(signature), kd.describe(saved / "exported")) == []


def test_a_saved_model_without_a_signature_shows_its_function(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(np.ones((3, 2), "float32"))
    module.f = tf.function(lambda x: tf.tanh(x @ module.w), [tf.TensorSpec((None, 3))])
    tf.saved_model.save(module, str(tmp_path), signatures={})
    structure = kd.describe(tmp_path)
    assert [(node.kind, node.weights) for node in structure.nodes[1:]] == [
        ("MatMul", ((3, 2),)),
        ("Tanh", ()),
    ]


def test_calls_are_inlined_with_the_right_outputs():
    @tf.function
    def inner(x):
        values, indices = tf.math.top_k(x, 2)
        return indices, values

    function = tf.function(lambda x: tf.abs(inner(x)[0]))
    assert body(kd.describe(function, np.ones((1, 5), "float32")))[1:] == [
        "0 TopKV2 TopKV2 <- x (1,2) float32, (1,2) int32 constants=2",
        "1 Abs Abs <- 0:1 (1,2) int32",
    ]
    with pytest.raises(kd.UsageError, match="Pass its arguments as x"):
        kd.describe(function)


def test_a_loops_body_is_one_setting_that_changes_with_it():
    def looping(step):
        function = tf.function(lambda x: tf.while_loop(lambda y: y < 9, lambda y: [step(y)], [x]))
        return kd.describe(function, tf.constant(1.0)).nodes[-1].settings["body"]

    assert looping(tf.exp) == looping(tf.exp) != looping(tf.cosh)


def test_a_tf1_loop_keeps_its_edge_back():
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            tf.while_loop(lambda y: y < 9, lambda y: y * 2, [v1.placeholder("float32", ())])
    finally:
        v1.enable_control_flow_v2()
    structure = kd.describe(graph.as_graph_def())
    ((source, user),) = np.argwhere(np.tril(structure.adjacency))
    assert (structure.nodes[source].kind, structure.nodes[user].kind) == ("NextIteration", "Merge")


def test_a_graph_of_constants_shows_its_arithmetic():
    with tf.Graph().as_default() as graph:
        tf.negative(tf.constant(3) + tf.constant(4))
    assert body(kd.describe(graph)) == [
        "0 add AddV2 () int32 constants=3,4",
        "1 Neg Neg <- 0 () int32",
    ]


def test_a_custom_operation_needs_no_library(tmp_path):
    (tmp_path / "graph").write_text("""
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
               attr { key: "shape" value { shape { dim { size: 3 } } } } }
        node { name: "y" op: "Unheard" input: "x" attr { key: "taps" value { i: 5 } } }
    """)
    note, *lines = body(kd.describe(tmp_path / "graph"))
    assert "Unheard" in note
    assert lines == ["x Placeholder (3) float32", "0 y Unheard <- x taps=5"]


def test_the_logs_of_keras_show_its_layers(tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="only")])
    model.compile("sgd", "mse")
    callback = keras.callbacks.TensorBoard(str(tmp_path))
    model.fit(np.ones((2, 3)), np.ones((2, 2)), verbose=0, callbacks=[callback])
    assert kd.describe(tmp_path).labels[1:] == ["only"]
