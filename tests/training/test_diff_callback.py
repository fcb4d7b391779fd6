"""What `DiffCallback` checks, when, and what it says."""

import errno
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from tests import zoo
from tests.support import BACKEND, ROOT, OverflowsInFloat16, Scaled, chain, names, normal, only_on
from tests.training.fitting import compiled

pytestmark = pytest.mark.every_backend

HALF = "eager+mixed_float16"


def steps_in(log_dir):
    return [list(timeline.steps) for timeline in kd.read(log_dir)]


def fit(model, x, y, callback, **options):
    defaults = {"batch_size": 10, "verbose": 0, "shuffle": False}
    return model.fit(x, y, callbacks=[callback], **{**defaults, **options})


def one_long_vector():
    """Example 25 alone is too long to be normalized in float16."""
    x = normal(40, 6)
    x[25] *= 1000
    model = chain(x, layers.UnitNormalization(name="norm"), layers.Dense(2, name="head"))
    model.compile("sgd", "mse")
    return model, x, normal(40, 2)


def test_the_fault_is_found_at_the_step_that_meets_it(tmp_path):
    fit(*one_long_vector(), kd.DiffCallback(tmp_path, target=HALF, every_steps=1))
    (timeline,) = kd.read(tmp_path)
    assert timeline.first_fault_step == 2
    assert [names(timeline.report(step).faults) for step in range(5)] == [[], [], ["norm"], [], []]


