"""The batch for `kerasdebug compare`: inputs and labels read from files, or inputs made up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.errors import UsageError, brief

_SAMPLE_EXAMPLES = 8
_MAGIC = (b"\x93NUMPY", b"PK")


@dataclass(frozen=True)
class FileOption:
    """An option that names a file of arrays.

    Attributes:
        flag: The option as it is typed.
        tensors: What the arrays belong to, one to each: the model's "inputs" or its "outputs".
    """

    flag: str
    tensors: str


INPUTS, LABELS = FileOption("--inputs", "inputs"), FileOption("--labels", "outputs")


def read_arrays(option: FileOption, location: str) -> dict[str, Array]:
    """Read a .npy or .npz file, told apart by content. Nothing is unpickled."""
    path = Path(location).expanduser()
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith(_MAGIC):
                raise ValueError("it doesn't begin as either does")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UsageError(
            f"{option.flag} {path} can't be read ({error.strerror or error})."
        ) from error
    except Exception as error:
        raise UsageError(
            f"{option.flag} {path} is not a whole .npy or .npz file of plain arrays "
            f"({brief(error)}). Save the batch with numpy.save or numpy.savez."
        ) from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"{option.flag} {path} holds no NumPy arrays. Save it with numpy.savez.")
    # Backends take only this machine's byte order.
    return {name: x.astype(x.dtype.newbyteorder("="), copy=False) for name, x in arrays.items()}


def sample_inputs(declared: Sequence[Any]) -> list[Array]:
    """Return a seeded array for each input: normal floats, or the 0 and 1 of every embedding."""
    if not declared:
        raise UsageError("This model doesn't declare its inputs. Pass a batch with --inputs.")
    rng, arrays = np.random.default_rng(0), []
    for tensor in declared:
        if None in tensor.shape[1:] or tensor.dtype == "string":
            raise UsageError(
                f"No batch can be made up for the input {tensor.name!r}, of shape {tensor.shape} "
                f"and dtype {tensor.dtype}. Pass one with --inputs."
            )
        shape = (tensor.shape[0] or _SAMPLE_EXAMPLES, *tensor.shape[1:])
        if "float" in tensor.dtype:
            arrays.append(rng.standard_normal(shape).astype("float32"))
        else:
            arrays.append(rng.integers(0, 2, shape).astype(tensor.dtype))
    return arrays


def arrange(
    option: FileOption, arrays: Mapping[str, Array], structure: Any, own_names: Sequence[str]
) -> Any:
    """Return a file's arrays in the list or dict that the model takes or gives.

    Args:
        option: The option that named the file.
        arrays: The file's arrays, by name. `numpy.savez` calls unnamed ones `arr_0` and so on.
        structure: The model's symbolic inputs or outputs, in that list or dict.
        own_names: Their names in a flat list, which is empty if the model declares none.
    """
    import keras

    declared = keras.tree.flatten(structure)
    if len(arrays) == 1 and len(declared) <= 1 and not isinstance(structure, dict):
        return next(iter(arrays.values()))
    positions = [f"arr_{position}" for position in range(len(arrays))]
    unnamed = [arrays[name] for name in positions] if set(arrays) == set(positions) else []
    if not declared:
        return unnamed or dict(arrays)
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    has_keys = any(isinstance(part, str) for path in paths for part in path)
    names = ["/".join(map(str, path)) for path in paths] if has_keys else own_names
    if len(arrays) == len(declared) == 1:
        flat = list(arrays.values())
    elif len(unnamed) == len(declared):
        # Keras sorts a dict by its keys, so the order in which it was written is not known.
        flat = _by_shape(option, unnamed, declared, names) if has_keys else unnamed
    else:
        flat = _by_name(option, arrays, names, own_names)
    return keras.tree.pack_sequence_as(structure, flat)


def _by_name(
    option: FileOption, arrays: Mapping[str, Array], *namings: Sequence[str]
) -> list[Array]:
    """Return the arrays under the first list of names that the file has in full."""
    for names in namings:
        if arrays.keys() >= set(names):
            return [arrays[name] for name in names]
    missing = next(name for name in namings[0] if name not in arrays)
    raise UsageError(
        f"{option.flag} has no array named {missing!r}. The model's {option.tensors} are "
        f"{', '.join(namings[0])}; the file has {', '.join(arrays) or 'one unnamed array'}."
    )


def _by_shape(
    option: FileOption, arrays: list[Array], declared: Sequence[Any], names: Sequence[str]
) -> list[Array]:
    """Return for each input the one array whose examples have its shape."""

    def fits(array: Array, tensor: Any) -> bool:
        sizes = zip(array.shape[1:], tensor.shape[1:], strict=False)
        return array.ndim == len(tensor.shape) and all(b in (a, None) for a, b in sizes)

    choices = [[at for at, x in enumerate(arrays) if fits(x, tensor)] for tensor in declared]
    if sorted(choices) != [[at] for at in range(len(arrays))]:
        raise UsageError(
            f"{option.flag} has unnamed arrays, but the model's {option.tensors} are a dict, and "
            "their shapes don't tell which is which. "
            f"Name them: numpy.savez(file, {'=..., '.join(names)}=...)."
        )
    return [arrays[at] for (at,) in choices]
