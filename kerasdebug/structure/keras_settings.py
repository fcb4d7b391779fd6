"""Which of a Keras layer's settings are worth a place on its line."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kerasdebug.structure.nodes import value_text

# These are shown in another way, or can't change what a built layer computes.
_IDLE = frozenset({"name", "dtype", "seed", "layers", "backward_layer", "training", "mask"})
_IDLE_ENDINGS = ("_initializer", "_regularizer", "_constraint", "_mask", "input_shape")
# Any other setting usually is None or False.
_USUAL: Mapping[str, Any] = {
    "activation": "linear",
    "autocast": True,
    "center": True,
    "data_format": "channels_last",
    "depth_multiplier": 1,
    "dilation_rate": 1,
    "dropout": 0,
    "groups": 1,
    "momentum": 0.99,
    "negative_slope": 0,
    "padding": "valid",
    "recurrent_activation": "sigmoid",
    "recurrent_dropout": 0,
    "renorm_momentum": 0.99,
    "reset_after": True,
    "scale": True,
    "strides": 1,
    "threshold": 0,
    "trainable": True,
    "unit_forget_bias": True,
    "use_bias": True,
}


def settings_of(
    config: Mapping[str, Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """Spell a config and a call's arguments, in which each tensor has been replaced by None."""
    settings = dict(_spelled({**config, **(kwargs or {})}))
    if constants := [text for value in args if (text := _text(value)) is not None]:
        settings["constants"] = ",".join(constants)
    return settings


def _spelled(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        is_idle = key in _IDLE or (key.endswith(_IDLE_ENDINGS) and not isinstance(value, bool))
        if not is_idle and not _is_usual(key, value) and (text := _text(value)) is not None:
            yield key, text


def _is_usual(key: str, value: Any) -> bool:
    if key not in _USUAL:
        return value is False
    values = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(each, int | float | str) and each == _USUAL[key] for each in values)


def _text(value: Any) -> str | None:
    plain = _plain(value)
    return plain if isinstance(value, Mapping) and isinstance(plain, str) else _short(plain)


def _short(plain: Any) -> str | None:
    return None if plain is None else value_text(plain)


def _plain(value: Any) -> Any:
    """Reduce a value, live or serialized, to numbers and words, or else to None."""
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return items if any(item is not None for item in items) else None
    if isinstance(value, slice):
        ends = ("" if end is None else end for end in (value.start, value.stop, value.step))
        return ":".join(map(str, ends)).removesuffix(":")
    if not isinstance(value, Mapping):
        return "..." if value is ... else value if isinstance(value, int | float | str) else None
    kind, config = value.get("class_name"), value.get("config")
    if kind == "__slice__" and config:
        return _plain(slice(config["start"], config["stop"], config["step"]))
    if kind == "__tuple__":
        return _plain(config["value"] if config else value.get("items"))
    if kind in ("__ellipsis__", "__lambda__"):
        return "..." if kind == "__ellipsis__" else "lambda"
    if isinstance(config, str):
        return config
    if not isinstance(kind, str) or kind.startswith("__") or not isinstance(config, Mapping):
        return None
    return f"{kind}({','.join(f'{key}={text}' for key, text in _spelled(config))})"
