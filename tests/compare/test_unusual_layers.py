"""Layers that are defined, saved or wrapped in unusual ways."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from tests import zoo
from tests.summaries.reading import Logged
from tests.support import BACKEND, Block, chain, names, normal
from tests.training.fitting import fit

pytestmark = pytest.mark.every_backend
X = normal(8, 6)

WITHOUT_A_MODULE = """
class Negates(keras.layers.Layer):
    def call(self, x):
        return -x

class Steps(keras.Sequential):
    def train_step(self, *args):
        return super().train_step(*args)
"""


def test_layers_and_models_that_exec_defined_are_checked(tmp_path):
    defined = {"keras": keras}
    exec(WITHOUT_A_MODULE, defined)
    model = defined["Steps"]([keras.Input((6,)), layers.Dense(2), defined["Negates"]()])
    kd.compare(model, X, "mixed_float16").assert_ok(strict=True)
    model.compile("sgd", "mse")
    callbacks = [kd.DiffCallback(tmp_path, target="mixed_float16"), kd.SummaryCallback(tmp_path)]
    model.fit(X, X[:, :2], verbose=0, callbacks=callbacks)
    kd.read(tmp_path)[0].report(0).assert_ok(strict=True)


@keras.saving.register_keras_serializable("tests")
class Forgetful(layers.Layer):
    """Its config has none of its settings."""

    def __init__(self, gain=1.0, shift=(0.0,), function=ops.tanh, width=1, spread=0.0, **options):
        super().__init__(**options)
        self.gain, self._shift, self.function, self.spread = gain, shift, function, spread
        self.scale = width**-0.5
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        noise = keras.random.normal(ops.shape(x), stddev=self.spread, seed=self.seeds)
        return self.function(ops.multiply(x, self.gain) * self.scale + self._shift[0]) + noise

    def compute_output_shape(self, shape):
        return shape

    def get_config(self):
        return {"name": self.name}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"gain": 4.0}, "its gain is 4.0 on the reference and 1.0 on the target"),
        ({"gain": np.float32([2] * 6)}, "its gain is [2.0, 2.0"),
        ({"shift": (2.0,)}, "its shift is (2.0,) on the reference and (0.0,) on the target"),
        ({"function": ops.sin}, "its function is 'sin' on the reference and 'tanh' on the target"),
        ({"width": 4}, "its scale is 0.5 on the reference and 1.0 on the target"),
        ({"spread": 0.5}, "its spread is 0.5 on the reference and 0.0 on the target"),
    ],
)
def test_a_setting_that_saving_lost_is_named(setting, expected, tmp_path):
    model = chain(X, layers.Dense(6), Forgetful(**setting, name="forgetful"))
    model.save(tmp_path / "model.keras")
    report = kd.compare(model, X, tmp_path / "model.keras")
    assert names(report.faults) == ["forgetful"]
    assert expected in report.culprit.cause


def test_a_lost_setting_of_a_sublayer_without_a_row_is_named(tmp_path):
    x = normal(4, 3, 6)
    model = chain(x, layers.TimeDistributed(Forgetful(4.0, name="inner")))
    model.save(tmp_path / "model.keras")
    cause = kd.compare(model, x, tmp_path / "model.keras").culprit.cause
    assert "its sublayer inner's gain is 4.0 on the reference and 1.0 on the target" in cause
    assert "get_config" in cause


class Amplifies(layers.Layer):
    """A planted fault: it is three times too large in 16 bits."""

    def call(self, x):
        return x * (1 if self.compute_dtype == "float32" else 3)


def rematerialized(mode, *middle):
    with keras.RematScope(mode, output_size_threshold=1, layer_names=["block"]):
        inner = layers.Dense(6, "tanh", name="inner")
        return chain(X, Block(inner, name="block"), *(x(name="middle") for x in middle))


@pytest.mark.parametrize("mode", ["full", "larger_than", "list_of_layers", "activations"])
def test_a_model_under_a_remat_scope_has_all_its_rows(mode):
    if (BACKEND, mode) == ("tensorflow", "larger_than"):
        pytest.skip("On TensorFlow, Keras itself fails to call this model with `training`")
    report = kd.compare(rematerialized(mode, Amplifies), X, "mixed_float16", gradients=True)
    assert names(report.layers) == ["block/inner", "block", "middle"]
    assert (names(report.faults), names(report.unchecked)) == (["middle"], [])
    assert report.layers[0].backward.verdict == "ok"
    assert "inner" in str(kd.describe(rematerialized(mode)))


def test_a_model_under_a_remat_scope_is_watched_as_it_trains_to_the_same_bits(tmp_path):
    def build():
        return rematerialized("full", lambda name: layers.Dense(2, name=name)), X, zoo.Y[:8], "mse"

    # In a graph, TensorFlow can't rematerialize a layer that takes `training`.
    options, target = {"run_eagerly": BACKEND == "tensorflow"}, "mixed_bfloat16"
    callbacks = [kd.DiffCallback(tmp_path, target=target), kd.SummaryCallback(tmp_path)]
    assert fit(callbacks, build, **options) == fit([], build, **options)
    report = kd.read(tmp_path)[0].report(0)
    report.assert_ok(strict=True)
    assert len(report.layers) == 3
    tags = Logged(tmp_path / "summaries").tags
    assert "block/inner/kernel/gradients" in tags
    rows = {tag.removesuffix("/activations") for tag in tags if tag.endswith("/activations")}
    assert rows == {"block/inner", "block", "middle"}
