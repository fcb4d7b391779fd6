"""A custom `train_step` may leave a whole network alone on purpose, as it does a teacher."""

import keras
import pytest
from keras import layers, ops

import kerasdebug as kd
from tests.support import BACKEND, normal, only_on

pytestmark = [pytest.mark.every_backend, only_on("tensorflow", "torch")]


class TwoNetworks(keras.Model):
    """Trains `student` to imitate `teacher`. `choose` picks what the optimizer is given."""

    def __init__(self, choose, **teacher_arguments):
        super().__init__()
        self.teacher, self.student = (
            keras.Sequential(
                [keras.Input((4,)), layers.Dense(4, "tanh", name="a"), layers.Dense(2, name="b")],
                name=name,
            )
            for name in ("teacher", "student")
        )
        self.choose, self.teacher_arguments = choose, teacher_arguments

    def call(self, x):
        wanted = ops.stop_gradient(self.teacher(x, **self.teacher_arguments))
        return self.student(x) - wanted

    def train_step(self, x):
        weights = self.choose(self)
        if BACKEND == "tensorflow":
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = ops.mean(self.call(x) ** 2)
            gradients = tape.gradient(loss, weights)
        else:
            import torch

            loss = ops.mean(self.call(x) ** 2)
            gradients = torch.autograd.grad(loss, [w.value for w in weights], allow_unused=True)
        self.optimizer.apply(list(gradients), weights)
        return {"loss": loss}


def findings_of(model, log_dir):
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(normal(404, 4), batch_size=4, verbose=0, callbacks=[kd.SummaryCallback(log_dir)])
    return [(finding.kind, finding.layer.split("/")[0]) for finding in kd.findings(log_dir)]


def student(model):
    return model.student.trainable_weights


# On torch, `fit` builds the optimizer for every weight, so only the argument shows the intent.
@pytest.mark.parametrize(
    "arguments", [{"training": False}, pytest.param({}, marks=only_on("tensorflow"))]
)
def test_a_teacher_is_no_finding(arguments, tmp_path):
    assert findings_of(TwoNetworks(student, **arguments), tmp_path) == []


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    ("choose", "arguments", "network"),
    [
        (student, {"training": True}, "teacher"),
        (lambda model: model.trainable_weights, {}, "teacher"),
        (lambda model: student(model)[2:], {"training": False}, "student"),
    ],
    ids=["left out, but in training mode", "cut off from the loss", "a layer is left out"],
)
def test_weights_that_were_meant_to_learn_still_are(choose, arguments, network, tmp_path):
    assert findings_of(TwoNetworks(choose, **arguments), tmp_path) == [("no_gradient", network)]
