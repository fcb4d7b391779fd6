"""One process of a distributed job. It plays scenes, and leaves the judging to the tests.

python -m tests.distributed.jobs ENGINE DEVICES FOLDER SCENE...
"""

import contextlib
import hashlib
import io
import json
import os
import signal
import sys
import traceback
import types
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from keras import layers

import kerasdebug as kd
from kerasdebug.distributed import team
from tests.distributed.cluster import RATE, TIMEOUT, X, Y

ENGINE, DEVICES, FOLDER, *SCENES = sys.argv[1:]
WORKER = json.loads(os.environ["TF_CONFIG"])["task"]["index"] if ENGINE == "workers" else 0
IS_LAST = (ENGINE == "workers") == WORKER
LAST_DEVICE = int(DEVICES) - 1
ON_JAX = ENGINE.endswith("parallel")

if ON_JAX:
    import jax

    if ENGINE == "data_parallel":
        scope = keras.distribution.DataParallel().scope
    else:
        mesh = keras.distribution.DeviceMesh((int(DEVICES) // 2, 2), ["batch", "model"])
        layouts = keras.distribution.LayoutMap(mesh)
        layouts["a/kernel"], layouts["a/output"] = (None, "model"), ("batch", "model")
        scope = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope
    X, Y = X[:16], Y[:16]  # JAX takes no batch that its devices can't share evenly.
else:
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")

    class Workers(tf.distribute.MultiWorkerMirroredStrategy):
        def reduce(self, reduce_op, value, axis):
            reduce = super().reduce
            return tf.nest.map_structure(lambda leaf: reduce(reduce_op, leaf, None), value)

    logical = [tf.config.LogicalDeviceConfiguration()] * int(DEVICES)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    names = [f"CPU:{n}" for n in range(int(DEVICES))]
    scope = (Workers() if ENGINE == "workers" else tf.distribute.MirroredStrategy(names)).scope


def is_on_last_device():
    if ON_JAX:
        return jax.config.jax_default_device == jax.devices()[-1]
    is_traced = not tf.executing_eagerly()  # Never the reference, which may share its device.
    with tf.init_scope():
        return is_traced and IS_LAST and (tf.zeros(()) + 1).device.endswith(f"CPU:{LAST_DEVICE}")


class BadOnOneDevice(layers.Layer):
    def call(self, x):
        return x * (1.5 if is_on_last_device() else 1.0)

    def compute_output_shape(self, shape):
        return shape


class OverflowsOnLargeValues(layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(keras.ops.square(x) + 1)


def copies(variable):
    if ON_JAX:
        return [np.asarray(shard.data) for shard in variable.value.addressable_shards]
    return [x.numpy() for x in getattr(variable.value, "values", [variable.value])]


def digest(model, history):
    """Of every copy of every variable."""
    variables = (*model.variables, *model.optimizer.variables, *model.metrics_variables)
    content = b"".join(copy.tobytes() for variable in variables for copy in copies(variable))
    return [hashlib.sha256(content).hexdigest(), history.history]


def make(*stack, kind=keras.Sequential, optimizer=None, **options):
    keras.utils.set_random_seed(3)
    with scope():
        model = kind([keras.Input((6,)), *(layer() for layer in stack)], name="model")
        model.compile(optimizer() if optimizer else keras.optimizers.SGD(RATE), "mse", **options)
    return model


def dense(units, name, **options):
    return lambda: layers.Dense(units, name=name, **options)


def fit(model, callbacks, x=None, epochs=1, in_scope=ON_JAX, **options):
    with scope() if in_scope else contextlib.nullcontext():
        options |= {"batch_size": 8, "shuffle": False, "verbose": 0, "epochs": epochs}
        x = X if x is None else x
        return model.fit(x, Y[: len(x)], callbacks=callbacks, **options)


def at_each_step(action):
    steps = iter(range(10**9))
    return keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: action(next(steps)))


class Weights(keras.callbacks.Callback):
    """Before each step and at the end, with Keras's running loss after each step."""

    def __init__(self):
        self.seen, self.losses = [], []

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(float(logs["loss"]))

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append([np.array(v.numpy()).tolist() for v in self.model.trainable_weights])

    def on_train_end(self, logs=None):
        self.on_train_batch_begin(None)


def shift(variable):
    """Move one value of the last device's copy."""
    changed = copies(variable)[-1].copy()
    changed.flat[0] += 0.5
    if not ON_JAX:
        variable.value.values[-1].assign(changed)
        return
    value = variable.value
    *shards, last = (shard.data for shard in value.addressable_shards)
    shards.append(jax.device_put(changed, last.device))
    variable._value = jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)


def unchanged(logs, build, callbacks, **options):
    weights, plain, watched = Weights(), build(), build()
    before = digest(plain, fit(plain, [weights], **options))
    return {
        "plain": before,
        "watched": digest(watched, fit(watched, callbacks, **options)),
        "weights": weights.seen,
        "losses": weights.losses,
    }


def healthy(logs):
    """One weight differs between replicas on purpose, and one term doesn't depend on the data."""

    class Centre(layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            self.seen.assign_add(keras.ops.sum(x))
            return x

    def build():
        regularized = dense(4, "a", activation="relu", kernel_regularizer="l2")
        return make(regularized, Centre, lambda: layers.Dropout(0.25), dense(2, "b"))

    summaries = kd.SummaryCallback(logs, every_steps=1)
    return unchanged(logs, build, [summaries], in_scope=True)


def bad_device(logs):
    """The default cadence, which goes by time, with a stop."""

    model, steps = make(dense(2, "a"), lambda: BadOnOneDevice(name="planted")), []
    fit(model, [kd.DiffCallback(logs, stop_on_fault=True), at_each_step(steps.append)], epochs=5)
    return {"steps": len(steps)}


def drift(logs):
    model = make(dense(2, "a"))

    class Shift(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1 and IS_LAST:
                shift(self.model.layers[0].kernel)

    summaries = kd.SummaryCallback(logs, every_steps=1, activations=False, gradients=False)
    fit(model, [Shift(), summaries], epochs=2)


def nan_in_last_share(logs):
    x = X.copy()
    x[15, 2] = np.nan
    fit(make(dense(2, "a")), [kd.SummaryCallback(logs), keras.callbacks.TerminateOnNaN()], x)


def by_time(logs):
    """The workers' clocks and cadences disagree, and the last one's dry steps all fail."""

    def fails_on_last(layer):
        if IS_LAST:
            raise RuntimeError("planted")
        return True

    steps = []
    clock = types.SimpleNamespace(monotonic=lambda: len(steps) / 16)
    callbacks = [
        kd.SummaryCallback(logs / "timed", every_secs=1e-3 if WORKER else 0.3),
        kd.SummaryCallback(logs / "failing", every_steps=1, layers=fails_on_last, weights=False),
        at_each_step(steps.append),
    ]
    model = make(dense(2, "a"))
    with mock.patch("kerasdebug.callbacks.base.time", clock):
        return {"epochs": len(fit(model, callbacks, epochs=4).epoch)}


def bad_arguments(logs):
    """Each is wrong on one worker only."""
    model, errors = make(dense(2, "a")), []
    logs.parent.joinpath("file").touch()
    for callback in (
        kd.SummaryCallback(logs.parent / "file"),
        kd.DiffCallback(logs, layers="nothing" if IS_LAST else None, gradients=False),
        kd.SummaryCallback(logs, losses=IS_LAST),
    ):
        try:
            fit(model, [callback])
        except kd.UsageError as error:
            errors.append(str(error))

    class Lonely(kd.DiffCallback):
        pass

    seconds, team.ROLL_CALL_SECS = team.ROLL_CALL_SECS, 0.2
    try:
        if not IS_LAST:
            callbacks = keras.callbacks.CallbackList([Lonely(logs)], model=model)
            callbacks.on_train_begin()
    except kd.UsageError as error:
        errors.append(str(error))
    team.ROLL_CALL_SECS = seconds
    return {"errors": errors, "epochs": len(fit(model, []).epoch)}


BEGUN = []


def die(step):
    BEGUN.append(step)
    if IS_LAST and step == 4:
        os.kill(os.getpid(), signal.SIGKILL)


def death(logs):
    """The last worker dies just before a due step, so the chief is in one of our exchanges."""
    diff = kd.DiffCallback(logs, every_steps=2, gradients=False, target="eager+mixed_bfloat16")
    callbacks = [at_each_step(die), diff, kd.SummaryCallback(logs, every_steps=1)]
    fit(make(dense(2, "a")), callbacks, epochs=100)


def plain_death(logs):
    fit(make(dense(2, "a")), [at_each_step(die)], epochs=100)


def both_callbacks(logs, **options):
    return [
        kd.DiffCallback(logs, every_steps=1, **options),
        kd.SummaryCallback(logs, every_steps=1),
    ]


NORMALIZED = (dense(4, "a"), layers.BatchNormalization, lambda: layers.Dropout(0.25), dense(2, "b"))


def normalized(logs):
    """The two callbacks on Adam and moving statistics, with layers rebuilt in 16 bits."""

    def build():
        return make(*NORMALIZED, optimizer=keras.optimizers.Adam)

    callbacks = both_callbacks(logs, target="mixed_bfloat16")
    return unchanged(logs, build, callbacks, x=X[:16], epochs=2, in_scope=True)


def own_step(logs):
    """A step of the user's own, which doesn't divide its loss by the replicas."""

    class Summing(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((self(data[0], training=True) - data[1]) ** 2) / 16
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": loss}

    return unchanged(logs, lambda: make(*NORMALIZED, kind=Summing), both_callbacks(logs), x=X[:16])


def groups(logs):
    def build():
        return make(*NORMALIZED, steps_per_execution=2)

    return unchanged(logs, build, both_callbacks(logs), epochs=2)


def one_device(logs):
    model = make(dense(2, "a"), lambda: BadOnOneDevice(name="planted"))
    fit(model, [kd.DiffCallback(logs, target="cpu:1", every_steps=1)])


def bad_share(logs):
    x = X.copy()
    x[7] = 1000
    model = make(lambda: OverflowsOnLargeValues(name="planted"), dense(2, "a"))
    diff = kd.DiffCallback(logs, target="mixed_float16", gradients=False, stop_on_fault=True)
    fit(model, [diff], x)


def drift_in_diff(logs):
    model = make(dense(2, "a"))
    if IS_LAST:
        shift(model.layers[0].kernel)
    fit(model, [kd.DiffCallback(logs, gradients=False, every_steps=100)])


def synchronized(logs):
    model = make(dense(2, "a"), lambda: layers.BatchNormalization(synchronized=True, name="norm"))
    fit(model, [kd.SummaryCallback(logs)])


def empty_share(logs):
    fit(make(*NORMALIZED), [kd.SummaryCallback(logs, activations=False)], epochs=2)


def scaled(logs):
    """Loss scaling, validation, and a counter that can only be read with every worker's help."""

    class Counts(layers.Layer):
        def build(self, shape):
            options = {"trainable": False, "aggregation": "sum", "synchronization": "on_read"}
            self.calls = keras.Variable(0.0, name="calls", **options)

        def call(self, x):
            self.calls.assign_add(1.0)
            return x

    def build():
        def optimizer():
            return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 2.0**6)

        return make(dense(4, "a"), Counts, dense(2, "b"), optimizer=optimizer)

    return unchanged(logs, build, both_callbacks(logs), validation_data=(X[:8], Y[:8]))


def own_names(logs):
    """The workers' layers have unlike automatic names."""
    model = make(dense(2, f"dense_{WORKER}"))
    fit(model, both_callbacks(logs, gradients=False))


def profiled(logs):
    summaries = kd.SummaryCallback(logs, every_steps=1, profile_steps=(2, 3))
    fit(make(dense(2, "a")), [summaries], epochs=2)


def nan_gradient(logs):
    class Root(layers.Layer):
        def call(self, x):
            return keras.ops.sqrt(keras.ops.square(x))

    x = X.copy()
    x[15] = 0
    model = make(dense(2, "a", use_bias=False), lambda: Root(name="planted"))
    fit(model, [kd.SummaryCallback(logs, every_steps=1)], x)


def play(scene):
    name, result, said = Path(FOLDER, f"{scene}-{WORKER}"), {"error": None}, io.StringIO()
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(said):
        warnings.simplefilter("always", kd.KerasDebugWarning)
        try:
            result |= globals()[scene](name) or {}
        except Exception as error:
            traceback.print_exc()
            result["error"] = f"{type(error).__name__}: {error}"
    lines = [line for line in said.getvalue().splitlines() if line.startswith("kerasdebug")]
    ours = [str(x.message) for x in caught if x.category is kd.KerasDebugWarning]
    result |= {"said": lines, "warnings": ours, "steps begun": len(BEGUN)}
    name.with_suffix(".json").write_text(json.dumps(result))


team.ROLL_CALL_SECS = TIMEOUT
for each in SCENES:
    play(each)
