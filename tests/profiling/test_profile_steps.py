"""`profile_steps` in a real `fit`, with the backend's real profiler."""

import contextlib
import json
import shutil
import threading

import fsspec
import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from kerasdebug.errors import KerasDebugWarning
from kerasdebug.events.findings import open_all
from tests import zoo
from tests.summaries.reading import Logged
from tests.support import BACKEND, Block, chain, normal, only_on
from tests.training import fitting

pytestmark = pytest.mark.every_backend
profiled = only_on("tensorflow", "jax")
thorough_on_jax = pytest.mark.thorough if BACKEND == "jax" else lambda test: test

X, Y = normal(24, 7), normal(24, 3)


def small(**options):
    model = chain(X, layers.Dense(3, name="only"))
    model.compile("sgd", "mse", **options)
    return model


def fit(model, log_dir, steps, *others, x=X, y=Y, batch_size=4, every_steps=None, **options):
    callback = kd.SummaryCallback(log_dir, profile_steps=steps, every_steps=every_steps)
    model.fit(x, y, batch_size, verbose=0, shuffle=False, callbacks=[callback, *others], **options)


def times(log_dir):
    (run,) = open_all(log_dir)[1]
    assert not run.problems
    return run.times


def traces(log_dir):
    return list(log_dir.glob("summaries/plugins/profile/*/*"))


@contextlib.contextmanager
def users_own_trace(folder):
    """Starting raises if a profiler is on, and stopping if none is."""
    if BACKEND == "jax":
        from jax.profiler import start_trace as start
        from jax.profiler import stop_trace as stop
    else:
        import tensorflow as tf

        start, stop = tf.profiler.experimental.start, tf.profiler.experimental.stop
    start(str(folder))
    yield
    stop()


def assert_profiler_is_off(tmp_path):
    with users_own_trace(tmp_path / "own"):
        pass
    assert list((tmp_path / "own").rglob("*.xplane.pb"))


@pytest.mark.parametrize("steps", [5, (3,), (4, 2), (-1, 2), (1.5, 2), "2,4", (None, 3), (True, 2)])
def test_bad_steps_raise_at_once(steps):
    with pytest.raises(kd.UsageError, match=r"profile_steps=.* such as \(10, 20\)"):
        kd.SummaryCallback(profile_steps=steps)


@only_on("torch")
def test_torch_is_said_not_to_be_supported():
    with pytest.raises(kd.UsageError, match="not supported on the torch backend"):
        kd.SummaryCallback(profile_steps=(2, 4))


def times_of_light_and_heavy_layers(log_dir):
    x = normal(1024, 96)
    shared = layers.Dense(96, name="dense")
    heavy = keras.Sequential([layers.Dense(9600, name="dense_1"), layers.Dense(1)], name="tower")
    block = Block(layers.Dense(96, name="dense"), name="block")
    model = chain(x, shared, layers.Dense(96, name="dense_1"), shared, block, heavy)
    model.compile("sgd", "mse")
    fit(model, log_dir, (1, 3), x=x, y=x[:, :1], batch_size=256)
    return times(log_dir)


@profiled
@pytest.mark.thorough  # It compares measured times, so it needs a machine that is not overloaded.
def test_a_layer_with_100_times_the_arithmetic_takes_the_time(tmp_path):
    found = times_of_light_and_heavy_layers(tmp_path)
    for phase in (found.forward, found.backward):
        light = [phase[name] for name in ("dense", "dense_1", "block/dense")]
        # The least of them, since a busy machine can hold up any one.
        assert phase["tower/dense_1"] > 10 * min(light) > 0


@profiled
def test_nested_and_shared_layers_with_equal_names_each_get_a_time(tmp_path, capsys):
    found = times_of_light_and_heavy_layers(tmp_path)
    assert (found.first_step, found.last_step, found.note) == (1, 3, "")
    for phase in (found.forward, found.backward):
        assert all(phase[name] > 0 for name in ("dense", "dense_1", "block/dense", "tower/dense_1"))
    if BACKEND == "jax":
        assert found.merged == {"dense#2": "dense"}
    else:
        assert found.forward["dense#2"] > 0
    assert "steps 1 to 3 are in the Profile tab. The slowest layer is" in capsys.readouterr().out


