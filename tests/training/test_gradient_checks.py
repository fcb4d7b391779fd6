"""During `fit`, gradients come from the real loss, at the real loss scale."""

import keras
import numpy as np
import pytest
from keras import layers

import kerasdebug as kd
from kerasdebug.checker.backward.flow import FlowFinder
from tests import zoo
from tests.support import BadGradient, normal, policy, seeded

pytestmark = pytest.mark.every_backend

X, Y = normal(16, 6), normal(16, 2, seed=2)


def stack(*middle):
    first, last = layers.Dense(8, name="first"), layers.Dense(2, name="last")
    return seeded(keras.Sequential([keras.Input((6,)), first, *middle, last]))


def first_report(model, logs, x=X, y=Y, sample_weight=None, **options):
    callback = kd.DiffCallback(logs, every_steps=100, **options)
    fitting = {"batch_size": len(x), "shuffle": False, "verbose": 0}
    model.fit(x, y, sample_weight=sample_weight, callbacks=[callback], **fitting)
    return kd.read(logs)[0].report(0)


@pytest.fixture
def flows(monkeypatch):
    seen, find = [], FlowFinder.find
    monkeypatch.setattr(FlowFinder, "find", lambda *args: seen.append(find(*args)) or seen[-1])
    return seen


def test_a_backward_fault_is_told_and_stored(tmp_path, capsys):
    model = stack(BadGradient(2.0, "bfloat16", name="planted"))
    model.compile("sgd", "mse")
    report = first_report(model, tmp_path, target="mixed_bfloat16")
    assert [(fault.name, fault.phase) for fault in report.faults] == [("planted", "backward")]
    assert report.culprit.own_error == pytest.approx(1, abs=0.01)
    assert "step 0: planted loses its gradient's precision" in capsys.readouterr().out


def test_the_output_gradient_is_the_real_loss_at_the_real_scale(tmp_path, flows):
    with policy("mixed_float16"):
        model = stack()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 64.0), "mse")
    first, bias, last, _ = model.get_weights()
    weights = np.float32(np.arange(16) / 8)
    first_report(model, tmp_path, sample_weight=weights).assert_ok(strict=True)
    expected = 64 * 2 * ((X @ first + bias) @ last - Y) * weights[:, None] / Y.size
    of_the_model = next(x for x in flows if any(slot.row == "last" for slot in x.gradients))
    (start,) = of_the_model.start.values()
    np.testing.assert_allclose(start, expected, rtol=1e-4, atol=1e-5)


def test_a_custom_step_gives_its_own_loss(tmp_path, flows):
    model, x, y, _ = zoo.custom_step()
    model.encoder.get_layer("drop").rate = 0.0
    code, code_bias, out, out_bias = model.get_weights()
    model.compile("sgd")
    report = first_report(model, tmp_path, x, y, target="mixed_bfloat16")
    assert report.layers[0].backward.verdict == "ok"
    at_output = 2 * ((x / 1e5 @ code + code_bias) @ out + out_bias - y) / y.size
    found = {slot.row: gradient for slot, gradient in flows[0].gradients.items() if "out" in slot}
    np.testing.assert_allclose(found["decoder/out"], at_output, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(found["encoder/code"], at_output @ out.T, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("scale", "loss_weight", "found"),
    [(None, 1e-9, ["last", "loss:mse"]), (2.0**15, 1e-7, []), (2.0**30, 1.0, [])],
    ids=["unscaled gradients vanish", "scaling saves them", "an overflow that scaling skips"],
)
def test_the_loss_scale_decides(tmp_path, scale, loss_weight, found):
    with policy("mixed_float16"):
        model = stack(layers.Activation("tanh"))
    optimizer = keras.optimizers.SGD()
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer, scale) if scale else optimizer
    model.compile(optimizer, "mse", loss_weights=loss_weight, auto_scale_loss=False)
    report = first_report(model, tmp_path)
    assert [fault.name for fault in report.faults] == found
    assert not found or "LossScaleOptimizer" in report.culprit.cause
    assert found or not report.unchecked


def test_a_gradient_that_training_never_takes_is_not_judged(tmp_path):
    planted = BadGradient(np.nan, "float16", name="planted")
    model = keras.Sequential([keras.Input((6,)), planted, layers.Dense(2)])
    model.compile("sgd", "mse")
    report = first_report(model, tmp_path, target="mixed_float16")
    assert report.ok
    assert [layer.backward is None for layer in report.layers] == [True, False]
