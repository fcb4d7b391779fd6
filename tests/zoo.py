"""One small healthy model of each kind that `fit` takes. A builder gives (model, x, y, loss)."""

import keras
import numpy as np
from keras import layers, ops

from tests.support import BACKEND, Block, normal, policy

EXAMPLES = 20
Y = normal(EXAMPLES, 2, seed=2)


def padded_ids():
    ids = np.random.default_rng(3).integers(1, 30, (EXAMPLES, 6)).astype("int32")
    ids[::2, 4:] = 0
    return ids


def sequential():
    stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(2)]
    return keras.Sequential([keras.Input((6,)), *stack]), normal(EXAMPLES, 6), Y, "mse"


def unbuilt():
    stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(2)]
    return keras.Sequential(stack), normal(EXAMPLES, 6), Y, "mse"


def already_mixed():
    with policy("mixed_float16"):
        inner = keras.Sequential([layers.Dense(8), layers.Dropout(0.3)])
        stack = [inner, layers.BatchNormalization(), layers.Dense(2, dtype="float32")]
        return keras.Sequential([keras.Input((6,)), *stack]), normal(EXAMPLES, 6), Y, "mse"


class Subclassed(keras.Model):
    def __init__(self, first):
        super().__init__()
        self.first = first
        self.block = Block(layers.Dense(8))
        self.noise = layers.GaussianNoise(0.1)

    def build(self, input_shape):
        self.head = layers.Dense(2)

    def call(self, x, training=False):
        hidden = self.block(self.block(self.first(x) * 0.5))
        self.add_loss(0.01 * ops.mean(ops.cast(hidden, "float32") ** 2))
        return self.head(self.noise(hidden, training=training))


def subclassed():
    return Subclassed(layers.Dense(8)), normal(EXAMPLES, 6), Y, "mse"


def branching():
    """Dict inputs, two outputs, a shared layer, a frozen one, nesting and plain operations."""
    inputs = {name: keras.Input((6,), name=name) for name in ("left", "right")}
    shared, frozen = layers.Dense(8, name="shared"), layers.Dense(8, name="frozen", trainable=False)
    hidden = shared(inputs["left"]) + ops.tanh(shared(inputs["right"]))
    hidden = keras.Sequential([frozen, layers.Dropout(0.2)], name="tower")(hidden)
    outputs = {name: layers.Dense(2, name=name)(hidden) for name in ("a", "b")}
    x = {"left": normal(EXAMPLES, 6), "right": normal(EXAMPLES, 6, seed=4)}
    return keras.Model(inputs, outputs), x, {"a": Y, "b": -Y}, {"a": "mse", "b": "mae"}


def recurrent():
    stack = [
        layers.Embedding(30, 8, mask_zero=True),
        layers.Bidirectional(layers.GRU(4, return_sequences=True)),
        layers.TimeDistributed(layers.Dense(8)),
        layers.LSTM(8, dropout=0.2, recurrent_dropout=0.2),
        layers.Dense(2),
    ]
    return keras.Sequential([keras.Input((6,), dtype="int32"), *stack]), padded_ids(), Y, "mse"


def attention():
    ids = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(30, 8, mask_zero=True)(ids)
    attended = layers.MultiHeadAttention(2, 4, dropout=0.2)(hidden, hidden)
    hidden = layers.LayerNormalization()(layers.Add()([hidden, attended]))
    outputs = layers.Dense(2)(layers.GlobalAveragePooling1D()(hidden))
    return keras.Model(ids, outputs), padded_ids(), Y, "mse"