def test_the_live_batch_and_weights_are_what_is_checked(tmp_path):
    x, y = normal(20, 6), normal(20, 2)
    model = chain(x, layers.Dense(2))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    seen = []

    class Weights(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            seen.append(self.model.get_weights())

    callbacks = [kd.DiffCallback(tmp_path, target=HALF, every_steps=1), Weights()]
    model.fit(x, y, batch_size=10, shuffle=False, verbose=0, callbacks=callbacks)
    (timeline,) = kd.read(tmp_path)
    moments = zip([*seen, model.get_weights()], [x[:10], x[10:], x[10:]], strict=True)
    for step, ((kernel, bias), batch) in enumerate(moments):
        stored = timeline.report(step).values(0)
        expected = batch[stored.example] @ kernel + bias
        np.testing.assert_allclose(stored.reference[0], expected, rtol=1e-4, atol=1e-5)


def test_stop_on_fault_ends_training(tmp_path):
    fit(
        *one_long_vector(),
        kd.DiffCallback(tmp_path, target=HALF, every_steps=1, stop_on_fault=True),
    )
    assert steps_in(tmp_path) == [[0, 1, 2, 3]]


def test_fixed_data_and_max_examples_choose_what_is_checked(tmp_path):
    model, x, y = one_long_vector()
    for name, data in {"x": x[20:30], "pair": (x[20:30], y[20:30])}.items():
        fit(model, x[:10], y[:10], kd.DiffCallback(tmp_path / name, target=HALF, data=data))
        assert kd.read(tmp_path / name)[0].first_fault_step is not None
    fit(model, x, y, kd.DiffCallback(tmp_path / "few", target=HALF, every_steps=1, max_examples=4))
    (timeline,) = kd.read(tmp_path / "few")
    assert timeline.first_fault_step is None
    assert timeline.report(timeline.steps[0]).layers[0].shape == (4, 6)


def test_each_target_has_a_timeline(tmp_path, capsys):
    targets = [HALF, "eager+mixed_bfloat16"]
    fit(*one_long_vector(), kd.DiffCallback(tmp_path, target=targets, every_steps=2))
    found = {str(timeline.target): timeline.first_fault_step for timeline in kd.read(tmp_path)}
    assert found == {f"{BACKEND}+cpu+{targets[0]}": 2, f"{BACKEND}+cpu+{targets[1]}": None}
    assert f"{targets[1]}: no fault in 2 layers over 3 checks" in capsys.readouterr().out


@pytest.mark.parametrize("side", ["target", "reference"])
def test_a_second_model_follows_the_training_weights(side, tmp_path):
    x = normal(20, 6)
    model, other = (
        chain(x, layers.Dense(4), layers.Dropout(0.2), Scaled(factor, name="s"), layers.Dense(2))
        for factor in (1.0, 1.01)
    )
    weights = other.get_weights()
    model.compile(keras.optimizers.SGD(0.1), "mse")
    fit(model, x, zoo.Y, kd.DiffCallback(tmp_path, every_steps=1, **{side: other}))
    (timeline,) = kd.read(tmp_path)
    assert [names(timeline.report(step).faults) for step in range(3)] == [["s"]] * 3
    assert all(map(np.array_equal, other.get_weights(), weights))


def test_a_bare_callback_checks_mixed_float16_when_training_is_the_reference(tmp_path, capsys):
    fit(*compiled(run_eagerly=True), kd.DiffCallback(tmp_path))
    assert "training is the reference itself" in capsys.readouterr().out
    assert str(kd.read(tmp_path)[0].target) == f"{BACKEND}+cpu+eager+mixed_float16"


def test_a_fault_in_a_precision_that_training_does_not_use_says_so(tmp_path):
    x = normal(8, 6)
    model = chain(x, layers.Dense(2), OverflowsInFloat16())
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(x, x[:, :2], verbose=0, callbacks=[kd.DiffCallback(tmp_path)])
    (finding,) = kd.findings(tmp_path)
    assert finding.message.endswith("float32: this is what mixed_float16 would do to it.")


@pytest.mark.parametrize("accumulation", [None, 3])
def test_a_second_fit_continues_the_count_of_batches(accumulation, tmp_path):
    optimizer = keras.optimizers.SGD(0.01, gradient_accumulation_steps=accumulation)
    model, x, y = compiled(optimizer=optimizer)
    callback = kd.DiffCallback(tmp_path / "logs", target=HALF, every_steps=1)
    fit(model, x, y, callback)
    fit(model, x, y, callback)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    fit(loaded, x, y, kd.DiffCallback(tmp_path / "logs", target=HALF, every_steps=1))
    assert steps_in(tmp_path / "logs") == [list(range(7))]


def test_steps_that_loss_scaling_skips_are_counted(tmp_path):
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**40)
    model, x, y = compiled(zoo.already_mixed, optimizer=scaled, auto_scale_loss=False)
    for _ in range(2):
        fit(model, x, y, kd.DiffCallback(tmp_path, target="eager", every_steps=1))
    assert int(scaled.inner_optimizer.iterations.numpy()) == 0
    assert steps_in(tmp_path) == [list(range(5))]


def test_initial_step_sets_the_first_number(tmp_path):
    fit(*compiled(), kd.DiffCallback(tmp_path, target=HALF, every_steps=1, initial_step=1000))
    assert steps_in(tmp_path) == [[1000, 1001, 1002]]


def test_a_restored_backup_continues_its_timeline(tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise RuntimeError("power cut")

    def train(*others):
        model, x, y = compiled()
        model.optimizer.build(model.trainable_variables)
        ours = kd.DiffCallback(tmp_path / "logs", target=HALF, every_steps=1)
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        model.fit(x, y, batch_size=10, epochs=3, verbose=0, callbacks=[ours, backup, *others])

    with pytest.raises(RuntimeError, match="power cut"):
        train(keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    train()
    assert steps_in(tmp_path / "logs") == [list(range(7))]


def test_a_setting_that_changes_in_training_is_no_fault(tmp_path):
    x, ramp = normal(20, 6), Scaled(1.0)
    model = chain(x, ramp, layers.Dense(2))
    model.compile("sgd", "mse")
    grow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(ramp, "factor", 2.0))
    ours = kd.DiffCallback(tmp_path, target="mixed_float16", every_steps=1)
    model.fit(x, zoo.Y, epochs=2, verbose=0, callbacks=[ours, grow])
    assert kd.read(tmp_path)[0].first_fault_step is None


@only_on("tensorflow", "jax")
def test_later_checks_trace_nothing(tmp_path):
    traces = []

    class Counting(layers.Layer):
        def call(self, x):
            traces.extend([1] if self.compute_dtype == "float16" else [])
            return x + 1

    x = normal(20, 6)
    model = chain(x, Counting(), layers.Dense(2))
    model.compile("sgd", "mse")
    counts = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: counts.append(len(traces))
    )
    ours = kd.DiffCallback(tmp_path, target="xla+mixed_float16", every_steps=1)
    model.fit(x, zoo.Y, batch_size=5, epochs=2, verbose=0, callbacks=[ours, note])
    assert counts[0] > 0
    assert {*counts, len(traces)} == {counts[0]}


