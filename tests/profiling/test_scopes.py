"""From operations' names, as the backends write them, to rows."""

import pytest

from kerasdebug.profiling.scopes import LayerScope, Scopes, is_backward

ROWS = [
    LayerScope("dense", "", "dense"),
    LayerScope("dense_1", "", "dense_1"),
    LayerScope("dense#2", "", "dense"),
    LayerScope("block/dense", "block", "dense"),
    LayerScope("block", "", "block"),
    LayerScope("add_7", "", "Add", is_layer=False),
    LayerScope("add", "", "add"),
    LayerScope("", None, "model"),
]
GROUP = "while/body/_1/while/cond/StatefulPartitionedCall"


@pytest.mark.parametrize(
    "expected",
    [
        {
            "model/dense/BiasAdd": "dense",
            "model/dense_1/Relu": "dense_1",
            f"{GROUP}/gradient_tape/model/dense_2/MatMul/MatMul_1": "dense#2",
            "model/block/while/body/_1/model/block/while/dense/MatMul": "block/dense",
            "model/block/Tanh": "block",
            "model/Add": "",
            "model/add_1/Add": "add",
            "adam/add/Add": None,
        },
        # Older Keras opens each scope twice.
        {
            "model_1/dense_1/BiasAdd": "dense",
            "model_1/dense_1_2/Relu": "dense_1",
            "model_1/dense_3/BiasAdd": "dense#2",
            "model_1/block_1/dense_1/BiasAdd": "block/dense",
        },
    ],
)
def test_tensorflows_numbered_scopes_tell_the_calls_of_a_shared_layer_apart(expected):
    scopes = Scopes(ROWS, numbered=True, operations=expected)
    assert {name: scopes.row_of(name) for name in expected} == expected


def test_jax_gives_all_calls_to_the_first():
    expected = {
        "jit(train_step)/jvp(dense)/dot_general": "dense",
        "jit(train_step)/transpose(jvp(block))/dense/dot_general": "block/dense",
        "jit(train_step)/jvp(model)/block/jit(dense)/max": "block",
        "jit(train_step)/jvp()/add": None,
    }
    scopes = Scopes(ROWS, numbered=False, operations=expected)
    assert {name: scopes.row_of(name) for name in expected} == expected
    assert scopes.merged == {"dense#2": "dense"}


def test_a_transposition_is_no_backward_pass():
    assert is_backward("jit(train_step)/transpose(jvp(dense))/dot_general")
    assert is_backward(f"{GROUP}/gradient_tape/model/dense/MatMul")
    assert not is_backward("jit(train_step)/jvp(transpose)/transpose")
