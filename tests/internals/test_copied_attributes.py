"""The private attributes that matter when a layer is copied to another backend still exist."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest

from kerasdebug.internals import keras as private
from kerasdebug.internals.torch import module_attributes
from kerasdebug.targets.worker.packing import attributes_of
from tests.support import IS_OLDEST_KERAS, only_on

pytestmark = pytest.mark.every_backend
X = np.ones((2, 3), "float32")


def test_variables_layers_and_seed_generators_keep_their_settings_where_we_read_them():
    variable = keras.Variable(X, autocast=False, name="gain")
    assert [vars(variable)[name] for name in private.VARIABLE_SETTINGS] == [False, variable.path]
    layer = keras.layers.Dense(1)
    wrapped = {name for name, value in vars(layer).items() if hasattr(value, "__wrapped__")}
    assert {"build"} <= wrapped <= set(private.WRAPPED_METHODS)
    assert private.initial_seed(keras.random.SeedGenerator(7)) == 7


@only_on("tensorflow")
def test_each_name_that_is_left_behind_is_one_that_keras_or_tensorflow_sets():
    """The source is read, since many are set on one backend alone, or only for a while."""
    import tensorflow as tf

    folders = Path(keras.__file__).parent, Path(tf.__file__).parent / "python/trackable"
    sources = (file.read_text("utf-8") for folder in folders for file in folder.rglob("*.py"))
    assigned = {name for source in sources for name in re.findall(r"\.(\w+) = ", source)}
    of_flax = {name for name in private.LAYER_BOOKKEEPING if "__" in name}
    not_in_keras_3_10 = {"ddp_model", "_compiled_trainable_state"}
    listed = private.LAYER_BOOKKEEPING | private.TRAINING_STATE
    of_older_keras = {name for name in listed if name.endswith("_variable_shardings")}
    assert listed - assigned <= of_flax | (not_in_keras_3_10 if IS_OLDEST_KERAS else of_older_keras)


def test_training_adds_nothing_but_its_history_to_what_is_copied():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    model.compile("sgd", "mse")
    before = [set(attributes_of(each)) for each in (model, *model.layers)]
    model.fit(X, X, validation_data=(X, X), verbose=0)
    model.predict(X, verbose=0)
    after = [set(attributes_of(each)) for each in (model, *model.layers)]
    assert set().union(*map(set.difference, after, before)) <= {"history"}
    assert not [name for name in set().union(*after) if name.startswith(("_self_", "_compile"))]


@only_on("torch")
def test_a_torch_module_gives_its_submodules_parameters_and_buffers():
    import torch

    module = torch.nn.Module()
    module.size, module.inner, module.gain = 3, torch.nn.ReLU(), torch.nn.Parameter(torch.ones(1))
    module.register_buffer("count", torch.zeros(1))
    found = module_attributes(module, blank=torch.nn.Module())
    assert found.keys() == {"training", "size", "inner", "gain", "count"}
