"""A reproducer fails while the fault is there, and passes once it is mended."""

import dataclasses
import math
import pickle
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerasdebug as kd
from benchmarks import cases
from benchmarks.reproducers import run_without_kerasdebug, try_case
from kerasdebug.cli.main import main
from tests.follow_up.scripts import edited, run_here, whole_script
from tests.step.models import X, Y, compiled, head, off_loss
from tests.support import BACKEND, BadGradient, chain, only_on

DIFFER, AGREE = "The two sides differ.\n", "The two sides agree.\n"
FACTOR = 1.25


def gain(x):
    """The planted fault, which a test mends by setting the script's FACTOR to 1."""
    return FACTOR if keras.backend.standardize_dtype(x.dtype) == "float16" else 1.0


def assert_fails_until_mended(report, folder, old="FACTOR = 1.25", new="FACTOR = 1.0"):
    script = whole_script(report, folder)
    code, printed = run_here(script)
    assert (code, printed.endswith(DIFFER)) == (1, True)
    code, printed = run_here(edited(script, old, new))
    assert (code, printed.endswith(AGREE)) == (0, True)


class Base(layers.Layer):
    def finish(self, x):
        return x * gain(x) / math.sqrt(2)


class Gated(Base):
    """It has sublayers, a weight, a base class, an argument, and no get_config."""

    def __init__(self, width, **options):
        super().__init__(**options)
        self.width, self.dense, self.drop = width, layers.Dense(width), layers.Dropout(0.5)

    def build(self, shape):
        self.dense.build(shape)
        self.gate = self.add_weight(shape=(self.width,), initializer="ones", name="gate")

    def call(self, x, training=False):
        return {
            "plain": x,
            "gated": self.finish(self.drop(self.dense(x), training=training) * self.gate),
        }


