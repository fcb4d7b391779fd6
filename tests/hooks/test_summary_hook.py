"""What `SummaryHook` logs is what the step computed."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import kerasdebug as kd
from kerasdebug.hooks import SummaryHook
from tests.hooks.training import STEPS, classifier, dropout, new_graph, train
from tests.summaries.reading import Logged, assert_histogram


def train_and_expect(model, hook, steps=range(3), **tensors):
    """Before each step, run `tf.gradients` and these tensors on its batch."""
    weights, expected = tf.trainable_variables(), {}
    for weight, gradient in zip(weights, tf.gradients(model.loss, weights), strict=True):
        tensors[weight.op.name] = weight
        tensors[f"{weight.op.name}/gradients"] = tf.convert_to_tensor(gradient)

    def expect(session, step):
        expected[step] = session.run(tensors, model.feeds(step))

    train(model, [hook], steps, expect)
    return expected


def assert_all_logged(folder, expected):
    logged = Logged(folder / "summaries")
    for step, tensors in expected.items():
        for tag, values in tensors.items():
            assert_histogram(logged, tag, step, values)


def clipped(loss, step):
    weights = tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 0.01)
    return tf.train.AdamOptimizer().apply_gradients(zip(gradients, weights, strict=True), step)


def by_hand(loss, step):
    weights = tf.trainable_variables()
    gradients = tf.tuple(tf.gradients(loss, weights))
    updates = [w.assign(w - 0.1 * g) for w, g in zip(weights, gradients, strict=True)]
    with tf.control_dependencies(updates):
        return step.assign_add(1)


@pytest.mark.parametrize(("resource", "update"), [(False, None), (True, clipped), (False, by_hand)])
def test_values_are_from_before_the_update_and_before_clipping(tmp_path, resource, update):
    with new_graph():
        model = classifier(resource=resource, update=update)
        found = {"hidden/activations": model.hidden, "logits/activations": model.logits}
        expected = train_and_expect(model, SummaryHook(tmp_path, every_steps=1), **found)
    assert_all_logged(tmp_path, expected)


@pytest.mark.parametrize(("resource", "optimizer"), [(True, "Adam"), (False, "GradientDescent")])
def test_an_embeddings_sparse_gradient_is_logged_whole(tmp_path, resource, optimizer):
    def embedded(x):
        table = tf.get_variable("table", [9, 24], use_resource=resource)
        return x + tf.gather(table, np.arange(16) % 5)

    with new_graph():
        update = getattr(tf.train, f"{optimizer}Optimizer")(0.1).minimize
        model = classifier(resource=resource, middle=embedded, update=update)
        expected = train_and_expect(model, SummaryHook(tmp_path, every_steps=1), range(2))
    assert_all_logged(tmp_path, expected)


@pytest.mark.parametrize("old", [True, False], ids=["old", "new"])
def test_gradients_pass_through_loops_and_branches(tmp_path, old):
    def middle(x):
        x = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, tf.tanh(x)), (0, x))[1]
        return tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: -x)

    with new_graph(old):
        expected = train_and_expect(classifier(middle=middle), SummaryHook(tmp_path, every_steps=1))
    assert_all_logged(tmp_path, expected)


def test_the_gradient_is_that_of_the_real_dropout_mask(tmp_path):
    with new_graph():
        update = tf.train.GradientDescentOptimizer(1.0).minimize
        model, before = classifier("dataset", middle=dropout, update=update), []
        kernel = tf.trainable_variables()[0]
        hooks = [SummaryHook(tmp_path)]
        after = train(model, hooks, [0], lambda session, _: before.append(session.run(kernel)))
    change = before[0] - after["hidden/kernel"]
    assert_histogram(Logged(tmp_path / "summaries"), "hidden/kernel/gradients", 0, change)


def test_losses_rate_images_and_graph_are_found_and_the_average_sees_every_batch(tmp_path):
    with new_graph():
        model = classifier()
        hook = SummaryHook(tmp_path, save_summaries_steps=5)
        terms = {"total": model.loss, "entropy": model.entropy, "decay": model.decay}
        expected = train_and_expect(model, hook, range(STEPS), hidden=model.hidden, **terms)
    logged = Logged(tmp_path / "summaries")
    for term in terms:
        values = [expected[step][term] for step in range(STEPS)]
        average = np.average(values, weights=0.9 ** np.arange(STEPS)[::-1])
        assert logged[f"loss/{term}_raw"] == pytest.approx({0: values[0], 5: values[5]}, 1e-5)
        assert logged[f"loss/{term}_average"][5] == pytest.approx(average, 1e-5)
    assert logged["learning_rate"] == pytest.approx({0: 0.1, 5: 0.1 / 32})
    assert logged["hidden/sparsity"][5] == pytest.approx(np.mean(expected[5]["hidden"] == 0))
    assert len(logged["images"][0]) == 2 + 3
    assert logged.graph()["hidden/MatMul"].op == "MatMul"


def test_a_queues_fill_is_its_share_of_the_capacity(tmp_path):
    with new_graph():
        model = classifier()
        enqueue = tf.FIFOQueue(4, ["int32"], name="waiting").enqueue(1)
        hooks = [SummaryHook(tmp_path, every_steps=1)]
        train(model, hooks, range(2), lambda session, _: session.run(enqueue))
    assert Logged(tmp_path / "summaries")["input/waiting/fill"] == {0: 0.25, 1: 0.5}


def test_given_tensors_replace_those_that_would_be_found(tmp_path):
    with new_graph():
        model = classifier()
        bias, squares = tf.trainable_variables()[-1], tf.square(model.hidden)
        hook = SummaryHook(
            tmp_path,
            activations={"squares": squares},
            loss=model.entropy,
            grads_and_vars=[(tf.gradients(model.loss, bias)[0], bias)],
            images=model.x[:1, :2],
        )
        expected = train_and_expect(model, hook, [0], squares=squares, entropy=model.entropy)[0]
    logged = Logged(tmp_path / "summaries")
    assert_histogram(logged, "squares/activations", 0, expected["squares"])
    assert_histogram(logged, "logits/bias/gradients", 0, expected["logits/bias/gradients"])
    assert logged["loss/total_raw"][0] == pytest.approx(expected["entropy"])
    assert list(logged["images"][0][:2]) == [b"6", b"2"]
    assert not {"hidden/activations", "hidden/bias/gradients"} & logged.tags


def test_an_update_inside_a_cond_is_training_and_its_hidden_gradients_are_mentioned(tmp_path):
    def guarded(loss, step):
        optimizer = tf.train.GradientDescentOptimizer(0.1)
        pairs = optimizer.compute_gradients(loss)
        return tf.cond(tf.is_finite(loss), lambda: optimizer.apply_gradients(pairs, step), tf.no_op)

    with new_graph(), pytest.warns(kd.KerasDebugWarning, match="Pass grads_and_vars="):
        train(classifier(update=guarded), [SummaryHook(tmp_path, every_steps=2)])
    assert list(Logged(tmp_path / "summaries")["loss/total_raw"]) == [0, 2, 4]
