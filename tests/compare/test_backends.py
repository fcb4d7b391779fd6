"""Another backend as a side. A worker takes seconds to start, so most tests share one."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from kerasdebug.capture.backend import load_backend
from kerasdebug.cli.main import main
from kerasdebug.targets.worker.client import WorkerClient
from kerasdebug.targets.worker.process import Process
from tests import zoo
from tests.support import BACKEND, ROOT, Block, chain, names, normal, only_on, row, to_numpy
from tests.training import fitting

OTHERS = [name for name in ("torch", "jax", "tensorflow") if name != BACKEND]
OTHER = OTHERS[0]
X, Y = normal(8, 6), normal(8, 2, seed=2)

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@contextlib.contextmanager
def kept_worker(engine):
    """Let the comparisons inside share one worker."""
    user = threading.Event()  # Any object will do.
    client = WorkerClient.join(user, load_backend(), engine)
    try:
        yield
    finally:
        client.leave(user)


@pytest.fixture(scope="module", autouse=True)
def _shared_worker():
    with kept_worker(OTHER):
        yield


def is_away():
    return keras.backend.backend() != BACKEND


class Drifts(layers.Layer):
    """Scales its output, or only its gradient, on any backend but the tests' own."""

    def __init__(self, forward=1.0, backward=1.0, **kwargs):
        super().__init__(**kwargs)
        self.forward_factor, self.backward_factor = forward, backward

    def call(self, x):
        if not is_away():
            return x * 1.0
        still = ops.stop_gradient(x)
        return (still + (x - still) * self.backward_factor) * self.forward_factor


class Misbehaves(layers.Layer):
    """In a worker, notes the process's id, makes noise, and does what it is told."""

    def __init__(self, notes, **kwargs):
        super().__init__(**kwargs)
        self.notes, self.order = str(notes), None

    def call(self, x):
        if is_away():
            with open(self.notes, "a") as notes:
                print(os.getpid(), file=notes)
            os.write(1, b"noise\n")
            os.write(2, b"last words\n")
            if self.order == "crash":
                os._exit(7)
            if self.order == "interrupt":
                os.kill(os.getppid(), signal.SIGINT)
            if self.order:
                time.sleep(600)
        return x * 1.0


def workers_in(notes):
    return list(dict.fromkeys(map(int, notes.read_text().split())))


def is_running(pid):
    with contextlib.suppress(OSError):  # An orphan that nobody has collected.
        if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
            return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def around(*middle):
    return chain(X, layers.Dense(6, activation="tanh"), *middle, layers.Dense(2))


def train(model, *callbacks):
    model.compile("sgd", "mse")
    model.fit(X, Y, batch_size=2, shuffle=False, verbose=0, callbacks=list(callbacks))


def at_each_step(action):
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: action(batch + 1))


def faults_of(report):
    return [(fault.name, fault.phase) for fault in report.faults]


def assert_healthy(report):
    report.assert_ok(strict=True)


def noisy_model():
    """Each of these draws in another way on each backend."""
    stack = [
        layers.RandomFlip(),
        layers.Conv2D(4, 3),
        layers.BatchNormalization(),
        layers.SpatialDropout2D(0.4),
        layers.GaussianNoise(0.5),
        layers.AlphaDropout(0.2),
        layers.Flatten(),
        layers.Dropout(0.5),
        layers.Dense(2),
    ]
    return keras.Sequential(stack), normal(4, 6, 6, 3)


@pytest.mark.parametrize("sides", [{"target": OTHER}, {"target": "float32", "reference": OTHER}])
def test_faults_are_named_in_their_phase_whichever_side_the_worker_is(sides):
    model = around(Drifts(forward=1.01, name="value"), Drifts(backward=2.0, name="slope"))
    report = kd.compare(model, X, **sides, gradients=True)
    assert faults_of(report) == [("value", "forward"), ("slope", "backward")]
    assert row(report, "value").own_error == pytest.approx(0.01, rel=0.02)
    away = report.target if sides["target"] == OTHER else report.reference
    assert away.words == f"{OTHER}+cpu+eager+float32"
    assert OTHER in away.versions


@pytest.mark.parametrize("sides", [{"target": OTHER}, {"target": "float32", "reference": OTHER}])
def test_random_layers_share_their_draws(sides):
    assert_healthy(kd.compare(*noisy_model(), **sides, training=True))