class TwoPart(keras.Model):
    """It has no `call`: its own step scales the pixels, and calls two networks."""

    def __init__(self):
        super().__init__()
        encoder = [
            keras.Input((6,)),
            layers.Dense(4, name="code"),
            layers.Dropout(0.3, name="drop"),
        ]
        self.encoder = keras.Sequential(encoder, name="encoder")
        decoder = [keras.Input((4,)), layers.Dense(2, name="out")]
        self.decoder = keras.Sequential(decoder, name="decoder")
        self.built = True

    def error(self, x, y):
        code = self.encoder(x / 1e5, training=True)
        return ops.mean(ops.square(self.decoder(code) - y))

    def train_step(self, *arguments):
        return getattr(self, f"{BACKEND}_step")(*arguments)

    def tensorflow_step(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.error(*data)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

    def torch_step(self, data):
        import torch

        self.zero_grad()
        loss = self.error(*data)
        loss.backward()
        with torch.no_grad():
            weights = self.trainable_weights
            self.optimizer.apply([weight.value.grad for weight in weights], weights)
        return {"loss": loss.detach()}

    def jax_step(self, state, data):
        import jax

        trainable, others, optimizer, metrics = state

        def loss_of(values):
            variables = self.trainable_variables + self.non_trainable_variables
            with keras.StatelessScope(zip(variables, [*values, *others], strict=True)) as scope:
                loss = self.error(*data)
            return loss, [scope.get_current_value(v) for v in self.non_trainable_variables]

        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(trainable)
        trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
        return {"loss": loss}, (trainable, others, optimizer, metrics)


def custom_step():
    return TwoPart(), normal(EXAMPLES, 6, scale=1e5), Y, None


class Gan(keras.Model):
    """Two optimizers. The maker's step meets the critic as its own step has just left it."""

    def __init__(self, make_optimizer):
        super().__init__()
        self.maker, self.critic = layers.Dense(6, name="maker"), layers.Dense(1, name="critic")
        self.maker.build((None, 3))
        self.critic.build((None, 6))
        self.seeds = keras.random.SeedGenerator(3)
        self.make_optimizer = make_optimizer
        self.built = True

    def compile(self, *args, **kwargs):
        super().compile(**kwargs)
        self.optimizers = {"critic": self.make_optimizer(), "maker": self.make_optimizer()}
        if BACKEND == "jax":  # All that its step changes must be in the state.
            for name, optimizer in self.optimizers.items():
                optimizer.build(getattr(self, name).trainable_variables)
            self.held = [v for each in self.optimizers.values() for v in each.variables]
            for variable in self.held:
                self._non_trainable_variables.append(variable)

    def loss_of(self, name, x):
        made = self.maker(keras.random.normal((ops.shape(x)[0], 3), seed=self.seeds))
        if name == "maker":
            return ops.mean(ops.softplus(-self.critic(made)))
        return ops.mean(ops.softplus(self.critic(made)) + ops.softplus(-self.critic(x)))

    def train_step(self, *arguments):
        if BACKEND == "jax":
            return self.jax_step(*arguments)
        logs = {}
        for name, optimizer in self.optimizers.items():
            variables = getattr(self, name).trainable_variables
            if BACKEND == "tensorflow":
                import tensorflow as tf

                with tf.GradientTape() as tape:
                    loss = self.loss_of(name, arguments[0][0])
                optimizer.apply_gradients(
                    zip(tape.gradient(loss, variables), variables, strict=True)
                )
            else:
                import torch

                self.zero_grad()
                loss = self.loss_of(name, arguments[0][0])
                loss.backward()
                with torch.no_grad():
                    optimizer.apply([variable.value.grad for variable in variables], variables)
            logs[f"{name}_loss"] = ops.stop_gradient(loss)
        return logs

    def jax_step(self, state, data):
        import jax

        groups = (self.trainable_variables, self.non_trainable_variables)
        variables = [*groups[0], *groups[1]]
        values, logs = dict(zip(map(id, variables), [*state[0], *state[1]], strict=True)), {}
        for name, optimizer in self.optimizers.items():
            own = [id(variable) for variable in getattr(self, name).trainable_variables]

            def loss_of(weights, name=name, own=own, values=values):
                current = {**values, **dict(zip(own, weights, strict=True))}
                with keras.StatelessScope([(v, current[id(v)]) for v in variables]) as scope:
                    loss = self.loss_of(name, data[0])
                return loss, scope.get_current_value(self.seeds.state)

            weights = [values[key] for key in own]
            (loss, seeds), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
            slots = [id(variable) for variable in optimizer.variables]
            weights, new = optimizer.stateless_apply([values[k] for k in slots], gradients, weights)
            values |= zip(
                [*own, *slots, id(self.seeds.state)], [*weights, *new, seeds], strict=True
            )
            logs[f"{name}_loss"] = loss
        return logs, (*([values[id(v)] for v in group] for group in groups), *state[2:])


def gan():
    return Gan(lambda: keras.optimizers.Adam(0.01)), normal(EXAMPLES, 6), Y, None


CALLABLE = [sequential, unbuilt, already_mixed, subclassed, branching, recurrent, attention]
ALL = [*CALLABLE, custom_step, gan]