def screen(text):
    """The lines that a terminal would show in the end."""
    plain = re.sub(r"\x1b\[\d*[mK]|\x08", "", text)
    return [line.split("\r")[-1] for line in plain.rstrip("\n").split("\n")]


def test_the_terminal_gets_three_lines_and_whole_progress_bars(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    callback = kd.DiffCallback("my logs", target=HALF, every_steps=1)
    fit(*one_long_vector(), callback, epochs=2, verbose=1)
    lines = screen(re.sub(r"took [\d.]+ s", "took N s", capsys.readouterr().out))
    assert [line for line in lines if "kerasdebug" in line] == [
        f"kerasdebug: checking {BACKEND}+cpu+{HALF} against {BACKEND}+cpu+eager+float32. "
        "To see it: tensorboard --logdir 'my logs'",
        "kerasdebug: step 2: norm overflows in float16: its squares add up to "
        f"{np.square(one_long_vector()[1][25], dtype=float).sum():,.0f}, past float16's 65,504; "
        "give this layer dtype='float32', and check that with keep_float32='norm'.",
        "kerasdebug: norm overflows in float16 from step 2 (9 checks). Checking took N s.",
    ]
    others = [line for line in lines if "kerasdebug" not in line]
    assert all(re.match(r"Epoch ./2$|[1-4]/4 ━+ .* loss: [\d.]+ *$", line) for line in others), (
        others
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "mixed_flaot16"}, "unknown word, 'mixed_flaot16'.*mixed_float16.*xla"),
        ({"target": "gpu:7"}, "no device 'gpu:7'.*cpu:0"),
        ({"target": "cpu+eager+float32"}, "are both"),
        ({"target": [HALF, "MIXED_float16+eager"]}, "twice"),
        ({"target": []}, "names no target"),
        ({"target": HALF, "data": normal(4, 5)}, r"data=.*\(4, 5\).*\(None, 6\)"),
        ({"target": HALF, "layers": "dens"}, "matches no layer.*dense"),
        ({"every_steps": 0}, "every_steps=0"),
        ({"every_steps": 1, "every_secs": 1}, "not both"),
        ({"every_secs": float("nan")}, "every_secs=nan"),
        ({"max_examples": 0.5}, "max_examples=0.5"),
        ({"tolerance": 0}, "tolerance=0"),
        ({"tensors": "5-2"}, "5-2"),
    ],
)
def test_a_bad_argument_raises_before_the_first_step(options, message, tmp_path):
    model, x, y = compiled()
    weights = model.get_weights()
    ended = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: pytest.fail("it trained")
    )
    with pytest.raises(kd.UsageError, match=message):
        model.fit(x, y, verbose=0, callbacks=[kd.DiffCallback(tmp_path, **options), ended])
    assert all(map(np.array_equal, model.get_weights(), weights))
    assert kd.read(tmp_path) == []


