"""`.source` is the line at which a faulty row goes wrong, and else the start of its function.

In this file, the line that a test expects ends in a comment that names it.
"""

import inspect
import linecache
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from benchmarks.source_lines import FAULTS, OTHER_BACKEND, one_worker, plant
from kerasdebug.checker.source.passes import StatementPasses
from tests.support import BACKEND, chain, normal, only_on, row, to_numpy

X, Y = normal(16, 8), normal(16, 2, seed=2)


def line(name):
    lines = enumerate(Path(__file__).read_text("utf-8").splitlines(), 1)
    (number,) = (at for at, text in lines if text.endswith(f"  # {name}"))
    return f"test_source.py:{number}"


def fault_of(layer, target="mixed_float16", x=X, **options):
    report = kd.compare(chain(x, layer), x, target=target, **options)
    assert layer.name in [fault.name for fault in report.faults]
    return row(report, layer.name)


def is_half(x):
    return "float16" in str(x.dtype)


def assert_planted_line_is_found(folder, kind, variant, target):
    planted = plant(folder, FAULTS[kind][variant], target, seed=10 * len(kind) + variant)
    report = kd.compare(planted.model, planted.x, target=target, gradients=kind == "gradient")
    found = row(report, "long")
    assert (found.source, found.phase == "backward") == (planted.line, kind == "gradient")
    assert found.source_code.endswith("# here")


@pytest.fixture(scope="module")
def worker():
    with one_worker():
        yield


@pytest.mark.parametrize(
    ("kind", "variant", "target"),
    [
        pytest.param("overflow", 1, "mixed_float16", marks=pytest.mark.every_backend),
        pytest.param("precision", 0, "mixed_float16", marks=pytest.mark.every_backend),
        ("precision", 1, "mixed_bfloat16"),
        ("wrong", 2, "mixed_bfloat16"),
        ("gradient", 0, "mixed_float16"),
    ],
)
def test_a_fault_among_30_operations_is_found(tmp_path, kind, variant, target):
    assert_planted_line_is_found(tmp_path, kind, variant, target)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "variant"), [("wrong", 1), ("gradient", 2)])
def test_a_line_that_only_another_backend_runs_is_found(tmp_path, worker, kind, variant):
    assert_planted_line_is_found(tmp_path, kind, variant, OTHER_BACKEND)


@pytest.mark.thorough
@pytest.mark.parametrize("variant", range(3))
@pytest.mark.parametrize(
    ("kind", "target"),
    [
        *((kind, "mixed_float16") for kind in FAULTS),
        *((kind, "compiled+mixed_float16") for kind in ("wrong", "gradient")),
        *((kind, x) for kind in ("wrong", "gradient") for x in ("mixed_bfloat16", OTHER_BACKEND)),
    ],
)
@pytest.mark.every_backend
def test_every_planted_fault_is_found(tmp_path, worker, kind, variant, target):
    assert_planted_line_is_found(tmp_path, kind, variant, target)


class Overflows(layers.Layer):
    def call(self, x):  # overflowing call
        x = ops.tanh(x)
        large = ops.square(x * 400)
        return x + 1e-5 * large

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.slow
@pytest.mark.every_backend
def test_a_compiled_target_is_watched_too():
    assert fault_of(TwoFaults(), "compiled+mixed_float16").source == line("first of two")


class FusedAway(layers.Layer):
    def call(self, x):
        large = ops.square(x * 400)
        x = x + large / 6e4
        return x * (1.5 if is_half(x) else 1.0)  # after fusing


@pytest.mark.thorough
@pytest.mark.every_backend
@only_on("torch")
def test_an_overflow_that_the_compiler_fuses_away_is_not_blamed():
    found = fault_of(FusedAway(), "compiled+mixed_float16")
    assert (found.verdict, found.source) == ("precision", line("after fusing"))


@only_on("tensorflow")
def test_a_line_that_only_a_graph_gets_wrong():
    import tensorflow as tf

    class Raw(layers.Layer):
        def call(self, x):
            x = tf.nn.relu(x)
            x = tf.roll(x, 1 if tf.executing_eagerly() else 2, axis=1)  # raw
            return tf.tanh(x)

    assert fault_of(Raw(), "graph").source == line("raw")


def normalized(x, *, axis=-1):
    squares = ops.sum(ops.square(x), axis, keepdims=True)  # helper
    return x * ops.rsqrt(squares)


class CallsHelpers(layers.Dense):
    def call(self, x):
        return self._scaled(super().call(x)) + 1

    def _scaled(self, x):
        return normalized(x * 500)


def test_the_users_helpers_are_followed():
    assert fault_of(CallsHelpers(8)).source == line("helper")


