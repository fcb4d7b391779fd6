"""Which rows there are, and which one answers for a fault."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from tests import zoo
from tests.support import (
    BACKEND,
    TRACED,
    Block,
    OverflowsInFloat16,
    chain,
    names,
    normal,
    only_on,
    policy,
    row,
    to_numpy,
)

pytestmark = pytest.mark.every_backend

X = normal(8, 6)
HALF = f"{TRACED}+mixed_float16"


def test_rows_are_numbered_as_they_finish_and_named_by_path():
    block = Block(layers.Dense(6, name="inner"), name="block")
    tower = keras.Sequential([layers.Dense(6, name="first"), block], name="tower")
    report = kd.compare(chain(X, tower, block, block), X, HALF)
    assert [(layer.index, layer.name, layer.kind, layer.parent) for layer in report.layers] == [
        (0, "tower/first", "Dense", "tower"),
        (1, "tower/block/inner", "Dense", "tower/block"),
        (2, "tower/block", "Block", "tower"),
        (3, "tower", "Sequential", None),
        (4, "block/inner", "Dense", "block"),
        (5, "block", "Block", None),
        (6, "block#2/inner", "Dense", "block#2"),
        (7, "block#2", "Block", None),
    ]


def test_errors_match_a_model_that_is_built_in_that_precision():
    def build():
        return chain(X, layers.Dense(16, "tanh", name="a"), layers.Dense(16, name="b"))

    def distance(actual, expected):
        return np.linalg.norm(to_numpy(actual) - to_numpy(expected)) / np.linalg.norm(
            to_numpy(expected)
        )

    exact = build()
    with policy("mixed_bfloat16"):
        coarse = build()
    own = distance(coarse.get_layer("b")(exact.get_layer("a")(X)), exact(X))
    carried = distance(coarse(X), exact(X))
    report = kd.compare(exact, X, "mixed_bfloat16")
    assert own != pytest.approx(carried, rel=0.01)
    assert row(report, "b").own_error == pytest.approx(own, rel=1e-4)
    assert row(report, "b").carried_error == pytest.approx(carried, rel=1e-4)
    assert report.output_error == pytest.approx(carried, rel=1e-4)


def test_a_fault_in_a_sublayer_is_not_counted_again_in_its_parents():
    tower = keras.Sequential(
        [Block(OverflowsInFloat16(name="planted"), name="block")], name="tower"
    )
    report = kd.compare(chain(X, layers.Dense(6), tower, layers.Dense(2)), X, HALF)
    assert names(report.faults) == ["tower/block/planted"]
    assert not report.unchecked


class OverflowsBefore(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(4, name="dense")

    def call(self, x):
        return self.dense(OverflowsInFloat16.call(self, x))


def test_arithmetic_before_a_sublayer_is_its_parents_fault():
    model = OverflowsBefore(name="outer")
    assert names(kd.compare(model, X, HALF).faults) == ["outer"]
    report = kd.compare(chain(X, model), X, HALF)
    assert [(x.name, x.verdict) for x in report.layers] == [
        ("outer/dense", "ok"),
        ("outer", "nonfinite"),
    ]
    with policy("mixed_float16"):
        advised = OverflowsBefore(dtype="float32")
    assert kd.compare(advised, X, "eager").ok


def test_a_subclassed_model_that_only_wires_layers_has_no_row():
    class Wiring(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(6, name="dense")

        def call(self, x):
            return layers.Add()([self.dense(x), x])

    report = kd.compare(Wiring(), X.astype("float64"), HALF)
    assert names(report.layers) == ["dense", "add"]
    assert report.ok


def test_layers_inside_a_loop_are_judged_as_part_of_their_parent():
    class Repeats(layers.Layer):
        def __init__(self):
            super().__init__(name="repeats")
            self.dense = layers.Dense(6, "tanh", name="dense")
            self.dense.build((None, 6))

        def call(self, x):
            return self.dense(ops.fori_loop(0, 3, lambda _, value: self.dense(value), x))

    report = kd.compare(chain(X, Repeats()), X, HALF)
    report.assert_ok(strict=True)
    assert len(report.layers) == (5 if BACKEND == "torch" else 2)  # Torch's loops are Python's.


@pytest.mark.parametrize("target", [HALF, "mixed_bfloat16"])
def test_dropout_gets_one_mask_for_both_sides(target):
    x = normal(32, 32)
    values = kd.compare(chain(x, layers.Dropout(0.25)), x, target, training=True).values(0)
    dropped = values.reference == 0
    assert 0.15 < dropped.mean() < 0.35
    assert np.array_equal(values.target == 0, dropped)
    np.testing.assert_allclose(values.reference[~dropped], x[~dropped] / 0.75, rtol=1e-6)


def test_masks_reach_the_layers_behind_a_replaced_output():
    model, x, _, _ = zoo.recurrent()
    report = kd.compare(model, x, HALF)
    values = report.values(report.layers[-2].index)
    report.assert_ok(strict=True)
    unpadded = keras.Model(model.inputs[0], model.layers[-2].output)
    np.testing.assert_allclose(values.target, to_numpy(unpadded(x)), atol=1e-3)


def test_a_random_layer_is_unchecked_and_spoils_no_other():
    class NumpyNoise(layers.Layer):
        def call(self, x):
            return x + ops.cast(np.random.default_rng().random(6, "float32"), self.compute_dtype)

    model = chain(X, NumpyNoise(name="noise"), layers.Dense(4))
    report = kd.compare(model, X, "mixed_float16")
    assert names(report.unchecked) == ["noise"]
    assert "random" in report.unchecked[0].cause
    assert report.ok
    with pytest.raises(AssertionError, match="strict=True"):
        report.assert_ok(strict=True)


@only_on("tensorflow", "jax")
def test_a_layer_that_differs_when_compiled_is_wrong_in_any_precision():
    class DependsOnTracing(layers.Layer):
        def call(self, x):
            is_traced = "Tracer" in type(x).__name__ or "Symbolic" in type(x).__name__
            return x * (1.1 if is_traced else 1.0)

    model = chain(X, layers.Dense(6), DependsOnTracing(name="planted"), layers.Dense(2))
    for target in ("xla", "xla+mixed_bfloat16"):
        report = kd.compare(model, X, target)
        assert [(fault.name, fault.verdict) for fault in report.faults] == [("planted", "wrong")]
    assert names(kd.compare(model, X, "eager", reference="xla").faults) == ["planted"]


def test_the_reference_may_be_the_coarser_side():
    model = chain(X, layers.Dense(6), OverflowsInFloat16(name="planted"), layers.Dense(2))
    report = kd.compare(model, X, "float32", reference="mixed_float16")
    assert names(report.faults) == ["planted"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("tower", [(0, "tower/a"), (1, "tower/b"), (2, "tower")]),
        (["*/b", "head"], [(1, "tower/b"), (3, "head")]),
        (lambda layer: getattr(layer, "units", 0) == 2, [(3, "head")]),
    ],
)
def test_layers_chooses_rows_and_keeps_their_numbers(choice, expected):
    tower = keras.Sequential([layers.Dense(4, name="a"), layers.Dense(4, name="b")], name="tower")
    report = kd.compare(chain(X, tower, layers.Dense(2, name="head")), X, HALF, layers=choice)
    assert [(layer.index, layer.name) for layer in report.layers] == expected


def test_a_fault_outside_the_chosen_layers_is_no_pass():
    model = chain(X, OverflowsInFloat16(), layers.Dense(2, name="head"))
    report = kd.compare(model, X, HALF, layers="head")
    assert not report.faults
    assert not report.ok
    assert "outputs differ" in str(report)


@only_on("tensorflow")
def test_strings_and_integers_are_compared_exactly():
    text = np.array([["a b c"], ["b b"]], dtype=object)
    words = layers.TextVectorization(vocabulary=["a", "b", "c"], output_sequence_length=3)
    inputs = keras.Input((1,), dtype="string")
    model = keras.Model(inputs, layers.Embedding(5, 8)(words(inputs)))
    kd.compare(model, text, HALF).assert_ok(strict=True)
