"""A log gives the script of a stock layer without running it, and can't put code into it."""

import ast
import json
from dataclasses import replace

import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from benchmarks import cases
from kerasdebug.cli.main import main
from kerasdebug.diff.reproducer.script import write_script
from kerasdebug.diff.reproducer.storing import as_stored, from_stored
from tests.follow_up.scripts import run_here
from tests.support import OverflowsInFloat16, chain, normal, run_python


def train(model, x, folder, **options):
    model.compile("sgd", "mse")
    callback = kd.DiffCallback(folder, target="eager+mixed_float16", every_steps=1, **options)
    y = np.zeros((len(x), *model.output_shape[1:]), "float32")
    model.fit(x, y, batch_size=len(x), shuffle=False, verbose=0, callbacks=[callback])
    (timeline,) = kd.read(folder)
    return timeline


def large_dense():
    x = normal(8, 40, scale=1e4)
    model = chain(x, layers.Dense(30, name="culprit"), layers.Activation("tanh"))
    model.set_weights([30 * weight for weight in model.get_weights()])
    return model, x


@pytest.fixture(scope="module")
def stored():
    return as_stored(kd.compare(*cases.f16_large_variance(), "mixed_float16")._culprit_case())


def with_fields(arrays, **changes):
    fields = json.loads(arrays["case"].tobytes()) | changes
    return {**arrays, "case": np.frombuffer(json.dumps(fields).encode(), np.uint8)}.__getitem__


@pytest.mark.every_backend
def test_export_writes_the_script_with_the_weights_and_one_example(tmp_path, capsys):
    timeline = train(*large_dense(), tmp_path / "logs")
    assert main(["export", str(tmp_path / "logs"), str(tmp_path / "bug.py")]) == 0
    assert "has not been run" in capsys.readouterr().out
    assert "has not been run" in (tmp_path / "bug.py").read_text()
    assert np.load(tmp_path / "bug.py.npz")["weight"].shape == (40, 30)
    code, printed = run_here(tmp_path / "bug.py")
    assert (code, printed.endswith("The two sides differ.\n")) == (1, True)
    first, last = (timeline.report(step) for step in timeline.steps)
    assert first._culprit_case().inputs["x"].shape == (1, 40)
    np.testing.assert_array_equal(
        first._culprit_case().inputs["x"], last._culprit_case().inputs["x"]
    )
    assert last.culprit.wrong_side == "target"
    assert last.culprit.source.startswith("keras/src/layers/core/dense.py:")


def test_reading_a_script_from_a_log_starts_no_keras_and_no_process(tmp_path):
    train(*large_dense(), tmp_path)
    code = """
        import subprocess, sys, kerasdebug as kd
        subprocess.Popen = None
        kd.read(sys.argv[1])[0].report(0).reproducer(sys.argv[1] + "/bug.py")
        assert "keras" not in sys.modules
    """
    assert "has not been run" in run_python(code, tmp_path).stderr


@pytest.mark.parametrize(
    ("is_stock", "options", "reason"),
    [
        (False, {}, "only for a stock layer"),
        (True, {"tensors": None}, "nothing was stored for it"),
        (True, {"max_bytes": 5000}, "A larger max_bytes="),
    ],
)
def test_a_log_without_one_says_why(is_stock, options, reason, tmp_path):
    x = normal(4, 3)
    built = large_dense() if is_stock else (chain(x, layers.Dense(2), OverflowsInFloat16()), x)
    report = train(*built, tmp_path, **options).report(0)
    with pytest.raises(kd.UsageError, match=reason):
        report.reproducer(tmp_path / "bug.py")


@pytest.mark.parametrize(
    "code",
    [
        "import os",
        "print(1)",
        "layer = keras.utils.get_file('a')",
        "layer = keras.layers.TFSMLayer('folder')",
        "layer = keras.layers.StringLookup(vocabulary='words.txt')",
        "layer = keras.layers.Dense(1, {'class_name': 'function', 'config': 'a'})",
        "layer = keras.layers.Dense.__init__",
        "layer = keras.ops.__dict__",
        "layer = x.tofile",
        "layer = f'{x}'",
        "def print(x):\n    return x",
        "while 1:\n    pass",
    ],
)
def test_a_log_can_hold_nothing_but_calls_of_stock_layers(code, stored):
    with pytest.raises(ValueError, match="a stored reproducer may not hold"):
        from_stored(with_fields(stored, code=code))


@pytest.mark.parametrize("key", ["backend", "execution", "dtype", "device"])
def test_a_side_is_made_of_known_words(key, stored):
    side = {"backend": "jax", "execution": "eager", "dtype": "float32", "device": "", key: '"+a+"'}
    with pytest.raises(ValueError, match="a stored reproducer may not hold"):
        from_stored(with_fields(stored, sides=[side, side]))


@pytest.mark.parametrize("title", ['"""\nprint(1)', "a\rprint(1)", "coding: utf-7 +AAo-print(1)"])
def test_names_from_a_log_stay_text(title, stored):
    case = from_stored(with_fields(stored, title=title))
    trees = (ast.parse(write_script(x).text.encode()) for x in (case, replace(case, title="")))
    assert len({*map(ast.dump, trees)}) == 1
