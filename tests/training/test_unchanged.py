"""Watching changes nothing, for every kind of model and of data."""

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from tests import zoo
from tests.summaries.reading import Logged
from tests.support import BACKEND, chain, names, needs_groups, normal, only_on, run_python
from tests.training.fitting import compiled, fit

pytestmark = pytest.mark.every_backend


def watcher(log_dir, **options):
    return kd.DiffCallback(log_dir, **{"target": "mixed_bfloat16", "every_steps": 1, **options})


def watchers(log_dir, every_steps=1, **options):
    summaries = kd.SummaryCallback(log_dir, every_steps=every_steps)
    return [watcher(log_dir, every_steps=every_steps, **options), summaries]


def assert_all_checked_and_healthy(log_dir, steps):
    (timeline,) = kd.read(log_dir)
    assert list(timeline.steps) == list(steps)
    for step in steps:
        timeline.report(step).assert_ok(strict=True)
    if (log_dir / "summaries").exists():
        logged = Logged(log_dir / "summaries")
        gradients = [tag for tag in logged.tags if tag.endswith("/gradients")]
        assert {tuple(logged[tag]) for tag in gradients} == {tuple(steps[:-1])}


@pytest.mark.parametrize("build", zoo.ALL)
def test_every_kind_of_model_trains_to_the_same_bits(build, tmp_path):
    # Every third step has the same batch size, which spares a compilation.
    assert fit(watchers(tmp_path, every_steps=3), build) == fit([], build)
    assert_all_checked_and_healthy(tmp_path, [0, 3, 6])


def batches(x, y):
    return [(x[start : start + 8], y[start : start + 8]) for start in range(0, len(x), 8)]


def weighted_arrays(x, y):
    return {"x": x, "y": y, "batch_size": 8, "sample_weight": np.linspace(0.5, 2, len(x))}


def tf_dataset(x, y):
    import tensorflow as tf

    return {"x": tf.data.Dataset.from_tensor_slices((x, y)).shuffle(20, seed=1).batch(8)}


def tf_dataset_of_unknown_length(x, y):
    return {"x": tf_dataset(x, y)["x"].filter(lambda x, y: True)}


def generator(x, y):
    return {"x": (batch for _ in range(4) for batch in batches(x, y)), "steps_per_epoch": 3}


def py_dataset(x, y):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return batches(x, y)[index]

    return {"x": Batches()}


def torch_loader(x, y):
    import torch

    examples = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    return {"x": torch.utils.data.DataLoader(examples, batch_size=8, shuffle=True)}


FEEDS = [weighted_arrays, generator, py_dataset, tf_dataset, tf_dataset_of_unknown_length]


@pytest.mark.filterwarnings("ignore:.*(ran out of data|shuffle)")
@pytest.mark.parametrize("feed", [*FEEDS, pytest.param(torch_loader, marks=only_on("torch"))])
def test_every_kind_of_data_trains_to_the_same_bits(feed, tmp_path):
    assert fit(watchers(tmp_path), feed=feed) == fit([], feed=feed)
    assert_all_checked_and_healthy(tmp_path, range(7))


@pytest.mark.filterwarnings("ignore:.*(ran out of data|shuffle)")
@pytest.mark.parametrize("feed", [None, tf_dataset_of_unknown_length])
@pytest.mark.parametrize(("every_steps", "steps"), [(1, [0, 2, 3, 5, 6]), (5, [0, 5, 6])])
@needs_groups
def test_groups_of_steps_are_counted_by_their_batches(feed, every_steps, steps, tmp_path):
    watched = fit(watchers(tmp_path, every_steps), feed=feed, steps_per_execution=2)
    assert watched == fit([], feed=feed, steps_per_execution=2)
    assert_all_checked_and_healthy(tmp_path, steps)