class LeakyWeight(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones", name="scale")

    def call(self, x):
        scale = ops.convert_to_tensor(self.scale)
        return x * (scale + (gain(x) - 1) * (scale - ops.stop_gradient(scale)))


class MaskedSum(layers.Layer):
    def call(self, x, mask=None):
        return ops.sum(x * ops.cast(mask, x.dtype)[..., None], 1) * gain(x)

    def compute_mask(self, inputs, mask=None):
        return None


class Drifting(layers.Layer):
    def build(self, shape):
        # On torch, Keras 3.10 loses what is assigned to a weight that it has cast.
        self.mean = self.add_weight(shape[-1:], "zeros", trainable=False, autocast=False)

    def call(self, x, training=False):
        if training:
            self.mean.assign(ops.cast(ops.mean(x, 0) * gain(x), self.mean.dtype))
        return x


class ScaledLoss(keras.losses.CategoricalCrossentropy):
    def __call__(self, y, predictions, sample_weight=None):
        return gain(predictions) * super().__call__(y, predictions, sample_weight)


class ScaledMetric(keras.metrics.MeanSquaredError):
    def update_state(self, y, predictions, sample_weight=None):
        super().update_state(y, gain(predictions) * predictions, sample_weight)


class SteepLoss(keras.losses.Loss):
    def __call__(self, y, predictions, sample_weight=None):
        leak = (gain(predictions) - 1) * (predictions - ops.stop_gradient(predictions))
        return super().__call__(y, predictions + leak, sample_weight)

    def call(self, y, predictions):
        return ops.mean(ops.square(y - predictions), -1)


class Penalty(keras.regularizers.Regularizer):
    def __init__(self, strength):
        self.strength = strength

    def __call__(self, weight):
        return gain(weight) * self.strength * ops.sum(ops.square(weight))


class Hasty(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate * gain(variable))


@dataclasses.dataclass
class Settings:
    width: int
    name: str = "plain"


class Lazy(layers.Layer):
    """Its sublayers are built by their first call, and its fault is in what it hands to one."""

    def __init__(self, settings, is_on=False, **k):
        super().__init__(**k)
        self.settings, self.is_on = settings, is_on
        self.k, self.out = layers.Dense(settings.width), layers.Dense(2, use_bias=False)

    def call(self, x):
        is_on = self.is_on and self.settings.name == "faulty"
        return self.out(self.k(x) * (gain(x) if is_on else 1.0))

    def get_config(self):
        return {**super().get_config(), "settings": self.settings, "is_on": False}


def switched_on():
    model = chain(X, layer := Lazy(Settings(4, "faulty")))
    layer.is_on = True
    return model, X


IDS = np.int32([[1, 2, 0, 0], [3, 4, 5, 0]])
LAYERS = {
    "subclass": lambda: (chain(X, Gated(4)), X),
    "late settings": switched_on,
    "lambda": lambda: (chain(X, layers.Lambda(lambda x: x * gain(x))), X),
    "activation": lambda: (chain(X, layers.Dense(3, lambda x: ops.tanh(x) * gain(x))), X),
    "weight's gradient": lambda: (chain(X, LeakyWeight()), X),
    "mask": lambda: (chain(IDS, layers.Embedding(6, 3, mask_zero=True), MaskedSum()), IDS),
}
STEPS = {
    "state": (lambda: compiled(head(), Drifting()), "mixed_float16"),
    "loss": (lambda: compiled(head(activation="softmax"), loss=ScaledLoss()), "mixed_float16"),
    "metric": (lambda: compiled(metrics=["mae", ScaledMetric()]), "mixed_float16"),
    "regularizer": (lambda: compiled(head(kernel_regularizer=Penalty(0.1))), "float16"),
    "update": (lambda: compiled(head(), optimizer=Hasty(0.5, momentum=0.5)), "float16"),
}


@pytest.mark.every_backend
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_of_ones_own_comes_with_its_source(kind, tmp_path):
    report = kd.compare(*LAYERS[kind](), "mixed_float16", training=True)
    assert_fails_until_mended(report, tmp_path)


@pytest.mark.every_backend
@pytest.mark.parametrize("part", STEPS)
def test_the_rest_of_the_step_has_reproducers_too(part, tmp_path):
    build, target = STEPS[part]
    report = kd.compare(build(), X, target, y=Y)
    assert report.culprit.part == {"regularizer": "loss"}.get(part, part)
    assert_fails_until_mended(report, tmp_path)


def reference_of(script):
    return runpy.run_path(str(script))["reference"]()


OPTIMIZERS = {
    "Adam": lambda: keras.optimizers.Adam(1e-6, clipvalue=0.1, weight_decay=2.0),
    "Nadam": lambda: keras.optimizers.Nadam(1e-6),
    "a schedule": lambda: keras.optimizers.RMSprop(
        keras.optimizers.schedules.ExponentialDecay(1e-6, 2, 0.5), momentum=0.5
    ),
    "a loss scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-6), 8.0),
}


@pytest.mark.every_backend
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_update_starts_from_the_optimizers_real_state(name, tmp_path):
    if (name, BACKEND) == ("Nadam", "torch"):
        pytest.skip("Keras's Nadam raises there for weights in bfloat16")
    model = compiled(head(use_bias=False), optimizer=OPTIMIZERS[name]())
    model.fit(X, Y, batch_size=4, verbose=0)
    report = kd.compare(model, X, "bfloat16", y=Y)
    (before,) = model.get_weights()
    model.train_on_batch(X, Y)
    assert report.culprit.name == "update:head/kernel"
    change = model.get_weights()[0] - before
    np.testing.assert_allclose(reference_of(whole_script(report, tmp_path)), change, 0.01, 1e-7)


@only_on("tensorflow")
def test_a_loss_function_gets_its_labels_as_keras_hands_them_over(tmp_path):
    model, y = compiled(layers.Dense(1), loss=off_loss), np.arange(16)
    script = whole_script(kd.compare(model, X, "graph", y=y), tmp_path)
    assert reference_of(script) == pytest.approx(model.evaluate(X, y, verbose=0) / 1.05)
    assert run_here(script)[0] == 1


@pytest.mark.every_backend
def test_the_gradient_of_one_weighted_loss_among_several(tmp_path):
    inputs = keras.Input(X.shape[1:])
    model = keras.Model(inputs, [layers.Dense(3, name=name)(inputs) for name in "ab"])
    model.compile("sgd", {"a": "mse", "b": SteepLoss()}, loss_weights={"a": 1.0, "b": 8.0})
    report = kd.compare(model, X, "mixed_float16", y=[Y, -Y], sample_weight=np.linspace(1, 2, 16))
    assert (report.culprit.name, report.culprit.phase) == ("loss:b", "backward")
    assert_fails_until_mended(report, tmp_path)


@pytest.mark.every_backend
def test_a_plain_operation_is_called_through_keras_ops(tmp_path):
    inputs = keras.Input((6,))
    model = keras.Model(inputs, ops.sum(layers.Rescaling(300.0)(inputs), axis=1))
    report = kd.compare(model, 100 + X, "mixed_float16")
    assert report.culprit.kind == "Sum"
    assert_fails_until_mended(report, tmp_path, 'make("float16")', 'make("float32")')


@pytest.mark.slow
@pytest.mark.every_backend
def test_a_reproducer_is_small_and_fails_in_a_new_process(tmp_path):
    report = kd.compare(*cases.f16_unit_norm_overflow(), "mixed_float16")
    script = pickle.loads(pickle.dumps(report)).reproducer(tmp_path / "new" / "bug.py")
    text = script.read_text()
    assert [path.name for path in script.parent.iterdir()] == ["bug.py"]
    assert len(text.splitlines()) < 40
    assert "kerasdebug" not in text
    assert "Dense" not in text
    inputs = {}
    exec(next(x for x in text.splitlines() if x.startswith("x = ")), {"np": np}, inputs)
    assert inputs["x"].size <= 2
    assert np.square(inputs["x"]).sum() > np.finfo("float16").max
    code, printed = run_here(script)
    assert (code, keras.__version__ in printed, "reference:" in printed) == (1, True, True)
    assert run_here(edited(script, '"mixed_float16"', '"mixed_bfloat16"'))[0] == 0


class Steep(layers.Layer):
    def call(self, x):
        return x * (1 + 4000 * (gain(x) - 1))


def test_a_fault_that_is_only_partly_mended_still_fails(tmp_path):
    script = whole_script(kd.compare(chain(X, Steep()), X, "mixed_float16"), tmp_path)
    assert run_here(edited(script, "FACTOR = 1.25", "FACTOR = 1.01"))[0] == 1
    assert run_here(edited(script, "FACTOR = 1.01", "FACTOR = 1.0"))[0] == 0


@pytest.mark.slow
@only_on("tensorflow")
def test_the_command_writes_one_for_two_backends(tmp_path, capsys):
    model, x = cases.torch_bicubic()
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", x)
    script = tmp_path / "bug.py"
    given = [str(tmp_path / "model.keras"), "--target", "torch", "--input", str(tmp_path / "x.npy")]
    assert main(["compare", *given, "--reproducer", str(script)]) == 1
    assert "It was run, and reproduces the fault." in capsys.readouterr().err
    done = run_without_kerasdebug(script)
    assert (done.returncode, done.stdout.endswith(DIFFER)) == (1, True)


@pytest.mark.slow
@only_on("tensorflow")
def test_a_script_that_does_not_show_the_fault_says_so(tmp_path, monkeypatch):
    model = chain(X, layers.Dense(3))
    original = layers.Dense.call
    # A new process doesn't have this patch.
    monkeypatch.setattr(layers.Dense, "call", lambda layer, x, **_: original(layer, x) * gain(x))
    report = kd.compare(model, X, "mixed_float16")
    with pytest.warns(
        kd.KerasDebugWarning, match="does not reproduce the fault: the two sides agree"
    ):
        script = report.reproducer(tmp_path / "bug.py")
    assert "does NOT reproduce" in script.read_text()


@pytest.mark.thorough
@only_on("tensorflow")
@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_every_real_fault_has_a_script_that_fails_in_a_new_process(case, tmp_path):
    if not case.is_present:
        pytest.skip("this Keras or this processor doesn't have the fault")
    assert try_case(case, tmp_path).fails


@only_on("tensorflow")
@pytest.mark.parametrize(
    "name", ["int8_concat_ranges", "litert_softplus_overflow", "onnx_global_max_nan"]
)
def test_a_script_converts_the_layer_for_its_runtime(name, tmp_path):
    (case,) = (x for x in cases.CASES if x.name == name)
    code, printed = run_here(whole_script(kd.compare(*case.build(), case.target), tmp_path))
    assert (code, printed.endswith(DIFFER)) == (1, True)


def test_a_recording_is_written_as_its_values(tmp_path):
    path = kd.record(chain(X, layers.Rescaling(2.0)), X, tmp_path / "run.kdrec")
    report = kd.verify(path, chain(X, layers.Rescaling(2.5)))
    assert_fails_until_mended(report, tmp_path, "scale=2.5", "scale=2.0")


class Noisy(layers.Layer):
    def call(self, x):
        return x * gain(x) + 1e-3 * keras.random.normal(x.shape[1:], dtype=x.dtype, seed=1)


@pytest.mark.parametrize(
    ("layer", "target", "path", "message"),
    [
        (layers.ReLU, "mixed_float16", "bug.py", "No row is at fault"),
        (lambda: BadGradient(2.0, "float16"), "mixed_float16", "bug.txt", "must end in .py"),
        (Noisy, "mixed_float16", "bug.py", "it draws random numbers"),
        (lambda: layers.Softmax(0), "single", "bug.py", "faults of the model, not of a library"),
        (layers.ReLU, chain(X, layers.ReLU(0.5)), "bug.py", "two sides are different models"),
    ],
)
def test_what_has_no_reproducer_says_why(layer, target, path, message, tmp_path):
    report = kd.compare(chain(X, layer()), X, target, gradients=target == "mixed_float16")
    with pytest.raises(kd.UsageError, match=message):
        report.reproducer(tmp_path / path)
    assert not [*Path(tmp_path).iterdir()]
