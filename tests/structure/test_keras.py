"""Keras models, live and saved."""

import json
import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from kerasdebug.structure.differences import differences
from tests import zoo
from tests.structure import edges
from tests.support import Block, chain, normal

X = normal(4, 6)


def numbered(structure):
    return list(enumerate(node.name for node in structure.nodes if not node.is_input))


def node(structure, name):
    return structure.nodes[structure.labels.index(name)]


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(zoo.subclassed, marks=pytest.mark.every_backend),
        zoo.branching,
        zoo.recurrent,
        zoo.attention,
    ],
)
def test_rows_have_the_names_and_numbers_of_compare(build):
    model, x, _, _ = build()
    structure = kd.describe(model, x if build is zoo.subclassed else None)
    report = kd.compare(model, x, "mixed_bfloat16", layers=lambda layer: True)
    assert numbered(structure) == [(row.index, row.name) for row in report.layers]
    assert edges.is_topological(structure)
    assert structure.notes == ()


def test_a_line_has_kind_inputs_shape_dtype_settings_and_weights(model):
    lines = [" ".join(line.split()) for line in str(kd.describe(model)).splitlines()]
    assert lines[:3] == [
        "# Keras: 1 input, 6 nodes; output 5",
        "image Input (?,8,8,3) float32",
        "0 stem Conv2D <- image (?,8,8,4) float32 filters=4 kernel_size=[3,3] padding=same "
        "weights=(3,3,3,4)(4)",
    ]
    assert lines[5] == "3 block_add Add <- 0,2 (?,8,8,4) float32"


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_file_reads_as_the_live_model(name, model, saved):
    structure = kd.describe(saved / name)
    assert str(structure) == str(kd.describe(model))
    assert edges.ours(structure) == edges.of_keras(model)


def test_shared_nested_and_plain_operations_are_saved_in_running_order(tmp_path):
    inner_input = keras.Input((6,))
    pair = [layers.Dense(6)(inner_input), layers.Dense(6, use_bias=False)(inner_input)]
    inner = keras.Model(inner_input, pair, name="inner")
    inputs = {name: keras.Input((6,), name=name) for name in ("b", "a")}
    left, right = inner(inputs["a"])
    _, last = inner(layers.Add()([left * 2 + right, inputs["b"]]))
    tower = keras.Sequential([layers.Dense(3), layers.Dropout(0.2)], name="tower")
    model = keras.Model(inputs, {"y": tower(left), "x": last})
    model.save(tmp_path / "model.keras")
    assert str(kd.describe(tmp_path / "model.keras")) == str(kd.describe(model))


@pytest.mark.every_backend
def test_a_layer_that_hands_its_input_on_takes_no_other_layers_edge():
    x = keras.Input((6,))
    dropped = layers.Dense(6, name="after")(layers.Dropout(0.5, name="drop")(x))
    model = keras.Model(x, layers.Add(name="add")([dropped, x]))
    assert edges.ours(kd.describe(model)) == edges.of_keras(model)
    rows = {row.name: row.inputs for row in kd.compare(model, X, "mixed_bfloat16").layers}
    assert rows == {"drop": (), "after": ("drop",), "add": ("after",)}


class Gated(keras.Model):
    def __init__(self):
        super().__init__(name="gated")
        self.a, self.b, self.c, self.d = (layers.Dense(6, name=name) for name in "abcd")

    def call(self, x):
        a, b = self.a(x), self.b(x)
        c = self.c(ops.relu(a) + x)
        return self.d(c * ops.sigmoid(b)) - a


@pytest.mark.every_backend
def test_connections_are_followed_through_a_subclasss_own_code():
    expected = "input>a input>b input>c a>c b>d c>d a>gated d>gated"
    assert edges.ours(kd.describe(Gated(), X)) == {tuple(e.split(">")) for e in expected.split()}


def test_a_row_names_its_line_and_what_feeds_it():
    block = Block(layers.Dense(6, name="inner"), name="block")
    model = chain(X, layers.Dense(6, name="first"), block, layers.Dense(2, name="last"))
    first, inner, block, last = kd.compare(model, X, "mixed_bfloat16").layers
    assert last.line == "3  last  Dense  <- 2  (4,2) float32  units=2 weights=(6,2)(2)"
    assert [row.inputs for row in (first, inner, block, last)] == [
        (),
        ("block",),
        ("block/inner",),
        ("block",),
    ]


def test_open_sizes_stay_open():
    x = keras.Input((None, None, 3))
    structure = kd.describe(keras.Model(x, layers.Conv2D(2, 3, strides=2)(x)))
    assert structure.nodes[-1].outputs == (((None, None, None, 2), "float32"),)