@pytest.mark.parametrize(
    ("options", "execution"),
    [
        pytest.param({"jit_compile": True}, "xla", marks=only_on("tensorflow", "jax")),
        pytest.param({"jit_compile": True}, "compiled", marks=[only_on("torch"), pytest.mark.slow]),
        pytest.param({"jit_compile": False}, "graph", marks=only_on("tensorflow")),
        ({"run_eagerly": True}, "eager"),
    ],
)
def test_the_target_runs_as_training_does(options, execution, tmp_path):
    def whole_batches(x, y):
        return {"x": x, "y": y, "batch_size": 10}

    watched = fit(watchers(tmp_path), feed=whole_batches, **options)
    assert watched == fit([], feed=whole_batches, **options)
    assert_all_checked_and_healthy(tmp_path, range(5))
    assert str(kd.read(tmp_path)[0].target) == f"{BACKEND}+cpu+{execution}+mixed_bfloat16"


def test_several_callbacks_in_either_order_and_validation_change_nothing(tmp_path):
    split = {"validation_split": 0.2}
    both = [*watchers(tmp_path / "a")[::-1], *watchers(tmp_path / "b", 3, target="mixed_float16")]
    assert fit(both, fit_options=split) == fit([], fit_options=split)
    assert_all_checked_and_healthy(tmp_path / "a", range(5))
    assert_all_checked_and_healthy(tmp_path / "b", [0, 3, 4])


def test_a_custom_step_is_checked_on_what_it_really_feeds_its_layers(tmp_path):
    fit([watcher(tmp_path, target="mixed_float16", every_steps=100)], zoo.custom_step)
    report = kd.read(tmp_path)[0].report(0)
    expected = ["encoder/code", "encoder/drop", "encoder", "decoder/out", "decoder"]
    assert names(report.layers) == expected
    assert report.ok  # The unscaled batch would overflow.


def test_a_step_that_wraps_kerass_own_has_the_rows_of_the_model(tmp_path):
    class Wrapping(zoo.Subclassed):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    def build():
        return Wrapping(layers.Dense(8)), normal(16, 6), zoo.Y[:16], "mse"

    assert fit(watchers(tmp_path), build) == fit([], build)
    assert_all_checked_and_healthy(tmp_path, range(5))
    rows = kd.read(tmp_path)[0].report(0).layers
    assert (rows[-1].kind, rows[0].parent) == ("Wrapping", None)


def test_numpys_generator_in_a_custom_step_is_not_moved_on(tmp_path):
    class Mixing(zoo.TwoPart):
        def error(self, x, y):
            return super().error(x * np.random.beta(2, 2), y)

    def build():
        return Mixing(), *zoo.custom_step()[1:]

    def in_order(x, y):
        return {"x": x, "y": y, "batch_size": 10, "shuffle": False}

    options = {"feed": in_order, "run_eagerly": True}
    assert fit(watchers(tmp_path), build, **options) == fit([], build, **options)


def test_weights_that_call_assigns_and_twin_names_change_nothing(tmp_path):
    class Odd(keras.Model):
        def __init__(self):
            super().__init__()
            self.twins = [layers.Dense(6, name="twin") for _ in range(2)]
            self.head = layers.SpectralNormalization(layers.Dense(2, name="inner"), name="head")

        def call(self, x, training=False):
            return self.head(self.twins[1](self.twins[0](x)), training=training)

    def build():
        return Odd(), normal(16, 6), zoo.Y[:16], "mse"

    assert fit(watchers(tmp_path), build) == fit([], build)
    assert {"head/kernel/gradients", "twin#2/kernel"} <= Logged(tmp_path / "summaries").tags


class Restless(layers.Layer):
    """Keeps state and draws numbers in ways that Keras knows nothing of."""

    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, {"batches": 0}
        if BACKEND == "tensorflow":
            import tensorflow as tf

            self.totals = [tf.Variable(0.0, trainable=False)]
        else:
            self.register_buffer("total", keras.ops.zeros(()))

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        self.calls += 1
        self.seen["batches"] += 1
        x = x + self.seen["batches"] / 8
        if BACKEND == "torch":
            import torch

            self.total += 0.125
            return x.mul_(0.9) + torch.randn_like(x) * self.calls / 100 + self.total.to(x.dtype)
        import tensorflow as tf

        self.totals[0].assign_add(0.125)
        noise = tf.cast(tf.random.normal(tf.shape(x)) * self.calls / 100 + self.totals[0], x.dtype)
        return tf.nn.dropout(x, 0.1) + noise


