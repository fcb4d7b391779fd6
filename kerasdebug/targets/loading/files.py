"""Loads a Keras model from a file or a folder, whatever its name."""

import json
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

import keras

from kerasdebug.errors import KerasDebugWarning, UsageError, brief
from kerasdebug.internals.keras import load_archive
from kerasdebug.structure.encoding import decoded
from kerasdebug.structure.formats import Format, format_of
from kerasdebug.structure.keras_files import CONFIG
from kerasdebug.structure.refusals import WEIGHTS_ONLY, why_refused
from kerasdebug.targets.loading.config import unwrapped
from kerasdebug.targets.loading.hdf5 import NO_MODEL, load_hdf5

_HEAD_BYTES = 2**16


def existing_model(location: str | os.PathLike[str]) -> tuple[Path, Format | None]:
    """Return a model's path and its format, or raise if there is nothing to read there."""
    path = Path(os.path.expanduser(location))
    if not os.path.exists(path):
        raise UsageError(f"There is no model file at {path}.")
    try:
        return path, format_of(path)
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror or brief(error)}.") from error


def load_model(location: str | os.PathLike[str], compiled: bool = False) -> Any:
    """Load a .keras file, its unzipped folder or an HDF5 file, without running code from it.

    `compiled` also loads its loss, its metrics, and its optimizer with the state that was saved.
    """
    path, format = existing_model(location)
    if format not in (None, "Keras", "HDF5"):
        raise UsageError(
            f"{path} holds an exported model ({format}), which has no Keras layers. Give the Keras "
            "model that it was exported from, and this as the target."
        )
    try:
        if format is None:
            raise UsageError(_why_unknown(path))
        if format == "Keras":
            return _load_keras(path, compiled)
        model, doubts = load_hdf5(path, compiled)
    except UsageError as error:
        raise UsageError(f"{path} doesn't load as a Keras model: {error}.") from error
    except Exception as error:  # Keras's own errors have no common class.
        raise UsageError(
            f"{path} doesn't load as a Keras model: {_why_failed(error, compiled)}."
        ) from error
    for doubt in doubts:
        warnings.warn(f"{path} was loaded, but {doubt}.", KerasDebugWarning, stacklevel=2)
    return model


def _load_keras(path: Path, compiled: bool) -> Any:
    if path.is_dir():
        # Without the last separator, Keras takes a folder named *.keras for an archive.
        return keras.saving.load_model(os.path.join(path, ""), compile=compiled, safe_mode=True)
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile as error:
        raise UsageError("it is a zip archive that is cut short or damaged") from error
    if CONFIG not in names:
        if any(name.endswith((f"/{CONFIG}", "saved_model.pb", ".keras", ".h5")) for name in names):
            raise UsageError("it is a zip archive with a model inside. Unpack it first")
        raise UsageError(f"it is a zip archive without a Keras {CONFIG}")
    if path.suffix == ".keras":
        return keras.saving.load_model(path, compile=compiled, safe_mode=True)
    with open(path, "rb") as file:
        return load_archive(file, compiled)


def _why_failed(error: Exception, compiled: bool) -> str:
    # Keras 3.10 fails once more while it cleans up after weights that it couldn't open.
    first = (isinstance(error, UnboundLocalError) and error.__context__) or unwrapped(error)
    if isinstance(first, json.JSONDecodeError | zipfile.BadZipFile | OSError):
        return f"a part of it is unreadable, cut short or damaged ({brief(first)})"
    custom = "layers, losses, metrics or optimizers" if compiled else "layers"
    # Keras goes on with advice that may have been followed already, and with the whole config.
    cause = brief(first).partition(". Make sure custom")[0]
    return (
        f"{cause}. If it has custom {custom}, register them with "
        "keras.saving.register_keras_serializable and import their module first, in a command with "
        "--import. Or load it in Python and pass the model"
    )


def _why_unknown(path: Path) -> str:
    if path.is_dir():
        return f"it is a folder with neither a {CONFIG} nor a saved_model.pb. Name the model's file"
    if not path.is_file():
        return "it is not a regular file"
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    cause = why_refused(head, decoded(head))
    if cause is None or head.startswith(b"\x93NUMPY"):
        return "it is not a .keras file or an HDF5 file. Save the model with model.save('m.keras')"
    return NO_MODEL if cause == WEIGHTS_ONLY else cause
