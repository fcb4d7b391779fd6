"""Small compiled models, with faults that can be planted in each part of their training step."""

import keras
import numpy as np
from keras import layers, ops

from tests.support import BACKEND, TRACED, chain, normal

X, Y = normal(16, 6), normal(16, 3, seed=2)
CLASSES = np.arange(16) % 3
# A target that runs each part in another way than the reference, and on which a fault is planted.
ELSEWHERE = "jax" if BACKEND == "torch" else TRACED


def is_elsewhere():
    """Whether this code runs on another backend than the tests', or is being traced."""
    if keras.backend.backend() != BACKEND:
        return True
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return not tf.executing_eagerly()
    return BACKEND == "jax" and "Tracer" in type(ops.zeros(()) + 1).__name__


def gain():
    return 1.05 if is_elsewhere() else 1.0


def compiled(*stack, x=X, optimizer="sgd", loss="mse", **options):
    stack = stack or (layers.Dense(5, "tanh", name="hidden"), layers.Dense(3, name="head"))
    model = chain(x, *stack)
    model.compile(optimizer, loss, **options)
    return model


def off_loss(y, predictions):
    return gain() * ops.mean(ops.square(y - predictions), -1)


def off_gradient_loss(y, predictions):
    loss = ops.mean(ops.square(y - predictions), -1)
    return loss + (gain() - 1) * (loss - ops.stop_gradient(loss))


class OffRegularizer(keras.regularizers.Regularizer):
    def __call__(self, weight):
        return gain() * 1e-6 * ops.sum(ops.square(weight))


class OffConstraint(keras.constraints.Constraint):
    def __call__(self, weight):
        return ops.clip(weight, -0.3 * gain(), 0.3 * gain())


class OffOptimizer(keras.optimizers.Adam):
    """It has an argument that its config lacks."""

    def __init__(self, victim, learning_rate=0.01, **options):
        super().__init__(learning_rate, **options)
        self.victim = victim

    def update_step(self, gradient, variable, learning_rate):
        factor = gain() if tuple(variable.shape) == self.victim else 1
        super().update_step(gradient, variable, learning_rate * factor)


class OffMean(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight(
            shape=shape[-1:], initializer="ones", trainable=False, name="mean"
        )

    def call(self, x, training=False):
        if training:
            self.mean.assign_add(0.01 * gain() * (ops.mean(x, 0) - self.mean))
        return x * 2


class OffStateCell(layers.SimpleRNNCell):
    """Its second state is handed on, but reaches no output."""

    def __init__(self):
        super().__init__(3)
        self.state_size = [3, 3]

    def get_initial_state(self, batch_size=None):
        return [ops.zeros((batch_size, 3))] * 2

    def call(self, x, states, training=False):
        output, _ = super().call(x, states[:1])
        return output, [output, output * self.factor]


class OffRNN(layers.RNN):
    def __init__(self):
        super().__init__(OffStateCell(), stateful=True, name="rnn")

    def call(self, sequences, initial_state=None, training=False):
        self.cell.factor = gain()
        return super().call(sequences, training=training)


class OffPenalty(layers.Layer):
    def call(self, x):
        self.add_loss(gain() * 1e-3 * ops.mean(ops.square(x)))
        return x * 2


def stateful():
    x = normal(16, 4, 2)
    model = keras.Sequential([keras.Input(batch_shape=x.shape), OffRNN()])
    model.compile("sgd", "mse")
    return model, x


def head(**options):
    return layers.Dense(3, name="head", **options)


# For each planted fault: a function that returns the model and its batch, and the row at fault.
PLANTED = {
    "loss": (lambda: (compiled(loss=off_loss), X), "loss:off_loss"),
    "gradient": (lambda: (compiled(loss=off_gradient_loss), X), "loss:off_gradient_loss"),
    "regularizer": (
        lambda: (compiled(head(kernel_regularizer=OffRegularizer())), X),
        "loss:regularizer:head/kernel",
    ),
    "added loss": (lambda: (compiled(head(), OffPenalty(name="vae")), X), "loss:add_loss:vae"),
    "constraint": (
        lambda: (compiled(head(kernel_constraint=OffConstraint())), X),
        "update:head/kernel",
    ),
    "update": (lambda: (compiled(optimizer=OffOptimizer((5,))), X), "update:hidden/bias"),
    "moving mean": (lambda: (compiled(head(), OffMean(name="norm")), X), "state:norm/mean"),
    "RNN state": (stateful, "state:rnn/rnn_state#2"),
    "metric": (lambda: (compiled(metrics=["mae", off_loss]), X), "metric:off_loss"),
}