@only_on("tensorflow", "torch")
def test_state_outside_of_keras_is_left_alone(tmp_path):
    def build():
        x = normal(20, 6)
        return chain(x, Restless(), layers.Dense(2)), x, zoo.Y, "mse"

    assert fit(watchers(tmp_path), build, run_eagerly=True) == fit([], build, run_eagerly=True)
    assert_all_checked_and_healthy(tmp_path, range(7))


@only_on("tensorflow")
def test_a_layers_own_tf_function_keeps_nothing_of_ours(tmp_path):
    import tensorflow as tf

    class Traced(layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization()

        def build(self, input_shape):
            self.norm.build(input_shape)

        @tf.function
        def call(self, x):
            if tf.reduce_max(x) > 0:  # This needs AutoGraph.
                x = x + 1
            return self.norm(x, training=True)

    def build():
        x = normal(20, 6)
        return chain(x, Traced(), layers.Dense(2)), x, zoo.Y, "mse"

    assert fit(watchers(tmp_path), build) == fit([], build)
    assert_all_checked_and_healthy(tmp_path, range(7))


class Interrupting(layers.Layer):
    """Ctrl-C, in the middle of a pass on the target."""

    def call(self, x):
        if self.compute_dtype == "bfloat16":
            raise KeyboardInterrupt
        return x


def interrupt(batch, logs=None):
    raise KeyboardInterrupt


@pytest.mark.parametrize("moment", ["on_train_batch_begin", "on_train_batch_end", "in a check"])
def test_after_ctrl_c_the_model_holds_nothing_of_ours(moment, tmp_path):
    x = normal(20, 6)
    middle = Interrupting() if moment == "in a check" else layers.Dropout(0.1)
    model = chain(x, layers.Dense(4), middle, layers.Dense(2))
    model.compile("sgd", "mse")
    model.fit(x, zoo.Y, verbose=0)
    step, call = model.train_function, keras.layers.Layer.__call__
    before = [(set(vars(layer)), layer.dtype_policy) for layer in (model, *model.layers)]

    others = (
        [] if moment == "in a check" else [keras.callbacks.LambdaCallback(**{moment: interrupt})]
    )
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, zoo.Y, verbose=0, callbacks=[*watchers(tmp_path), *others])

    assert model.train_function is step
    assert keras.layers.Layer.__call__ is call
    assert [(set(vars(layer)), layer.dtype_policy) for layer in (model, *model.layers)] == before
    assert np.isfinite(model.fit(x, zoo.Y, verbose=0).history["loss"][0])


def test_the_model_can_be_saved_and_cloned_during_fit(tmp_path):
    model, x, y = compiled()
    copies = []

    class Saver(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.save(tmp_path / "model.keras")
            copies.append((keras.models.clone_model(self.model), self.model.get_weights()))

    model.fit(x, y, batch_size=10, verbose=0, callbacks=[*watchers(tmp_path / "logs"), Saver()])
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    clone, weights = copies[-1]
    assert {layer.dtype_policy.name for layer in [*loaded.layers, *clone.layers]} == {"float32"}
    assert all(map(np.array_equal, loaded.get_weights(), weights))


@only_on("tensorflow")
@pytest.mark.slow
def test_mirrored_training_is_unchanged_and_checked_on_the_whole_batch(tmp_path):
    run_python(
        """
        import sys
        import tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, two)
        import keras
        import kerasdebug as kd
        from tests import zoo
        from tests.training.fitting import compiled, outcome

        def fit(callbacks, build):
            with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
                model, x, y = compiled(build)
            history = model.fit(x, y, batch_size=8, epochs=2, verbose=0, callbacks=callbacks)
            return outcome(model, history)

        for build in (zoo.sequential, zoo.unbuilt):
            logs = f"{sys.argv[1]}/{build.__name__}"
            callback = kd.DiffCallback(logs, target="cpu:1+mixed_bfloat16", every_steps=1)
            assert fit([callback, kd.SummaryCallback(logs, every_steps=1)], build) == fit([], build)
            (timeline,) = kd.read(logs)
            reports = [timeline.report(step) for step in timeline.steps]
            assert [report.layers[0].shape[0] for report in reports[:-1]] == [8, 8, 4] * 2
            assert all(report.ok for report in reports)
            assert str(timeline.target) == "tensorflow+cpu:1+graph+mixed_bfloat16"
        """,
        tmp_path,
    )
