"""The batch for `kerasdebug compare`: read from a file, or made up."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.errors import UsageError, brief

_SAMPLE_EXAMPLES = 8
_MAGIC = (b"\x93NUMPY", b"PK")


def read_inputs(location: str) -> dict[str, Array]:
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
        raise UsageError(f"--inputs {path} can't be read ({error.strerror or error}).") from error
    except Exception as error:
        raise UsageError(
            f"--inputs {path} is not a whole .npy or .npz file of plain arrays ({brief(error)}). "
            "Save the batch with numpy.save or numpy.savez."
        ) from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"--inputs {path} holds no NumPy arrays. Save it with numpy.savez.")
    # Backends take only this machine's byte order.
    return {name: x.astype(x.dtype.newbyteorder("="), copy=False) for name, x in arrays.items()}


def sample_inputs(declared: Sequence[Any]) -> dict[str, Array]:
    """A seeded batch: normal floats, and integers of 0 or 1, which every embedding has."""
    if not declared:
        raise UsageError("This model doesn't declare its inputs. Pass a batch with --inputs.")
    rng, arrays = np.random.default_rng(0), {}
    for tensor in declared:
        if None in tensor.shape[1:] or tensor.dtype == "string":
            raise UsageError(
                f"No batch can be made up for the input {tensor.name!r}, of shape {tensor.shape} "
                f"and dtype {tensor.dtype}. Pass one with --inputs."
            )
        shape = (tensor.shape[0] or _SAMPLE_EXAMPLES, *tensor.shape[1:])
        if "float" in tensor.dtype:
            arrays[tensor.name] = rng.standard_normal(shape).astype("float32")
        else:
            arrays[tensor.name] = rng.integers(0, 2, shape).astype(tensor.dtype)
    return arrays


def arrange(arrays: Mapping[str, Array], structure: Any, declared: Sequence[Any]) -> Any:
    """Put the arrays into the nest that the model takes: by name, or in `numpy.savez`'s order."""
    import keras

    in_order = [f"arr_{position}" for position in range(len(arrays))]
    is_ordered = set(arrays) == set(in_order)
    if len(arrays) == 1 and len(declared) <= 1 and not isinstance(structure, dict):
        return next(iter(arrays.values()))
    if not declared:
        return [arrays[name] for name in in_order] if is_ordered else dict(arrays)
    names = [tensor.name for tensor in declared]
    if len(arrays) == len(names) and (is_ordered or len(names) == 1):
        names = in_order if is_ordered else list(arrays)
    elif missing := [name for name in names if name not in arrays]:
        raise UsageError(
            f"--inputs has no array named {missing[0]!r}. The model's inputs are "
            f"{', '.join(names)}; the file has {', '.join(arrays) or 'one unnamed array'}."
        )
    return keras.tree.pack_sequence_as(structure, [arrays[name] for name in names])