def test_a_subclassed_model_needs_no_config_and_keeps_its_names():
    scale = keras.Variable(3.0)

    class Awkward(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner
            self.parts = {"gate": layers.Dense(6, activation=lambda x: x * ops.sigmoid(x))}
            self.scaled = layers.Lambda(lambda x: x * scale)
            self.offset = ops.convert_to_tensor(normal(6))
            self.mean = keras.metrics.Mean()
            self.unused = threading.Lock()

        def call(self, x):
            x = self.scaled(self.parts["gate"](self.inner(x))) + self.offset
            self.mean.update_state(x)
            return {"b": layers.Activation("tanh")(x), "a": x}

    model = Awkward(Block(layers.Dense(6)))
    report = kd.compare(model, X, OTHER, gradients=True)
    assert_healthy(report)
    assert f"{model.inner.name}/{model.inner.inner.name}" in names(report.layers)
    there = report.values(row(report, model.name).index).target
    assert any(np.allclose(there, to_numpy(y), atol=1e-5) for y in model(X).values())
    assert_healthy(kd.compare(model, X, "float32", reference=OTHER, gradients=True))


def test_what_a_layer_works_out_in_build_is_worked_out_on_each_backend():
    class Table(layers.Layer):
        def build(self, shape):
            self.table = ops.full(shape[-1:], 3.0 if is_away() else 2.0)

        def call(self, x):
            return x * self.table

    class Lucky(Table):
        def build(self, shape):
            self.table = ops.convert_to_tensor(np.random.rand(shape[-1]), "float32")

    report = kd.compare(around(Lucky(), Table(name="table")), X, OTHER)
    assert faults_of(report) == [("table", "forward")]


@only_on("tensorflow")
def test_layers_that_cannot_run_there_are_unchecked_and_the_others_are_checked():
    import tensorflow as tf

    class Raw(layers.Layer):
        def call(self, x):
            return tf.nn.relu(x)

    class Locked(layers.Layer):
        def call(self, x):
            with self.lock:
                return x * 2

    locked = Locked(name="locked")
    locked.lock = threading.Lock()
    model = around(Raw(name="raw"), locked, Drifts(backward=2.0, name="slope"))
    report = kd.compare(model, X, OTHER, gradients=True)
    assert names(report.unchecked) == ["raw", "locked"]
    assert "tensorflow's own operations; write it with keras.ops" in row(report, "raw").cause
    assert "attribute 'lock' can't be sent" in row(report, "locked").cause
    assert faults_of(report) == [("slope", "backward")]


@only_on("tensorflow")
def test_strings_are_refused_with_advice():
    texts = keras.Input((1,), dtype="string")
    ids = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)(texts)
    model = keras.Model(texts, layers.Embedding(4, 3)(ids))
    with pytest.raises(kd.UsageError, match=f"{OTHER} has no tensors of strings"):
        kd.compare(model, ops.convert_to_tensor([["a b"]], "string"), OTHER)


def test_a_class_that_cannot_be_sent_is_named():
    class Guarded(Drifts):
        lock = threading.Lock()

    with pytest.raises(kd.UsageError, match=r"'guarded', Guarded, can't be sent.*on the layer"):
        kd.compare(around(Guarded(name="guarded")), X, OTHER)


def test_keras_settings_are_inherited():
    class Reads(layers.Layer):
        def call(self, x):
            return x * keras.config.epsilon() * len(keras.config.image_data_format())

    before = keras.config.epsilon(), keras.config.image_data_format()
    try:
        keras.config.set_epsilon(0.5)
        keras.config.set_image_data_format("channels_first")
        assert_healthy(kd.compare(around(Reads()), X, OTHER))
    finally:
        keras.config.set_epsilon(before[0])
        keras.config.set_image_data_format(before[1])