class Grows(layers.Layer):
    def build(self, shape):
        self.inner = layers.Dense(8)
        self.inner.build(shape)

    def call(self, x):
        parts = [self.inner(x * 2)]
        for _ in range(4):
            self.last = parts[-1] + 1
            parts.append(  # loop
                self.last * 30,
            )
        x *= 2
        return x + 1e-6 * sum(parts)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.every_backend
def test_loops_lists_attributes_and_sublayers():
    assert fault_of(Grows()).source == line("loop")


class HarmlessFirst(layers.Layer):
    def call(self, x):
        masked = x - 1e4 * (100 * ops.cast(x > 1, x.dtype))
        vanishing = ops.exp(-30 - x * x)
        x = ops.softmax(masked) + vanishing
        x = x * (1.1 if is_half(x) else 1.0)  # harmful
        return (x - 0.1) * 5


@pytest.mark.every_backend
def test_an_infinity_or_an_underflow_that_does_no_harm_is_passed_over():
    assert fault_of(HarmlessFirst()).source == line("harmful")


class TwoFaults(layers.Layer):
    def call(self, x):
        x = x * (1.1 if is_half(x) else 1.0)  # first of two
        return x * (3.0 if is_half(x) else 1.0)


def test_the_first_of_two_faults_is_named():
    assert fault_of(TwoFaults()).source == line("first of two")


class FrozenWeight(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        x = ops.tanh(x)
        x = x * (ops.stop_gradient(self.gain) if is_half(x) else self.gain)  # weight
        return ops.sin(x) + self.gain


class SteepRoot(layers.Layer):
    def call(self, x):
        small = x * x * 1e-4 + 1e-4
        large = ops.rsqrt(small)  # slope
        return large * 0.01


@pytest.mark.parametrize(("layer", "name"), [(FrozenWeight, "weight"), (SteepRoot, "slope")])
@pytest.mark.every_backend
def test_a_weights_gradient_and_one_that_overflows(layer, name):
    found = fault_of(layer(), gradients=True)
    assert (found.phase, found.source) == ("backward", line(name))


class TwoBranches(layers.Layer):
    def call(self, x):  # two branches
        if is_half(x):
            x = x + 1
            x = ops.tanh(x)
        return x * 2


class ThroughNumPy(layers.Layer):
    def call(self, x):  # through NumPy
        mean = float(to_numpy(x).mean()) + is_half(x)
        return x - mean

    def compute_output_shape(self, shape):
        return shape


class Shrinks(layers.Layer):
    def call(self, x):  # large input
        return x * 1e-3


@pytest.mark.parametrize(
    ("layer", "scale", "name"),
    [
        (TwoBranches, 1, "two branches"),
        (ThroughNumPy, 1, "through NumPy"),
        (Shrinks, 1e5, "large input"),
    ],
)
def test_where_no_one_line_can_be_blamed_it_is_the_call(layer, scale, name):
    model = keras.Sequential([layer()], name="model")
    model.build(X.shape)
    (found,) = kd.compare(model, X * scale, target="mixed_float16", gradients=False).faults
    assert found.source == line(name)


def test_a_file_that_was_edited_since_gives_no_line_of_its_new_text(tmp_path):
    text = "import keras\nclass Old(keras.Layer):\n  def call(self, x):\n    return x * 9e4\n"
    (path := tmp_path / "old.py").write_text(text, "utf-8")
    layer = runpy.run_path(str(path))["Old"]()
    assert fault_of(layer).source == "old.py:4"
    path.write_text(text.replace("    return", "    # New.\n    return"), "utf-8")
    linecache.checkcache(str(path))
    assert fault_of(layer).source == "old.py:3"


def squared(x):
    x = x * 300
    return x * x * 1e-4  # function


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (layers.Lambda, [squared]),
        (layers.Lambda, [lambda x: squared(x) + 1]),
        (layers.Activation, [squared]),
        (layers.Dense, [8, squared]),
    ],
)
def test_a_function_that_a_stock_layer_is_given(kind, arguments):
    assert fault_of(kind(*arguments)).source == line("function")


def test_a_stock_layer_gives_its_call_in_keras():
    found = fault_of(layers.UnitNormalization(), x=X * 300)
    start = inspect.getsourcelines(layers.UnitNormalization.call)[1]
    file = "keras/src/layers/normalization/unit_normalization.py"
    assert (found.source, found.source_code) == (f"{file}:{start}", "")


class Cell(layers.SimpleRNNCell):
    def call(self, x, states, training=False):
        return super().call(ops.square(x * 300) / 9e4, states)  # cell


@pytest.mark.every_backend
def test_a_recurrent_layer_points_into_its_cell():
    """Only torch runs the time steps in a Python loop, in which each statement can be seen."""
    found = fault_of(layers.RNN(Cell(3)), x=normal(4, 3, 8))
    call = f"test_source.py:{inspect.getsourcelines(Cell.call)[1]}"
    assert found.source == (line("cell") if BACKEND == "torch" else call)


