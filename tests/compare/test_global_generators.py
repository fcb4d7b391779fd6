"""Layers that draw from the global generators of NumPy and Python."""

import pickle
import random
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from kerasdebug.capture.backend import load_backend
from kerasdebug.capture.calls import ROOT, Plan, Slot
from kerasdebug.capture.entries import subject_of_input
from kerasdebug.capture.generators import copied_generators
from kerasdebug.targets.local import LocalTarget, Setup
from tests import zoo
from tests.summaries.reading import Logged
from tests.support import BACKEND, TRACED, chain, names, normal, only_on, to_numpy
from tests.training.fitting import fit

pytestmark = pytest.mark.every_backend
X = normal(16, 6)
DRAWS = {
    "normal": lambda: np.random.normal(2, 0.5, 6),
    "gamma": lambda: np.random.gamma(2.0, size=6),
    "ranf": lambda: 1 + np.random.ranf(6),
    "seeded": lambda: np.random.seed(3) or 1 + np.random.rand(6),
    "randint": lambda: [random.randint(1, 99) for _ in range(6)],
    "expovariate": lambda: [random.expovariate(1) for _ in range(6)],
}


class Noise(layers.Layer):
    """Multiplies by random numbers, and by `gain` too where it runs in 16 bits."""

    def __init__(self, draw=DRAWS["normal"], gain=1, **options):
        super().__init__(**options)
        self.draw, self.gain = draw, gain

    def call(self, x):
        gain = 1 if self.compute_dtype == "float32" else self.gain
        return x * ops.cast(gain * np.float32(self.draw()), self.compute_dtype)

    def compute_output_shape(self, shape):
        return shape


def noisy(**options):
    return chain(
        X, Noise(name="first"), layers.Dense(6), Noise(name="noise", **options), layers.Dense(2)
    )


def states():
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))


@pytest.mark.parametrize("draw", DRAWS)
def test_the_layer_is_checked_and_the_generators_are_left_as_they_were(draw):
    model = noisy(draw=DRAWS[draw])
    before = states()
    kd.compare(model, X, "mixed_float16", gradients=True).assert_ok(strict=True)
    assert states() == before


@pytest.mark.parametrize("module", [np.random, random])
def test_every_function_of_a_generator_is_served_from_the_copy(module):
    kind = np.random.RandomState if module is np.random else random.Random
    functions = {x: getattr(module, x) for x in dir(kind) if x[0] != "_" and x in module.__all__}
    assert len(functions) > 20
    with copied_generators():
        assert not [name for name, real in functions.items() if getattr(module, name) is real]


@pytest.mark.parametrize("gain", [3, 1.05])
def test_a_layer_that_is_off_on_the_target_is_at_fault(gain):
    report = kd.compare(noisy(gain=gain), X, "mixed_float16")
    assert names(report.faults) == ["noise"]
    assert report.output.carried_error == pytest.approx(gain - 1, rel=0.05)


def test_each_row_and_each_seed_has_other_numbers_compiled_too():
    backend, x = load_backend(), np.ones((1, 6), "float32")
    inputs = keras.Input((6,))
    model = keras.Model(inputs, [Noise()(inputs), Noise()(inputs)])
    eager, traced = (
        LocalTarget(backend, model, Setup("cpu:0", e, None)) for e in ("eager", TRACED)
    )

    def outputs(side, seed):
        subject = replace(subject_of_input(backend, model, x, False, {}), draw_seed=seed)
        values = side.run(subject, Plan()).values
        return [to_numpy(values[Slot(ROOT, "out", at)]).tobytes() for at in (0, 1)]

    drawn = [outputs(eager, seed) for seed in (0, 1)]
    assert len({*drawn[0], *drawn[1]}) == 4
    assert [outputs(traced, seed) for seed in (0, 1)] == drawn


