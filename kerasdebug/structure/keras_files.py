"""Keras's files: the config, and the shapes of the weights but not their values."""

import contextlib
import io
import json
import re
import shutil
import struct
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

import h5py

from kerasdebug.errors import UsageError
from kerasdebug.structure.encoding import MAX_TEXT_BYTES, decoded
from kerasdebug.structure.keras_config import PathPart, WeightFinder, read_config
from kerasdebug.structure.nodes import Shape
from kerasdebug.structure.refusals import WEIGHTS_ONLY
from kerasdebug.structure.structure import Structure

MAX_UNPACKED_BYTES = 2**30
CONFIG, WEIGHTS = "config.json", "model.weights.h5"
_LOCAL_HEADER = struct.Struct("<26xHH")


def read_archive(path: Path) -> Structure:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise UsageError("it is a zip archive, such as .keras, that is cut short") from error
    with archive:
        members = {member.filename: member for member in archive.infolist()}
        unpacked = sum(
            m.file_size for m in members.values() if m.compress_type != zipfile.ZIP_STORED
        )
        # One that was unpacked and zipped again has a folder around its files.
        configs = sorted((name for name in members if PurePosixPath(name).name == CONFIG), key=len)
        if unpacked > MAX_UNPACKED_BYTES:
            raise _too_large("it unpacks", unpacked, MAX_UNPACKED_BYTES)
        if not configs:
            if any(name.endswith((".npy", ".pkl", ".h5")) for name in members):
                raise UsageError(WEIGHTS_ONLY)
            raise UsageError(f"it is a zip archive without a Keras {CONFIG}. Unpack it first")
        if (size := members[configs[0]].file_size) > MAX_TEXT_BYTES:
            raise _too_large(f"its {CONFIG} unpacks", size, MAX_TEXT_BYTES)
        with archive.open(configs[0]) as file:
            config = parse_json(decoded(file.read(size)))
        member = members.get(configs[0].removesuffix(CONFIG) + WEIGHTS)
        if member is None:
            return read_config(config, "Keras")
        with _seekable(path, archive, member) as weights:
            return read_config(config, "Keras", _weights_by_group(weights))


def read_json(text: str, path: Path) -> Structure:
    """`model.to_json()`, or the config of a .keras file that was saved unzipped."""
    config, weights = parse_json(text), path.with_name(WEIGHTS)
    if path.name == CONFIG and weights.is_file():
        return read_config(config, "Keras", _weights_by_group(weights))
    return read_config(config, "Keras")


def read_hdf5(path: Path) -> Structure:
    with _opened(path) as file:
        text = file.attrs.get("model_config")
        if text is None:
            raise UsageError(WEIGHTS_ONLY)
        shapes = _datasets(file)
        names: dict[str, list[str]] = {}

        def note(group: str, item: Any) -> None:
            listed = item.attrs.get("weight_names", ())
            names[group] = [n.decode() if isinstance(n, bytes) else str(n) for n in listed]

        file.visititems(note)

    def weights(path: Sequence[PathPart]) -> list[Shape]:
        # Only the outermost layers have a group. The names in it lead on to their sublayers.
        group = f"model_weights/{path[0].name if path else ''}"
        return [
            shapes[f"{group}/{name}"]
            for name in names.get(group, ())
            if len(path) == 1 or f"/{path[-1].name}/" in f"/{name}"
        ]

    config = parse_json(text.decode() if isinstance(text, bytes) else text)
    return read_config(config, "Keras", weights)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"its JSON is cut short or damaged ({error})") from error


def _weights_by_group(source: Path | IO[bytes]) -> WeightFinder:
    with _opened(source) as file:
        shapes = _datasets(file)
    below = defaultdict(list)
    for name in sorted(shapes, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
        # Keras 2 used another name for a model's layers, and on Windows another separator.
        parts = re.split(r"[/\\]", name.replace("_layer_checkpoint_dependencies", "layers"))
        if parts[0] != "optimizer" and "metrics" not in parts[0]:
            for end in range(len(parts)):
                below[tuple(parts[:end])].append(shapes[name])
    return lambda path: below.get(tuple(p for part in path for p in ("layers", part.group)), ())


def _datasets(file: Any) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            shapes[name] = item.shape

    # This follows no link, so it opens no other file.
    file.visititems(note)
    return shapes


def _opened(source: Path | IO[bytes]) -> Any:
    try:
        return h5py.File(source, "r")
    except OSError as error:
        raise UsageError(f"its HDF5 data is cut short or damaged ({error})") from error


def _too_large(what: str, size: int, limit: int) -> UsageError:
    return UsageError(f"{what} to {size:,} bytes, past the limit of {limit // 2**20:,} MiB")


@contextlib.contextmanager
def _seekable(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[Any]:
    """zipfile seeks by reading, which would go through the weights many times."""
    if member.compress_type == zipfile.ZIP_STORED:
        with open(path, "rb") as file:
            file.seek(member.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            yield _Window(file, file.tell() + sum(lengths), member.file_size)
    else:
        with tempfile.TemporaryFile() as copy, archive.open(member) as packed:
            shutil.copyfileobj(packed, copy)
            yield copy


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: io.BufferedReader, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: self._start, io.SEEK_END: self._start + self._size}
        return self._file.seek(origins.get(whence, self._file.tell()) + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)
