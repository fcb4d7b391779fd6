"""`DiffHook` names real faults, and nothing else."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from playwright.sync_api import expect

import kerasdebug as kd
from kerasdebug.hooks import DiffHook
from tests.browser import chromium, open_tab, tensorboard
from tests.hooks.training import X, classifier, dense, dropout, new_graph, train


def timeline_of(folder, middle, steps=range(2), old_control_flow=False, **arguments):
    with new_graph(old_control_flow):
        train(classifier(middle=middle), [DiffHook(folder, every_steps=1, **arguments)], steps)
    (timeline,) = kd.read(folder)
    return timeline


def healthy(x):
    with tf.variable_scope("block"):
        x = tf.reshape(x, [-1, 2, 3, 4])
        x = tf.nn.conv2d(x, tf.get_variable("kernel", [2, 2, 4, 4]), 1, "SAME")
        x, _, _ = tf.nn.fused_batch_norm(x, tf.ones([4]), tf.zeros([4]))
        x = tf.reshape(tf.nn.max_pool2d(x, 2, 1, "SAME"), [tf.shape(x)[0], 24])
        for axis in (0, 1):
            mean, variance = tf.nn.moments(x, [axis], keepdims=True)
            x = (x - mean) * tf.rsqrt(variance + 1e-3)
        return dropout(x * tf.nn.softmax(x) + tf.where(x > 0.3, x, tf.tanh(x)))


def overflows_from_step_2(x):
    """Large, yet float16 holds it. Its square it doesn't hold."""
    calls = tf.get_variable("calls", [], initializer=tf.zeros_initializer(), trainable=False)
    x = x * tf.where(calls.assign_add(1) > 2, 1000.0, 1.0)
    with tf.name_scope("norm"):
        return x * tf.rsqrt(tf.reduce_sum(tf.square(x), 1, keepdims=True))


@pytest.mark.parametrize("target", ["mixed_float16", "float64"])
def test_a_healthy_graph_shows_no_fault(tmp_path, target):
    timeline = timeline_of(tmp_path, healthy, [0], target=target)
    for step in timeline.steps:
        timeline.report(step).assert_ok()
    rows = {row.name: row for row in timeline.report(0).layers}
    assert {"hidden/MatMul", "block/Conv2D", "block/moments/mean", "entropy"} <= rows.keys()
    assert not [x for x in rows if any(word in x for word in ("Read", "Init", "save", "gradients"))]
    dtype = target.rpartition("_")[2]
    assert rows["hidden/MatMul"].dtype == dtype
    assert rows["entropy"].dtype == ("float32" if "mixed" in target else dtype)


def test_both_sides_get_the_real_dropout_mask_under_xla_in_bfloat16(tmp_path):
    report = timeline_of(tmp_path, dropout, [0], target="xla+mixed_bfloat16").report(0)
    report.assert_ok(strict=True)
    assert 1e-4 < report.output_error < 0.02


def test_stored_values_are_those_of_the_real_batch_and_of_the_targets_dtype(tmp_path):
    with new_graph():
        model, before = classifier("dataset", resource=False), []
        kernel, hook = tf.trainable_variables()[0], DiffHook(tmp_path, target="float16")
        train(model, [hook], [0], lambda session, _: before.append(session.run(kernel)))
    report = kd.read(tmp_path)[0].report(0)
    values = report.values(next(x.index for x in report.layers if x.name == "hidden/MatMul"))
    product = X[0, values.example].reshape(1, 36) @ before[0]
    np.testing.assert_allclose(values.reference, product, atol=1e-5)
    np.testing.assert_array_equal(values.target, values.target.astype("float16"))
    assert 0 < np.abs(values.target - product).max() < 0.02


@pytest.mark.browser
def test_an_overflow_is_named_in_the_dashboard_and_its_heirs_are_cleared(tmp_path, capsys):
    timeline = timeline_of(tmp_path, overflows_from_step_2, range(3), target="mixed_float16")
    assert timeline.first_fault_step == 2
    assert [(x.name, x.verdict) for x in timeline.report(2).faults] == [
        ("norm/Square", "nonfinite")
    ]
    answer = "norm/Square overflows in float16 from step 2"
    assert answer in capsys.readouterr().out
    logs = tensorboard("--logdir", tmp_path)
    with logs as server, chromium() as browser, open_tab(browser, server.url) as tab:
        expect(tab.frame.locator("#answer")).to_contain_text(answer)
        tab.settle()
        assert tab.errors == []


