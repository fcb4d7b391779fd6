"""Finds the settings in which the layers of two models differ."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

# Settings that can't change what a built layer computes.
_IDLE_ENDINGS = (
    *("name", "dtype", "seed", "quantization_config"),
    *("_initializer", "_regularizer", "_constraint"),
)
# What `compile` and `fit` add to a model.
_TRAINING = {"loss", "stop_training", "stop_evaluating", "stop_predicting"}


def unlike_settings(
    first: Any, second: Any, *, all_attributes: bool = False
) -> Iterator[tuple[str, Any, Any]]:
    """Yield each setting that two layers share and give different values, with both values.

    The config comes first. It may be incomplete, so the attributes that are named after arguments
    of `__init__` follow, and with `all_attributes` the other plain attributes too.
    """
    ours, theirs = (_settings_of(layer, all_attributes) for layer in (first, second))
    for key in ours:
        # A saved model has a list where it was built with a tuple.
        if key in theirs and _flat(ours[key]) != _flat(theirs[key]):
            yield key, ours[key], theirs[key]


def config_of(operation: Any) -> dict[str, Any]:
    """Return a layer's config, which is empty if it has none."""
    try:
        return dict(operation.get_config())
    except NotImplementedError:
        return {}


def _settings_of(operation: Any, all_attributes: bool) -> dict[str, Any]:
    config = config_of(operation)
    settings = {key: config[key] for key in sorted(config) if not isinstance(config[key], dict)}
    arguments = _arguments_of(type(operation))
    for attribute, value in vars(operation).items():
        key = attribute.lstrip("_")
        is_wanted = key in arguments or (all_attributes and key == attribute)
        if is_wanted and attribute not in _keras_attributes() and _is_plain(value):
            settings.setdefault(key, value)
    return {k: _as_plain(v) for k, v in settings.items() if not k.endswith(_IDLE_ENDINGS)}


def _arguments_of(kind: type) -> set[str]:
    constructors = (vars(x).get("__init__") for x in kind.__mro__)
    functions = filter(inspect.isfunction, constructors)
    return {name for function in functions for name in inspect.signature(function).parameters}


@functools.cache
def _keras_attributes() -> set[str]:
    return {*vars(keras.Model(name="blank")), *_TRAINING}


def _is_plain(value: Any) -> bool:
    """Whether a value is numbers, text or functions, and so means the same in both models."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    kinds = bool | int | float | str | np.ndarray | np.generic | None
    return isinstance(value, kinds) or inspect.isroutine(value)


def _as_plain(setting: Any) -> Any:
    """Return arrays as lists and functions by name, so that they can be compared and shown."""
    if isinstance(setting, dict):
        return {key: _as_plain(value) for key, value in setting.items()}
    if isinstance(setting, list | tuple):
        return (list if isinstance(setting, list) else tuple)(map(_as_plain, setting))
    if isinstance(setting, np.ndarray | np.generic) or keras.ops.is_tensor(setting):
        return keras.ops.convert_to_numpy(setting).tolist()
    return setting.__name__ if inspect.isroutine(setting) else setting


def _flat(setting: Any) -> list[Any]:
    """Return the values in a nest, with NaN as text, since it doesn't equal itself."""
    return [
        "nan" if isinstance(x, float) and np.isnan(x) else x for x in keras.tree.flatten(setting)
    ]