@profiled
@pytest.mark.thorough
def test_a_convolution_keeps_its_time_when_xla_fuses_and_rewrites_it(tmp_path):
    x = normal(24, 16, 16, 3)
    stack = layers.Conv2D(32, 1, name="stem"), layers.Conv2D(32, 7, padding="same", name="big")
    model = chain(x, *stack, layers.GlobalAveragePooling2D(name="pool"), layers.Dense(1))
    model.compile("adam", "mse", jit_compile=True)
    fit(model, tmp_path, (1, 2), x=x, y=Y[:, :1], batch_size=8)
    found = times(tmp_path)
    assert found.forward["big"] > found.forward.get("pool", 0)
    assert found.backward["big"] > 2 * found.unnamed


@only_on("tensorflow")
def test_the_times_are_those_of_the_profile_tab_without_our_work_or_validation(tmp_path):
    convert = pytest.importorskip("xprof.convert.raw_to_tool_data")
    diff = kd.DiffCallback(tmp_path, target="float64", every_steps=1, gradients=False)
    options = {"batch_size": 8, "epochs": 2, "every_steps": 1, "validation_data": (X[:8], Y[:8])}
    fit(small(), tmp_path, (2, 4), diff, **options)
    assert list(Logged(tmp_path / "summaries")["only/sparsity"]) == [0, 1, 5]
    assert kd.read(tmp_path)[0].steps == [0, 1, 5, 6]

    copy = shutil.copy(*traces(tmp_path), tmp_path)
    table = json.loads(convert.xspace_to_tool_data([copy], "framework_op_stats", {})[0])[0]
    rows = [[cell["v"] for cell in row["c"]][3:6] for row in table["rows"]]
    ours = [row for row in rows if "/only" in row[0]]
    backward = [row for row in ours if row[0].startswith("gradient_tape")]
    assert {count for _, count, _ in backward} == {3}
    assert {row[1] for row in ours if row not in backward} == {3 + 1}
    found, microseconds = times(tmp_path), sum(row[2] for row in backward)
    assert found.backward["only"] == pytest.approx(microseconds / 3e6, rel=0.01)
    assert found.forward["only"] < (sum(row[2] for row in ours) - microseconds) / 3e6 * 0.9999


@profiled
@thorough_on_jax
def test_training_is_bit_identical(tmp_path):
    callback = kd.SummaryCallback(tmp_path, profile_steps=(0, 4), every_steps=2)
    assert fitting.fit([callback]) == fitting.fit([])
    assert (times(tmp_path).first_step, times(tmp_path).last_step) == (1, 4)
    assert list(Logged(tmp_path / "summaries")["loss/total_raw"])[:2] == [0, 5]


@profiled
@pytest.mark.thorough
def test_groups_are_recorded_whole_and_the_trace_ends_with_training(tmp_path):
    fit(small(steps_per_execution=4), tmp_path, (5, 1000), epochs=2)
    assert (times(tmp_path).first_step, times(tmp_path).last_step) == (4, 11)
    assert_profiler_is_off(tmp_path)


@profiled
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.thorough
def test_data_that_runs_out_in_the_window_is_no_failure(tmp_path):
    fit(small(), tmp_path, (2, 9), x=((X, Y) for _ in range(4)), y=None, batch_size=None)
    assert (times(tmp_path).first_step, times(tmp_path).last_step) == (2, 3)


@profiled
@pytest.mark.thorough
def test_a_window_that_is_never_reached_is_mentioned(tmp_path, capsys):
    fit(small(), tmp_path, (50, 60))
    assert "no trace was recorded: profile_steps=(50, 60)" in capsys.readouterr().out
    assert (times(tmp_path), traces(tmp_path)) == (None, [])