def test_a_subclass_asks_for_a_batch_and_its_file_says_that_it_has_no_graph(tmp_path):
    class Plain(keras.Model):
        def build(self, shape):
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    model = Plain()
    with pytest.raises(kd.UsageError, match=r"describe\(model, x\)"):
        kd.describe(model)
    model(X)
    model.save(tmp_path / "model.keras")
    structure = kd.describe(tmp_path / "model.keras")
    assert structure.nodes[-1].weights == ((6, 2), (2,))
    assert "has no graph" in str(structure)


def test_no_code_runs_and_no_class_is_needed(tmp_path):
    mark = tmp_path / "ran"
    leaves_mark = layers.Lambda(lambda x, path=str(mark): open(path, "w").close() or x, name="last")
    block = Block(layers.Dense(6), name="block")
    block.get_config = lambda: {"name": "block", "gain": 3}
    chain(X, block, leaves_mark).save(tmp_path / "model.keras")
    mark.unlink()
    structure = kd.describe(tmp_path / "model.keras")
    assert node(structure, "block").settings == {"gain": "3"}
    assert node(structure, "last").settings == {"function": "lambda"}
    assert not mark.exists()


def test_a_dtype_that_a_file_leaves_open_is_not_guessed(tmp_path):
    stack = [keras.Input((2, 3), dtype="int32"), layers.Flatten(), layers.Embedding(4, 5)]
    keras.Sequential(stack).save(tmp_path / "model.keras")
    assert [node.outputs for node in kd.describe(tmp_path / "model.keras").nodes[1:]] == [
        (((None, 6), ""),),
        (((None, 6, 5), "float32"),),
    ]


def test_a_keras_2_config_gets_its_shapes(tmp_path):
    def layer(kind, name, *inputs, **config):
        config = {"name": name, "dtype": "float32", **config}
        nodes = [[[*tensor, {}] for tensor in inputs]] * bool(inputs)
        return {"class_name": kind, "name": name, "config": config, "inbound_nodes": nodes}

    def graph(*stack):
        ends = {
            "input_layers": [[stack[0]["name"], 0, 0]],
            "output_layers": [[stack[-1]["name"], 0, 0]],
        }
        return {"layers": stack, **ends}

    start = layer("InputLayer", "x", batch_input_shape=[None, 5])
    inner = graph(start, layer("Dense", "dense", ("x", 0, 0), units=3))
    config = graph(
        start,
        layer("Functional", "inner", ("x", 0, 0), **inner),
        layer("BatchNormalization", "norm", ("inner", 1, 0), axis=[1]),
        layer("Concatenate", "join", ("norm", 0, 0), ("x", 0, 0), axis=-1),
    )
    (tmp_path / "model.json").write_text(json.dumps({"class_name": "Model", "config": config}))
    structure = kd.describe(tmp_path / "model.json")
    assert structure.compact == "|Dense~0|+|Functional~1|+|BatchNormalization~2|+" + (
        "|Concatenate~3|Concatenate~0|"
    )
    assert structure.nodes[-1].outputs == (((None, 8), "float32"),)


def test_an_archive_reads_the_same_unpacked_and_zipped_again(saved, tmp_path):
    with zipfile.ZipFile(saved / "model.keras") as archive:
        archive.extractall(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "again.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (tmp_path / "model").iterdir():
            archive.write(path, f"model/{path.name}")
    expected = kd.describe(saved / "model.keras")
    assert kd.describe(tmp_path / "model") == kd.describe(tmp_path / "again.zip") == expected


def test_compare_pairs_branches_that_run_in_another_order():
    class Branches(keras.Model):
        def __init__(self, backwards):
            super().__init__()
            self.backwards = backwards
            self.wide, self.narrow, self.join = (
                layers.Dense(5),
                layers.Dense(2),
                layers.Concatenate(),
            )

        def call(self, x):
            order = [self.wide, self.narrow][:: -1 if self.backwards else 1]
            results = {id(layer): layer(x) for layer in order}
            return self.join([results[id(self.wide)], results[id(self.narrow)]])

    first, second = Branches(False), Branches(True)
    assert differences(kd.describe(first, X), kd.describe(second, X)) == []
    second.set_weights(first.get_weights())
    kd.compare(first, X, second).assert_ok(strict=True)


def test_compare_shows_the_differences_of_models_that_do_not_match():
    first = chain(X, layers.Dense(4), layers.Dense(2))
    second = chain(X, layers.Dense(4), layers.ReLU(name="extra"), layers.Dense(2))
    with pytest.raises(kd.UsageError, match=r"\n\+ 1  extra  ReLU  <- 0"):
        kd.compare(first, X, second)


def test_describing_leaves_a_model_as_it_was():
    model = chain(X, layers.BatchNormalization(), layers.Dropout(0.5), layers.GaussianNoise(1.0))
    before = [ops.convert_to_numpy(variable) for variable in model.variables]
    kd.describe(model)
    np.testing.assert_equal([ops.convert_to_numpy(v) for v in model.variables], before)
