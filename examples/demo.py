"""Trains a small digit classifier in mixed precision, and meets a real fault on the way.

Nothing is injected. As the weights grow, the sum of squares inside UnitNormalization passes
float16's largest value. Those examples silently become zeros and the loss stops falling, with no
NaN anywhere.
"""

import argparse

import keras
from sklearn.datasets import load_digits

import kerasdebug as kd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log-dir", default="logs")
    parser.add_argument("--fixed", action="store_true", help="follow the advice that it gives")
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = load_digits(return_X_y=True)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, activation="relu", name="hidden"),
            keras.layers.Dense(64, name="embedding"),
            keras.layers.UnitNormalization(name="l2_norm", dtype="float32" if args.fixed else None),
            keras.layers.Dense(10, name="logits"),
        ]
    )
    model.compile(
        optimizer=keras.optimizers.Adam(0.01),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    callbacks = [
        kd.DiffCallback(args.log_dir, every_steps=5),
        kd.SummaryCallback(args.log_dir, every_steps=20),
    ]
    model.fit(x, y, batch_size=64, epochs=15, callbacks=callbacks)


if __name__ == "__main__":
    main()