def test_lost_precision_is_told_from_a_wrong_result_and_can_be_avoided():
    class Squared(layers.Layer):
        def call(self, x):
            return (x * 1000) * (x * 1000) / 1000

    model = around(Squared(name="large"), Drifts(forward=1.2, name="value"))
    report = kd.compare(model, X, f"{OTHER}+mixed_float16")
    assert [(x.name, x.verdict) for x in report.faults] == [
        ("large", "nonfinite"),
        ("value", "wrong"),
    ]
    assert "float32" in row(report, "large").cause
    kept = kd.compare(model, X, f"{OTHER}+mixed_float16", keep_float32="large")
    assert names(kept.faults) == ["value"]
    assert (row(kept, "large").dtype, row(kept, "value").dtype) == ("float32", "float16")


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ({"target": f"{OTHER}+gpu:99"}, f"no device 'gpu:99'. {OTHER} lists"),
        ({"target": f"{OTHER}+graph"}, f"{OTHER} backend has no 'graph' execution"),
        ({"target": f"{OTHER}+cpu", "reference": OTHER}, "nothing to compare"),
    ],
)
def test_bad_words_raise_before_the_first_step(tmp_path, sides, message):
    model = around()
    with pytest.raises(kd.UsageError, match=message):
        train(model, kd.DiffCallback(tmp_path, **sides))
    assert int(model.optimizer.iterations.numpy()) == 0


def test_a_missing_backend_or_a_bad_limit_raises_at_once(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(kd.UsageError, match=rf"pip install '?(kerasdebug\[)?{OTHERS[1]}"):
        kd.compare(around(), X, OTHERS[1])
    monkeypatch.setenv("KERASDEBUG_WORKER_TIMEOUT", "soon")
    with pytest.raises(kd.UsageError, match="KERASDEBUG_WORKER_TIMEOUT='soon'"):
        kd.compare(around(), X, OTHERS[1])


def test_the_command_line_takes_a_backend(tmp_path, capsys):
    around().save(tmp_path / "model.keras")
    code = main(["compare", str(tmp_path / "model.keras"), "--target", OTHER, "--json"])
    assert code == 0
    assert f"{OTHER}+" in json.dumps(json.loads(capsys.readouterr().out)["target"])


@pytest.mark.parametrize("build", [zoo.sequential, zoo.custom_step])
def test_training_is_unchanged_and_every_check_agrees(tmp_path, build):
    watched = fitting.fit([kd.DiffCallback(tmp_path, target=OTHER, every_steps=3)], build)
    assert watched == fitting.fit([], build)
    (timeline,) = kd.read(tmp_path)
    assert list(timeline.steps) == [0, 3, 6]
    for step in timeline.steps:
        assert_healthy(timeline.report(step))


def test_the_model_is_sent_once_and_so_is_each_array(tmp_path, monkeypatch):
    requests, ask = [], Process.ask

    def note(process, method, *arguments):
        requests.append((method, arguments))
        return ask(process, method, *arguments)

    monkeypatch.setattr(Process, "ask", note)
    frozen = layers.Dense(7, trainable=False)
    model = around(frozen)
    frozen.kernel.assign(normal(6, 7, seed=11))
    train(model, kd.DiffCallback(tmp_path, target=OTHER, every_steps=1))
    assert [method for method, _ in requests].count("load") == 1
    passes = [arguments[0] for method, arguments in requests if method == "run"]
    shapes = [array.shape for request in passes for array, _ in request.arrays.values()]
    checks = len(kd.read(tmp_path)[0].steps)
    assert len(passes) >= 4 * checks
    assert shapes.count((6, 7)) == 1
    assert shapes.count((7, 2)) == 2 * checks  # The kernel, and the gradient for its update.
    # The frozen layer's output and its gradient, each as that layer's and the next one's.
    assert shapes.count((2, 7)) <= 3 * checks
    held = sum(len(request.arrays) - len(request.stale) for request in passes)
    assert held <= 2 * len(shapes) / checks


def test_an_attribute_that_a_callback_changes_reaches_the_worker(tmp_path):
    drifts = Drifts(name="value")
    change = at_each_step(lambda step: setattr(drifts, "forward_factor", 1.0 + (step >= 2)))
    train(around(drifts), change, kd.DiffCallback(tmp_path, target=OTHER, every_steps=1))
    assert kd.read(tmp_path)[0].first_fault_step == 2


@on_posix
@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("crash", "exited with code 7.*last words"),
        ("hang", "no answer in 2 s.*KERASDEBUG_WORKER_TIMEOUT"),
    ],
)
def test_a_lost_worker_costs_one_check(tmp_path, monkeypatch, order, message):
    layer = Misbehaves(tmp_path / "workers")

    def prepare(step):
        layer.order = order if step == 2 else None
        monkeypatch.setenv("KERASDEBUG_WORKER_TIMEOUT", "2" if layer.order == "hang" else "600")

    callback = kd.DiffCallback(tmp_path / "logs", target=OTHER, every_steps=1)
    with pytest.warns(kd.KerasDebugWarning, match=f"step 2 failed.*{message}"):
        train(around(layer), at_each_step(prepare), callback)
    assert list(kd.read(tmp_path / "logs")[0].steps) == [0, 1, 3, 4]
    first, _ = workers_in(tmp_path / "workers")
    assert not is_running(first)


