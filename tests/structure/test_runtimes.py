"""ONNX and LiteRT files."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import kerasdebug as kd
from kerasdebug.structure import onnx_graph
from tests.structure import edges


def test_onnx_folds_weights_and_follows_what_a_branch_takes(saved):
    structure = kd.describe(saved / "model.onnx")
    lines = [" ".join(line.split()) for line in str(structure).splitlines()]
    assert lines[3:5] == [
        "0 scaled Mul <- x (N,4) float32 weights=(4)",
        "1 bent LeakyRelu <- 0 (N,4) float32 alpha=0.5",
    ]
    assert lines[5].startswith("2 chosen If <- flag,1,x (N,4) float32")
    assert lines[6] == "3 y Reshape <- 2 (N,2,2) float32 constants=[-1,2,2]"
    assert "0.125" not in str(kd.describe(saved / "model.onnx", all=True))


def test_onnx_edges_are_those_of_its_library():
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_inception_v1.onnx"
    structure = kd.describe(path)
    assert edges.ours(structure) == edges.between(
        set(structure.labels), edges.of_onnx(onnx.load(path))
    )
    assert sum(node.kind == "Conv" for node in structure.nodes) == 57


@pytest.mark.parametrize("is_external", [False, True])
def test_onnx_weights_are_not_loaded(is_external, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[1, 1000] x) => (float[1, 2000] y) '
        "{ y = MatMul(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1000, 2000), "f4"), "w"))
    onnx.save(model, tmp_path / "model", save_as_external_data=is_external, location="weights")
    (tmp_path / "weights").unlink(missing_ok=True)
    kd.describe(tmp_path / "model")
    tracemalloc.start()
    structure = kd.describe(tmp_path / "model")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert structure.nodes[-1].weights == ((1000, 2000),)
    assert peak < 10**6


def test_litert_edges_are_those_of_its_interpreter(saved):
    structure = kd.describe(saved / "model.tflite")
    assert edges.by_place(structure) == edges.of_litert(saved / "model.tflite")
    assert structure.nodes[1].weights[0] == (4, 3, 3, 3)
    assert structure.nodes[1].settings["padding"] == "same"
    assert structure.nodes[-1].outputs == (((None, 2), "float32"),)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("model.onnx", "onnx", "onnx"),
        ("model.tflite", "ai_edge_litert.schema_py_generated", "litert"),
    ],
)
def test_a_missing_extra_names_its_install_command(name, module, extra, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    onnx_graph.library.cache_clear()
    with pytest.raises(kd.UsageError, match=rf"pip install 'kerasdebug\[{extra}\]'"):
        kd.describe(saved / name)
