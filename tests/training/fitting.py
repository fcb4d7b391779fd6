"""Trains a model from a fixed seed, and gives everything that training changed."""

import random

import keras
import numpy as np

from tests import zoo


def compiled(build=zoo.sequential, optimizer=None, **options):
    keras.utils.set_random_seed(7)
    model, x, y, loss = build()
    optimizer = keras.optimizers.Adam(0.01) if optimizer is None else optimizer
    model.compile(optimizer, loss, **options)
    if isinstance(model, zoo.TwoPart):
        model.optimizer.build(model.trainable_variables)
    return model, x, y


def outcome(model, history):
    optimizers = [model.optimizer, *getattr(model, "optimizers", {}).values()]
    variables = [*model.variables, *(v for each in optimizers for v in each.variables)]
    values = [np.asarray(keras.ops.convert_to_numpy(v.value * 1)).tobytes() for v in variables]
    return {"variables": values, "history": history.history, "next random": random.random()}


def fit(callbacks, build=zoo.sequential, feed=None, fit_options=None, **options):
    model, x, y = compiled(build, **options)
    data = {"x": x, "y": y, "batch_size": 8} if feed is None else feed(x, y)
    history = model.fit(**data, epochs=2, verbose=0, callbacks=callbacks, **(fit_options or {}))
    return outcome(model, history)