@on_posix
def test_a_compiled_16_bit_worker_is_silent_and_ends_with_the_comparison(tmp_path, capfd):
    model = around(Misbehaves(tmp_path / "workers"), layers.Dropout(0.5))
    report = kd.compare(model, X, f"{OTHERS[1]}+xla+mixed_bfloat16", training=True)
    assert_healthy(report)
    assert report.target.words.endswith("xla+mixed_bfloat16")
    assert {layer.dtype for layer in report.layers} == {"bfloat16"}
    assert not any(map(is_running, workers_in(tmp_path / "workers")))
    out, err = capfd.readouterr()
    assert "noise" not in out + err
    assert "last words" not in out + err


SCRIPT = """
import os, re, sys, time
import keras, numpy as np, kerasdebug as kd
from own_layers import Doubled

open("runs", "a").write("script\\n")
HOME = keras.backend.backend()

class Stuck(Doubled):
    is_stuck = False

    def call(self, x):
        if self.is_stuck and keras.backend.backend() != HOME:
            open("worker.tmp", "w").write(str(os.getpid()))
            os.rename("worker.tmp", "worker")
            re.match("(a*)*b", "a" * 99)  # No other Python thread runs meanwhile.
        return super().call(x)

class Stick(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        self.model.layers[0].is_stuck = True

model = keras.Sequential([Stuck(), keras.layers.Dense(1)])
model.compile("sgd", "mse")
callbacks = [Stick(), kd.DiffCallback(target=sys.argv[1], every_steps=1)]
model.fit(np.ones((4, 3)), np.ones(4), batch_size=1, verbose=0, callbacks=callbacks)
"""
OWN_LAYERS = """
import keras

open("runs", "a").write("module\\n")

class Doubled(keras.layers.Layer):
    def call(self, x):
        return x * 2
"""


def eventually(condition, seconds=600):
    for _ in range(seconds * 10):
        if condition():
            return True
        time.sleep(0.1)
    return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a worker that never yields")
def test_a_scripts_own_layers_run_without_running_it_again_and_a_kill_leaves_no_worker(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "own_layers.py").write_text(OWN_LAYERS)
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    parent = subprocess.Popen([sys.executable, "train.py", OTHER], cwd=tmp_path, env=environment)
    try:
        assert eventually(lambda: (tmp_path / "worker").exists() or parent.poll() is not None)
        worker = int((tmp_path / "worker").read_text())
        assert is_running(worker)
    finally:
        parent.kill()
        parent.wait()
    assert eventually(lambda: not is_running(worker))
    assert (tmp_path / "runs").read_text().split() == ["module", "script"]
    assert_healthy(kd.read(tmp_path / "logs")[0].report(0))


@on_posix
def test_ctrl_c_ends_a_busy_worker(tmp_path):
    layer = Misbehaves(tmp_path / "workers")
    layer.order = "interrupt"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kd.compare(around(layer), X, OTHER)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not any(map(is_running, workers_in(tmp_path / "workers")))


@pytest.mark.thorough
@pytest.mark.every_backend
@pytest.mark.parametrize("other", OTHERS)
def test_every_pair_of_backends(tmp_path, other):
    target = other if other == "torch" else f"{other}+xla"
    with kept_worker(other):
        model = around(Drifts(forward=1.01, name="value"), Drifts(backward=2.0, name="slope"))
        for sides in ({"target": target}, {"target": "float32", "reference": target}):
            report = kd.compare(model, X, **sides, gradients=True)
            assert faults_of(report) == [("value", "forward"), ("slope", "backward")]
        assert_healthy(kd.compare(*noisy_model(), target, training=True))
        for build in zoo.CALLABLE:
            model, x, _, _ = build()
            assert_healthy(kd.compare(model, x, target, training=True))
        for build in (zoo.sequential, zoo.custom_step, zoo.gan):
            logs = tmp_path / build.__name__
            watched = fitting.fit([kd.DiffCallback(logs, target=target, every_steps=3)], build)
            assert watched == fitting.fit([], build)
            (timeline,) = kd.read(logs)
            assert [timeline.report(step).ok for step in timeline.steps] == [True] * 3
