"""What only a real accelerator can show. `make test-gpu` runs these alone."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from kerasdebug.capture.backend import load_backend
from kerasdebug.summaries import tensors
from tests import zoo
from tests.summaries.reading import Logged, assert_histogram
from tests.support import BACKEND, BadGradient, OverflowsInFloat16, chain, normal, to_numpy
from tests.training.fitting import fit

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.every_backend,
    pytest.mark.skipif("gpu:0" not in load_backend().devices(), reason=f"{BACKEND} sees no GPU"),
]
COMPILED = "gpu" if BACKEND == "torch" else "gpu+xla"
WIDE = normal(64, 512)


@contextlib.contextmanager
def tf32(is_on):
    if BACKEND == "jax":
        import jax

        with jax.default_matmul_precision("tensorfloat32" if is_on else "highest"):
            yield
    elif BACKEND == "torch":
        import torch

        switches = torch.backends.cuda.matmul, torch.backends.cudnn
        before = [switch.allow_tf32 for switch in switches]
        for switch in switches:
            switch.allow_tf32 = is_on
        try:
            yield
        finally:
            for switch, value in zip(switches, before, strict=True):
                switch.allow_tf32 = value
    else:
        from tensorflow import config

        before = config.experimental.tensor_float_32_execution_enabled()
        config.experimental.enable_tensor_float_32_execution(is_on)
        try:
            yield
        finally:
            config.experimental.enable_tensor_float_32_execution(before)


@pytest.mark.parametrize("target", ["gpu", COMPILED + "+mixed_float16", "gpu+mixed_bfloat16"])
@pytest.mark.parametrize("build", [zoo.sequential, zoo.branching, zoo.recurrent, zoo.attention])
def test_a_healthy_model_agrees_with_the_cpu(build, target):
    keras.utils.set_random_seed(0)
    model, x, _, _ = build()
    report = kd.compare(model, x, target, training=True)
    report.assert_ok()
    assert report.target.hardware != report.reference.hardware


@pytest.mark.parametrize("is_on", [True, False])
def test_a_convnet_agrees_with_tf32_on_and_off(is_on):
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2((64, 64, 3), 0.35, weights=None, classes=10)
    with tf32(is_on):
        report = kd.compare(model, normal(8, 64, 64, 3), COMPILED, training=True)
    assert not report.faults
    assert len(report.unchecked) < 0.05 * len(report.layers)


def test_the_limits_follow_what_tf32_really_does():
    model = chain(WIDE, layers.Dense(512))
    exact = WIDE.astype("float64") @ to_numpy(model.layers[-1].kernel)
    for is_on in (False, True):
        with tf32(is_on):
            error = np.linalg.norm(to_numpy(model(WIDE)) - exact) / np.linalg.norm(exact)
            report = kd.compare(model, WIDE, "gpu")
        report.assert_ok(strict=True)
        assert ("TF32" in str(report.target)) == (error > 2**-16)
        assert error < report.layers[0].forward.limit


def test_planted_faults_are_named_in_their_phase():
    stack = [BadGradient(2.0, "float16", name="slope"), OverflowsInFloat16(name="exp")]
    model = chain(WIDE, layers.Dense(8), *stack, layers.Dense(2))
    report = kd.compare(model, WIDE, "gpu+mixed_float16", gradients=True)
    assert [(x.name, x.phase) for x in report.faults] == [("slope", "backward"), ("exp", "forward")]


def test_statistics_are_taken_on_the_device(tmp_path):
    values = normal(1 << 20)
    with (
        mock.patch.object(tensors, "as_array", side_effect=AssertionError("copied to the host")),
        kd.SummaryWriter(tmp_path) as writer,
    ):
        writer.histogram("x", keras.ops.convert_to_tensor(values) * 1, 0)
    assert_histogram(Logged(tmp_path / "summaries"), "x", 0, values)


def test_training_is_bit_identical(tmp_path):
    plain = fit([], zoo.branching)
    if fit([], zoo.branching) != plain:
        pytest.skip("this GPU's kernels don't repeat themselves, even unwatched")
    watching = [
        kd.DiffCallback(tmp_path, every_steps=2),
        kd.SummaryCallback(tmp_path, every_steps=2),
    ]
    assert fit(watching, zoo.branching) == plain
    (timeline,) = kd.read(tmp_path)
    assert "+gpu+" in timeline.target.words
    assert timeline.first_fault_step is None


def test_a_logged_step_copies_no_activation_to_the_host(tmp_path):
    """That is what makes it cheap. Its time is in `benchmarks.summaries`."""
    model = chain(WIDE, layers.Dense(2048, "relu"), layers.Dense(1))
    model.compile("sgd", "mse")
    sizes, as_array = [], tensors.as_array

    def measured(tensor):
        sizes.append((array := as_array(tensor)).size)
        return array

    with mock.patch.object(tensors, "as_array", measured):
        callback = kd.SummaryCallback(tmp_path, every_steps=1)
        model.fit(WIDE, WIDE[:, :1], batch_size=64, epochs=2, verbose=0, callbacks=[callback])
    assert len(Logged(tmp_path / "summaries")[f"{model.layers[1].name}/activations"]) == 2
    assert max(sizes, default=0) < 64 * 2048 / 10
