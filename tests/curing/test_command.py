"""`kerasdebug cure`."""

import json
import re
import runpy
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

from benchmarks import cases
from kerasdebug.cli.main import main
from tests.curing.support import error_of, run_tflite
from tests.support import chain, normal, only_on


@pytest.fixture
def cure(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model, x, target, *arguments):
        model.save("model.keras")
        np.save("x.npy", x)
        code = main(["cure", "model.keras", "--inputs", "x.npy", "--target", target, *arguments])
        return code, *capsys.readouterr()

    return run


@only_on("tensorflow")
def test_it_writes_the_int8_file_and_gives_json(cure, tmp_path):
    model, x = cases.int8_causal_mask()
    code, out, _ = cure(model, x, "litert:int8", "--save", "cured.tflite", "--json")
    found = json.loads(out)
    assert (code, found["keep_float32"], found["report"]["ok"]) == (0, ["culprit"], True)
    assert found["after"]["size"] == (tmp_path / "cured.tflite").stat().st_size
    error = error_of(run_tflite(found["saved"], x), model(x))
    assert found["after"]["output_error"] == pytest.approx(error, rel=0.01)


def test_with_labels_it_cures_the_training_step(cure):
    model, x = cases.f16_unit_norm_grad()
    model.compile("sgd", "mse")
    np.save("y.npy", normal(8, 4))
    code, out, _ = cure(model, x, "mixed_float16", "--labels", "y.npy", "--save", "cured.keras")
    assert code == 0
    assert 'name="culprit", dtype="float32"' in out
    loaded = keras.saving.load_model("cured.keras")
    loaded.fit(x, normal(8, 4), verbose=0)
    assert all(np.isfinite(weight).all() for weight in loaded.get_weights())


def test_without_a_cure_it_exits_with_1_and_writes_nothing(cure, tmp_path):
    x = normal(8, 6, scale=300)
    model = chain(x, layers.UnitNormalization())
    code, out, _ = cure(model, x, "mixed_float16", "--save", "cured.keras", "--json")
    found = json.loads(out)
    assert (code, found["ok"], found["after"], found["saved"]) == (1, False, None, None)
    assert not (tmp_path / "cured.keras").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "xla"], "--target must be 'litert:int8' or name a 16-bit"),
        (["--target", "litert:int8", "--save", "cured.keras"], "--save must end in .tflite"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_read(arguments, message, capsys):
    assert main(["cure", "missing.keras", *arguments]) == 2
    assert message in capsys.readouterr().err


MY_LAYERS = """
import keras

@keras.saving.register_keras_serializable("mine")
class Norm(keras.layers.Layer):
    def call(self, x):
        return x / keras.ops.sqrt(keras.ops.mean(x * x, -1, keepdims=True))

if __name__ == "__main__":
    dense = keras.layers.Dense
    keras.Sequential([keras.Input((6,)), dense(8), Norm(name="norm"), dense(2)]).save("model.keras")
"""


def test_a_custom_layer_is_loaded_once_its_module_is_imported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (source := tmp_path / "code" / "my_layers.py").parent.mkdir()
    source.write_text(MY_LAYERS)
    np.save("x.npy", normal(8, 6, scale=900))
    registered = keras.saving.get_custom_objects()
    with mock.patch.dict(registered):
        runpy.run_path(str(source), run_name="__main__")
    command = ["cure", "model.keras", "--inputs", "x.npy", "--target", "mixed_float16"]
    with mock.patch.dict(registered):
        assert main(command) == 2
        assert re.search(r"'Norm'\. If it has custom layers.*--import", capsys.readouterr().err)
        assert main([*command, "--import", "no_such_module"]) == 2
        assert "No module named 'no_such_module'" in capsys.readouterr().err
        assert main([*command, "--import", "code/my_layers.py"]) == 0
    assert 'Norm(..., name="norm", dtype="float32")' in capsys.readouterr().out