def test_a_second_model_with_other_names_gets_the_same_numbers():
    def build(prefix, scale):
        noise = Noise(lambda: scale * DRAWS["normal"](), name=f"{prefix}_noise")
        return chain(X, Noise(name=f"{prefix}_first"), layers.Dense(6), noise)

    kd.compare(build("a", 1), X, build("b", 1)).assert_ok(strict=True)
    assert names(kd.compare(build("a", 1), X, build("b", 3)).faults) == ["a_noise"]


def test_a_second_model_that_draws_in_another_way_is_unchecked():
    other = noisy(draw=lambda: 2 + 0.5 * np.random.uniform(-1.7, 1.7, 6))
    report = kd.compare(noisy(), X, other)
    assert (names(report.faults), names(report.unchecked)) == ([], ["noise"])


def test_sublayers_that_have_no_counterpart_cannot_share_their_numbers():
    class Block(layers.Layer):
        def __init__(self, *stack):
            super().__init__(name="block")
            self.stack = list(stack)

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return x

    first = chain(X, Block(Noise(name="a")), layers.Dense(2))
    second = chain(X, Block(Noise(name="b"), layers.Identity()), layers.Dense(2))
    assert not kd.compare(first, X, second).faults


@only_on("tensorflow", "jax")
def test_draws_in_a_compiled_loop_are_unchecked():
    class Loop(Noise):
        def call(self, x):
            return ops.fori_loop(0, 3, lambda _, value: Noise.call(self, value), x)

    report = kd.compare(chain(X, Loop(name="loop"), layers.Dense(2)), X, TRACED)
    assert not report.faults


@only_on("tensorflow")
def test_draws_that_a_graph_makes_as_it_runs_are_unchecked():
    import tensorflow as tf

    class Callback(Noise):
        def call(self, x):
            return x * tf.numpy_function(lambda: np.float32(self.draw()), [], tf.float32)

    report = kd.compare(chain(X, Callback(name="callback"), layers.Dense(2)), X, "graph")
    assert (names(report.faults), names(report.unchecked)) == ([], ["callback"])


@only_on("tensorflow")
def test_a_file_has_draws_of_its_own_and_an_export_has_ours(tmp_path):
    model = noisy()
    model(X)
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    report = kd.compare(model, X, tmp_path / "model.onnx")
    assert not report.faults
    assert "noise" in names(report.unchecked)
    assert not kd.compare(model, X, "onnx").faults


@pytest.mark.slow
def test_another_backend_gets_the_same_numbers():
    def draw():
        return DRAWS["normal"]() * (1 if keras.backend.backend() == BACKEND else 3)

    report = kd.compare(noisy(draw=draw), X, "jax" if BACKEND == "torch" else "torch")
    assert (names(report.faults), names(report.unchecked)) == (["noise"], [])


def test_training_is_unchanged_and_summaries_see_the_real_draws(tmp_path):
    def build():
        return noisy(draw=lambda: DRAWS["gamma"]() * random.randint(1, 3)), X, zoo.Y[:16], "mse"

    def whole(x, y):
        return {"x": x, "y": y, "batch_size": 16, "shuffle": False}

    callbacks = [
        kd.DiffCallback(tmp_path, target="mixed_bfloat16", every_steps=1),
        kd.SummaryCallback(tmp_path, every_steps=1),
    ]
    watched = fit(callbacks, build, whole, run_eagerly=True)
    assert watched == fit([], build, whole, run_eagerly=True)
    logged = Logged(tmp_path / "summaries")["loss/total_raw"]
    assert [logged[0], logged[1]] == pytest.approx(watched["history"]["loss"])


def test_a_layer_that_is_made_in_a_dry_run_takes_the_seed_that_training_would_give_it():
    def new_seed():
        return to_numpy(keras.random.SeedGenerator().state)[0], states()

    random.seed(0)
    expected = new_seed()
    random.seed(0)
    with copied_generators(gives_real_seeds=True):
        seed, _ = new_seed()
    assert (seed, states()) == expected
