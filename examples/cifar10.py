"""The network of TensorFlow's classic CIFAR-10 tutorial, with both callbacks.

Keras downloads CIFAR-10 (Krizhevsky, 2009) on first use. `--data digits` needs no download.
"""

import argparse

import keras
import numpy as np
from keras import layers, ops

import kerasdebug as kd

SIDE = 24


@keras.saving.register_keras_serializable("examples")
class LocalResponseNormalization(layers.Layer):
    """Divides each channel by the energy of its nine nearest channels."""

    def call(self, x):
        channels = np.arange(x.shape[-1])
        nearby = np.abs(channels[:, None] - channels) <= 4
        energy = ops.matmul(ops.square(x), ops.cast(nearby, x.dtype))
        return x * ops.power(1.0 + energy * (0.001 / 9), -0.75)


def build_model() -> keras.Model:
    decay = keras.regularizers.L2(0.002)
    model = keras.Sequential(
        [
            keras.Input((SIDE, SIDE, 3)),
            layers.Conv2D(64, 5, padding="same", activation="relu", name="conv1"),
            layers.MaxPooling2D(3, 2, padding="same", name="pool1"),
            LocalResponseNormalization(name="norm1"),
            layers.Conv2D(64, 5, padding="same", activation="relu", name="conv2"),
            LocalResponseNormalization(name="norm2"),
            layers.MaxPooling2D(3, 2, padding="same", name="pool2"),
            layers.Flatten(name="flatten"),
            layers.Dense(384, activation="relu", kernel_regularizer=decay, name="local3"),
            layers.Dense(192, activation="relu", kernel_regularizer=decay, name="local4"),
            layers.Dense(10, name="softmax_linear"),
        ],
        name="cifar10",
    )
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 136_500, 0.1, staircase=True)
    model.compile(
        keras.optimizers.SGD(rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def load_data(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Central crops, each standardized by itself."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        x, y = np.kron(digits.images[..., None], np.ones((1, 3, 3, 3))), digits.target
    else:
        (x, y), _ = keras.datasets.cifar10.load_data()
        x = x[:, 4:-4, 4:-4]
    x = x.astype("float32")
    x -= x.mean(axis=(1, 2, 3), keepdims=True)
    return x / np.maximum(x.std(axis=(1, 2, 3), keepdims=True), 1e-3), y.reshape(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["cifar10", "digits"], default="cifar10")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--every-steps", type=int, help="the default is 100")
    parser.add_argument("--log-dir", default="logs")
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    x, y = load_data(args.data)
    callbacks = [
        kd.SummaryCallback(args.log_dir, every_steps=args.every_steps),
        kd.DiffCallback(args.log_dir),
    ]
    build_model().fit(x, y, batch_size=128, epochs=args.epochs, callbacks=callbacks)


if __name__ == "__main__":
    main()