@profiled
@thorough_on_jax
def test_eager_steps_are_said_to_have_no_layer_names(tmp_path, capsys):
    fit(small(run_eagerly=True), tmp_path, (2, 2))
    found = times(tmp_path)
    assert (found.forward, found.backward) == ({}, {})
    assert "eager operations carry no layer's name" in found.note
    assert capsys.readouterr().out.count(found.note) == 1


@profiled
@thorough_on_jax
def test_a_profiler_that_is_already_running_is_left_alone(tmp_path):
    with users_own_trace(tmp_path / "own"), pytest.warns(KerasDebugWarning) as warned:
        fit(small(), tmp_path, (2, 3), every_steps=1)
    (warning,) = (x for x in warned if x.category is KerasDebugWarning)
    assert "No trace is recorded from step 2" in str(warning.message)
    assert list(Logged(tmp_path / "summaries")["only/sparsity"]) == [0, 1, 2, 3, 4, 5]


@profiled
@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", pytest.param("on_test_begin", marks=pytest.mark.thorough)]
)
def test_an_exception_leaves_the_profiler_off_and_keeps_the_trace(hook, tmp_path):
    class Interrupts(keras.callbacks.Callback):
        def interrupt(self, batch=None, logs=None):
            if hook == "on_test_begin" or batch == 3:
                raise KeyboardInterrupt

    setattr(Interrupts, hook, Interrupts.interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(small(), tmp_path, (2, 99), Interrupts(), validation_data=(X, Y))
    if hook == "on_test_begin":
        wait_until_the_exit_is_noticed()
    assert len(traces(tmp_path)) == 1
    assert_profiler_is_off(tmp_path)


def wait_until_the_exit_is_noticed():
    for thread in threading.enumerate():
        if thread.name == "kerasdebug-profile":
            thread.join(600)


@profiled
def test_an_error_in_fits_own_code_leaves_the_profiler_off_while_its_traceback_lives(tmp_path):
    """No code of ours is on the stack, and a notebook keeps the traceback as `raised` does."""
    with pytest.raises(ValueError, match="cardinality") as raised:
        fit(small(), tmp_path, (2, 99), validation_data=(X, Y[:5]))
    assert not any(entry.path.match("kerasdebug/callbacks/*") for entry in raised.traceback)
    wait_until_the_exit_is_noticed()
    assert len(traces(tmp_path)) == 1
    assert_profiler_is_off(tmp_path)


@profiled
@pytest.mark.thorough
def test_a_nan_ends_the_trace_before_it_is_looked_into(tmp_path):
    x = X.copy()
    x[13, 2] = np.nan
    fit(small(), tmp_path, (1, 5), x=x)
    assert (times(tmp_path).first_step, times(tmp_path).last_step) == (1, 2)
    assert [(found.kind[:3], found.step) for found in kd.findings(tmp_path)] == [("nan", 3)]


@only_on("tensorflow")
@pytest.mark.thorough
def test_a_remote_log_directory_gets_the_trace_and_the_times(tmp_path):
    url = f"memory://{tmp_path.name}/logs"
    fit(small(), url, (2, 3))
    assert times(url).forward["only"] > 0
    assert fsspec.filesystem("memory").glob(f"{url}/summaries/plugins/profile/*/*.xplane.pb")


@profiled
@pytest.mark.thorough
def test_the_rows_of_a_custom_step_are_found(tmp_path):
    fitting.fit([kd.SummaryCallback(tmp_path, profile_steps=(1, 3))], zoo.custom_step)
    assert {"encoder/code", "decoder/out"} <= times(tmp_path).backward.keys()


@profiled
@pytest.mark.thorough
def test_data_that_raises_in_the_window_leaves_the_profiler_off(tmp_path):
    def batches():
        yield from [(X, Y)] * 12
        raise OSError("the disk is gone")

    with pytest.raises(Exception, match="the disk is gone"):
        fit(small(), tmp_path, (1, 99), x=batches(), y=None, batch_size=None)
    assert len(traces(tmp_path)) == 1
    assert_profiler_is_off(tmp_path)
