"""`kerasdebug compare --labels` checks a training step, with each array at its own output."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from kerasdebug.checker import compare as comparing
from kerasdebug.cli.main import main
from tests.support import chain, normal, seeded

X, PRICE, SIZE = normal(8, 6), normal(8, 2), normal(8, 2) + 1


def own_loss(labels, predictions):
    return keras.ops.abs(labels - predictions)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")

    def save(name, model, loss="mse", **more):
        if loss:
            model.compile("adam", loss, **more)
        model.save(folder / f"{name}.keras")

    inputs = keras.Input((6,))
    heads = {name: layers.Dense(2, name=name)(inputs) for name in ("size", "price")}
    save("one", chain(X, layers.Dense(2, name="dense")), metrics=["mae"])
    save("sequential", keras.Sequential([keras.Input((6,)), layers.Dense(2)]))
    save("bare", chain(X, layers.Dense(2)), loss=None)
    save("custom", chain(X, layers.Dense(2)), loss=own_loss)
    save("list", seeded(keras.Model(inputs, list(heads.values()))), ["mse", "mae"])
    save("dict", seeded(keras.Model(inputs, heads)), {"size": "mse", "price": "mae"})
    for name, array in {"x": X, "y": PRICE, "short": PRICE[:5], "wide": X}.items():
        np.save(folder / f"{name}.npy", array)
    np.savez(folder / "named.npz", price=PRICE, size=SIZE)
    np.savez(folder / "ordered.npz", SIZE, PRICE)
    (folder / "text.npy").write_text("1,2,3")
    return folder


@pytest.fixture
def compare(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(model, labels, *more, inputs=("--inputs", "x.npy")):
        arguments = ["--target", "mixed_float16", *inputs, "--labels", labels, *more]
        return main(["compare", f"{model}.keras", *arguments]), *capsys.readouterr()

    return run


def test_labels_add_the_loss_the_updates_and_the_metrics(compare):
    code, out, _ = compare("one", "y.npy", "--json")
    rows = json.loads(out)["step_rows"]
    assert (code, {row["verdict"] for row in rows}) == (0, {"ok"})
    assert [row["part"] for row in rows] == ["loss", "update", "update", "metric"]


@pytest.mark.parametrize(
    ("model", "labels", "expected"),
    [
        ("sequential", "y.npy", PRICE),
        ("list", "named.npz", [SIZE, PRICE]),
        ("list", "ordered.npz", [SIZE, PRICE]),
        ("dict", "named.npz", {"price": PRICE, "size": SIZE}),
    ],
)
def test_each_array_goes_to_its_own_output(compare, monkeypatch, model, labels, expected):
    given, real = [], kd.compare

    def note(*args, y, **kwargs):
        given.append(y)
        return real(*args, y=y, **kwargs)

    monkeypatch.setattr(comparing, "compare", note)
    assert compare(model, labels)[0] == 0
    np.testing.assert_equal(given, [expected])


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        ("bare", "y.npy", "Call model.compile before model.save"),
        ("custom", "y.npy", "custom layers, losses, metrics or optimizers"),
        ("one", "absent.npy", "--labels absent.npy can't be read"),
        ("one", "text.npy", "--labels text.npy is not a whole"),
        ("one", "short.npy", "one label for each example"),
        ("one", "wide.npy", "loss"),
        ("one", "named.npz", "--labels has no array named 'dense'"),
        ("sequential", "named.npz", "the model has one output"),
        ("list", "y.npy", "no array named 'size'. The model's outputs are size, price;"),
        ("dict", "ordered.npz", "numpy.savez(file, price=..., size=...)"),
    ],
)
def test_bad_labels_exit_with_2_and_say_why(compare, model, labels, message):
    code, out, err = compare(model, labels)
    assert (code, out) == (2, "")
    assert message in err.splitlines()[-1]


def test_labels_need_inputs(compare):
    code, _, err = compare("one", "y.npy", inputs=())
    assert (code, "Pass it with --inputs" in err) == (2, True)