class Remembers(layers.Layer):
    def call(self, x):
        self.last = x  # While Keras builds the model, this tensor has no values.
        return ops.square(x * 300) / 9e4  # remembers


@pytest.mark.every_backend
def test_a_layer_may_hold_a_tensor_from_when_it_was_built():
    assert fault_of(Remembers()).source == line("remembers")


def wide_loss(y, predictions):
    error = predictions - ops.cast(y, predictions.dtype)
    large = ops.square(ops.cast(error, "float16" if is_other() else "float32") * 500)  # loss
    return ops.mean(ops.cast(large, "float32"), axis=-1)


def is_other():
    return keras.backend.backend() != BACKEND


class Total(keras.metrics.Sum):
    def update_state(self, y, predictions, sample_weight=None):
        error = ops.abs(predictions - y)
        error = error * (2.0 if is_other() else 1.0)  # metric
        super().update_state(error)


class Halved(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        step = gradient * learning_rate
        self.assign_sub(variable, step * (0.5 if is_other() else 1.0))  # update


class Penalty(keras.Regularizer):
    def __call__(self, weight):
        squares = weight * weight
        return ops.sum(squares) * (2.0 if is_other() else 1.0)  # regularizer


@pytest.mark.slow
def test_the_rest_of_the_step_names_the_users_code(worker):
    inputs = keras.Input((8,))
    first = layers.Dense(2, kernel_regularizer=Penalty(), use_bias=False, name="a")(inputs)
    model = keras.Model(inputs, {"a": first, "b": layers.Dense(2, name="b")(inputs)})
    metrics = {"a": ["mae", Total(name="total")]}
    model.compile(Halved(0.1), {"a": "mse", "b": wide_loss}, metrics=metrics)
    report = kd.compare(model, X, y={"a": Y, "b": Y}, target=OTHER_BACKEND)
    expected = {("loss", line(x)) for x in ("loss", "regularizer")}
    expected |= {(x, line(x)) for x in ("metric", "update")}
    assert {(fault.part, fault.source) for fault in report.faults} == expected


@pytest.mark.slow
def test_without_a_line_each_part_of_the_step_names_its_function(worker, monkeypatch):
    monkeypatch.setattr(StatementPasses, "__init__", None)
    inputs = keras.Input((8,))
    model = keras.Model(inputs, {name: layers.Dense(2, name=name)(inputs) for name in "ab"})
    metrics = {"a": ["mae", Total(name="total")]}
    model.compile(Halved(0.1), {"a": "mse", "b": wide_loss}, metrics=metrics)
    report = kd.compare(model, X, y={"a": Y, "b": Y}, target=OTHER_BACKEND)
    functions = {"loss": wide_loss, "metric": Total.update_state, "update": Halved.update_step}
    assert {(fault.part, fault.source) for fault in report.faults} == {
        (part, f"test_source.py:{inspect.getsourcelines(x)[1]}") for part, x in functions.items()
    }


@pytest.mark.slow
def test_another_backend_is_sent_the_text_of_a_notebooks_cell(worker, monkeypatch):
    cell = (
        "class Cell(keras.Layer):\n    def call(self, x):\n        x = x + 1\n"
        f"        return x * (1 if keras.backend.backend() == {BACKEND!r} else 2)\n"
    )
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(True), ""))
    names = {"keras": keras, "__name__": "__main__"}
    exec(compile(cell, "<cell 1>", "exec"), names)
    assert fault_of(names["Cell"](), OTHER_BACKEND).source == "<cell 1>:4"


def test_a_search_that_runs_out_of_memory_keeps_the_verdict(monkeypatch):
    def exhausted(self, feeds):
        raise MemoryError

    monkeypatch.setattr(StatementPasses, "on_reference", exhausted)
    found = fault_of(Overflows())
    assert (found.verdict, found.source) == ("nonfinite", line("overflowing call"))


class Noisy(layers.Layer):
    def build(self, shape):
        self.seeds = keras.random.SeedGenerator(1)
        self.mean = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        x = x + keras.random.normal(ops.shape(x), seed=self.seeds, dtype=x.dtype)
        self.mean.assign(ops.mean(x) + np.random.rand())
        return ops.square(x * 300) * 1e-4  # noisy

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.every_backend
def test_the_search_leaves_weights_seeds_code_and_a_debugger_alone():
    model = chain(X, Noisy())

    def state():
        values = [to_numpy(x).tolist() for x in model.variables]
        return values, np.random.get_state()[1].tolist(), id(Noisy.call.__code__), sys.gettrace()

    before = state()
    assert kd.compare(model, X, target="mixed_float16").culprit.source == line("noisy")
    assert state() == before