def test_an_unwritable_log_dir_raises(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(kd.UsageError, match="file"):
        fit(*compiled(), kd.DiffCallback(tmp_path / "file" / "logs"))


def test_data_that_the_model_does_not_take_is_left_to_keras(tmp_path):
    model, x, y = compiled()
    with pytest.raises((ValueError, RuntimeError)) as raised:
        fit(model, x[:, :5], y, kd.DiffCallback(tmp_path, target=HALF))
    assert not isinstance(raised.value, kd.UsageError)


def test_log_dir_may_be_a_path_with_a_tilde_spaces_and_any_script(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fit(*compiled(), kd.DiffCallback(Path("~/my runs/実験 שלום [é]"), target=HALF))
    assert steps_in(tmp_path / "my runs" / "実験 שלום [é]")[0][0] == 0


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on file sizes")
def test_a_full_disk_warns_once_and_training_goes_on(tmp_path, capsys):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def set_room(epoch, logs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]) if epoch in (1, 2) else before)

    model, x, y = compiled()
    ours = kd.DiffCallback(tmp_path, target=HALF, every_steps=1)
    disk = keras.callbacks.LambdaCallback(on_epoch_begin=set_room)
    try:
        with pytest.warns(kd.KerasDebugWarning) as caught:
            history = model.fit(x, y, batch_size=10, epochs=4, verbose=0, callbacks=[ours, disk])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    (warning,) = (str(w.message) for w in caught if w.category is kd.KerasDebugWarning)
    assert os.strerror(errno.EFBIG) in warning
    assert len(history.history["loss"]) == 4
    assert steps_in(tmp_path) == [[0, 1, 6, 7, 8]]
    assert "4 checks could not be stored" in capsys.readouterr().out


class RefusesFloat16(layers.Layer):
    def call(self, x):
        if self.compute_dtype == "float16":
            raise NotImplementedError("no float16 kernel")
        return x


def test_a_layer_that_raises_on_the_target_warns_once_and_the_rest_is_checked(tmp_path):
    x = normal(20, 6)
    stack = [RefusesFloat16(name="picky"), OverflowsInFloat16(name="planted"), layers.Dense(2)]
    model = chain(x, *stack)
    model.compile("sgd", "mse")
    with pytest.warns(kd.KerasDebugWarning, match="picky.*no float16 kernel") as caught:
        fit(model, x, zoo.Y, kd.DiffCallback(tmp_path, target="mixed_float16", every_steps=1))
    assert sum(w.category is kd.KerasDebugWarning for w in caught) == 1
    report = kd.read(tmp_path)[0].report(2)
    assert (names(report.unchecked), names(report.faults)) == (["picky"], ["planted"])


@only_on("tensorflow")
def test_a_target_that_cannot_compile_warns_once_and_is_no_pass(tmp_path, capsys):
    import tensorflow as tf

    x = normal(40, 6)
    in_python = layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)
    )
    model = chain(x, in_python, layers.Dense(2))
    model.compile("sgd", "mse")
    with pytest.warns(kd.KerasDebugWarning, match="The check at step 0 failed") as caught:
        fit(model, x, normal(40, 2), kd.DiffCallback(tmp_path, target="xla", every_steps=1))
    assert sum(w.category is kd.KerasDebugWarning for w in caught) == 1
    assert "nothing could be checked. 3 checks failed." in capsys.readouterr().out


@only_on("tensorflow")
@pytest.mark.slow
def test_after_kill_9_every_finished_check_is_readable(tmp_path):
    script = f"""
import keras, kerasdebug as kd
from tests.training.fitting import compiled
model, x, y = compiled()
tell = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch, flush=True))
ours = kd.DiffCallback({str(tmp_path)!r}, target={HALF!r}, every_steps=1)
model.fit(x, y, epochs=10_000, verbose=0, callbacks=[ours, tell])
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        reached = any(line.strip() == "12" for line in process.stdout)
        process.kill()
    assert reached
    (timeline,) = kd.read(tmp_path)
    assert list(timeline.steps)[:13] == list(range(13))
    assert all(timeline.report(step).ok for step in timeline.steps)