def test_keeping_the_scope_in_float32_clears_the_overflow(tmp_path):
    arguments = {"target": "mixed_float16", "keep_float32": "norm"}
    timeline = timeline_of(tmp_path, overflows_from_step_2, range(3), **arguments)
    timeline.report(2).assert_ok(strict=True)


def test_a_graph_that_is_in_float16_itself_is_checked_against_float32(tmp_path):
    def in_half(x):
        x = dense(tf.cast(x, "float16"), 24, "half")
        return tf.cast(tf.minimum(tf.exp(x + 12, name="planted"), 1) * x, "float32")

    with new_graph():
        model = classifier(middle=in_half)
        train(model, [DiffHook(tmp_path)], [0])
    report = kd.read(tmp_path)[0].report(0)
    assert report.target.words == "tensorflow+cpu+graph+float16"
    assert [(x.name, x.symptom) for x in report.faults] == [("planted", "overflows in float16")]


def test_cancellation_that_float32_survives_is_a_fault_in_16_bits(tmp_path):
    def one_pass_variance(x):
        squares, mean = (tf.reduce_mean(y, 1, True) for y in (tf.square(x + 30), x + 30))
        return x * tf.subtract(squares, tf.square(mean), name="planted")

    report = timeline_of(tmp_path, one_pass_variance, [0], target="mixed_bfloat16").report(0)
    assert [(x.name, x.verdict) for x in report.faults] == [("planted", "precision")]


def test_an_operation_that_xla_computes_differently_is_wrong(tmp_path):
    def casts_out_of_range(x):
        # XLA saturates at the largest integer, where the plain kernel gives the smallest.
        return x + tf.cast(tf.cast(x * 1e12, "int32", name="planted"), "float32") * 1e-12

    report = timeline_of(tmp_path, casts_out_of_range, [0], target="xla").report(0)
    assert [(x.name, x.verdict) for x in report.faults] == [("planted", "wrong")]


@pytest.mark.parametrize("old", [True, False], ids=["old", "new"])
def test_loops_and_branches_are_unchecked_and_the_rest_is_checked(tmp_path, old):
    def middle(x):
        x = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, tf.tanh(x)), (0, x))[1]
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x), lambda: tf.cos(x))

    report = timeline_of(tmp_path, middle, steps=[0], old_control_flow=old).report(0)
    report.assert_ok()
    names = {"while/Tanh", "cond/Sin", "cond/Cos"} if old else {"while", "cond"}
    assert {x.name for x in report.unchecked} == names
    assert {"hidden/MatMul", "logits/MatMul"} <= {x.name for x in report.layers}
    assert all("while_loop" in x.cause for x in report.unchecked)


def test_an_operation_with_no_kernel_on_the_target_is_unchecked_with_one_warning(tmp_path):
    def normalized(x):
        return tf.reshape(tf.nn.lrn(tf.reshape(x, [-1, 1, 1, 24]), name="lrn"), [-1, 24])

    with pytest.warns(kd.KerasDebugWarning, match="lrn is unchecked.*(?i:kernel)") as caught:
        report = timeline_of(tmp_path, normalized, target="bfloat16").report(1)
    assert sum(x.category is kd.KerasDebugWarning for x in caught) == 1
    assert [x.name for x in report.unchecked] == ["lrn"]
    report.assert_ok()


def test_a_target_that_compiles_nothing_is_an_error(tmp_path):
    tf.config.run_functions_eagerly(True)
    try:
        with pytest.raises(kd.UsageError, match="nothing was compiled"):
            timeline_of(tmp_path, tf.tanh, target="xla")
    finally:
        tf.config.run_functions_eagerly(False)


def test_a_run_that_is_all_nan_is_no_pass(tmp_path, capsys):
    report = timeline_of(tmp_path, lambda x: x * np.nan, [0], target="xla").report(0)
    assert (report.ok, report.output.verdict) == (False, "unchecked")
    assert "logits/MatMul" in {x.name for x in report.unchecked}
    assert "no fault" not in capsys.readouterr().out
