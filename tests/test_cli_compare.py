import json

import keras
import numpy as np
import pytest
from keras import layers

from kerasdebug.cli.main import main
from tests.support import chain, normal, seeded

LONG = normal(8, 6, scale=500.0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models é")
    chain(LONG, layers.UnitNormalization(name="norm"), layers.Dense(2)).save(folder / "one.keras")
    left, right = keras.Input((6,), name="left"), keras.Input((3,), name="right")
    both = layers.Concatenate()([layers.UnitNormalization(name="norm")(left), right])
    seeded(keras.Model([left, right], layers.Dense(2)(both))).save(folder / "two.keras")
    stack = [keras.Input((6,)), layers.UnitNormalization(name="norm")]
    keras.Sequential(stack).save(folder / "sequential.keras")
    np.save(folder / "long.npy", LONG)
    np.save(folder / "other machine.npy", np.asfortranarray(LONG.astype(">f8")))
    np.savez_compressed(folder / "one.npz", x=LONG, y=np.zeros(8))
    np.savez(folder / "named.npz", right=normal(8, 3), left=LONG)
    np.savez(folder / "ordered.npz", LONG, normal(8, 3))
    np.save(folder / "narrow.npy", LONG[:, :5])
    np.save(folder / "pickled.npy", np.array([{}]), allow_pickle=True)
    (folder / "cut.npy").write_bytes((folder / "long.npy").read_bytes()[:-9])
    (folder / "text.npy").write_text("1,2,3")
    (folder / "empty.keras").touch()
    return folder


@pytest.fixture
def compare(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(model, *arguments):
        code = main(["compare", model, "--target", "mixed_float16", *arguments])
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("one.keras", "long.npy"),
        ("one.keras", "other machine.npy"),
        ("one.keras", "one.npz"),
        ("sequential.keras", "long.npy"),
        ("two.keras", "named.npz"),
        ("two.keras", "ordered.npz"),
    ],
)
def test_a_fault_exits_with_1_however_the_batch_was_saved(compare, model, inputs):
    code, out, _ = compare(model, "--inputs", inputs)
    assert code == 1
    assert out.startswith("norm overflows in float16")


def test_random_inputs_are_announced_and_json_stands_alone(compare):
    code, out, err = compare("two.keras", "--json")
    assert (code, json.loads(out)["ok"]) == (0, True)
    assert "random inputs" in err


def test_keeping_the_culprit_in_float32_exits_with_0(compare):
    assert compare("one.keras", "--inputs", "long.npy", "--keep-float32", "norm")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.keras"], "no model file"),
        (["empty.keras"], "doesn't load"),
        (["long.npy"], "not a .keras file"),
        (["one.keras", "--target", "half"], "unknown word, 'half'"),
        (["one.keras", "--target", "gpu:7"], "no device"),
        (["one.keras", "--inputs", "absent.npy"], "can't be read"),
        (["one.keras", "--inputs", "narrow.npy"], "(None, 6)"),
        (["one.keras", "--inputs", "pickled.npy"], "plain arrays"),
        (["one.keras", "--inputs", "cut.npy"], "not a whole"),
        (["one.keras", "--inputs", "text.npy"], "numpy.save"),
        (["two.keras", "--inputs", "one.npz"], "no array named 'left'"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(compare, arguments, message):
    code, out, err = compare(*arguments)
    assert (code, out) == (2, "")
    assert message in err.splitlines()[-1]
