"""What a model takes along to another backend: its attributes, and its code."""

import importlib
import sys

import keras
import pytest
from keras import layers

import kerasdebug as kd
from tests.compare.test_backends import OTHER, X, around, kept_worker

# Each of these begins as some of Keras's or a backend's own attributes do, or is one elsewhere.
NAMES = [
    *("_self_attention", "_saved_model_head", "_object__head", "_pytree__head", "_compile_head"),
    *("_compiled_head", "_jax_head", "_distribute_head", "_eval_epoch_head", "history", "quantize"),
]
MODULE = """
import os, threading
import keras

with open(__file__ + ".imports", "a") as imports:
    print(os.getpid(), file=imports)
LOCK = {lock}

class Doubled(keras.layers.Layer):
    def call(self, x):
        return x * (2 if LOCK else 3)
"""


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    """Return a folder that is on the path of this process, and of the worker that tests share."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with kept_worker(OTHER):
            yield folder


@pytest.mark.parametrize("base", [layers.Layer, keras.Model])
def test_an_attribute_is_copied_whatever_its_name(base):
    class Chain(base):
        def __init__(self):
            super().__init__()
            for name in NAMES:
                setattr(self, name, layers.Dense(6))

        def call(self, x):
            for name in NAMES:
                x = getattr(self, name)(x)
            return x

    report = kd.compare(around(Chain()), X, OTHER)
    report.assert_ok(strict=True)
    assert len(report.layers) == len(NAMES) + 3


def test_a_package_that_pip_put_in_any_folder_is_imported_and_its_neighbour_is_not(folder):
    """The files are those of `pip install --target .`, beside a checkout's `.egg-info`."""
    files = {
        "installed_layers/__init__.py": "",
        "installed_layers/doubled.py": MODULE.format(lock="threading.Lock()"),
        "installed_layers-1.0.dist-info/METADATA": "Name: installed-layers\nVersion: 1.0\n",
        "installed_layers-1.0.dist-info/RECORD": (
            "installed_layers/__init__.py,,\ninstalled_layers/doubled.py,,\n"
        ),
        "written_layers.py": MODULE.format(lock="True"),
        "written_layers.egg-info/PKG-INFO": "Name: written-layers\nVersion: 1.0\n",
        "written_layers.egg-info/SOURCES.txt": "written_layers.py\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    importlib.invalidate_caches()
    names = ("installed_layers", "installed_layers.doubled", "written_layers")
    try:
        _, installed, written = map(importlib.import_module, names)
        kd.compare(around(installed.Doubled(), written.Doubled()), X, OTHER).assert_ok(strict=True)
    finally:
        for name in names:
            sys.modules.pop(name, None)
    assert len((folder / "installed_layers/doubled.py.imports").read_text().split()) == 2
    assert len((folder / "written_layers.py.imports").read_text().split()) == 1
