"""Arrays as JSON, text and .npy, and files as a zip, each a small piece at a time."""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kerasdebug.arrays import Array

Chunks = Iterator[bytes]
Files = Iterator[tuple[str, Iterable[bytes]]]

_CHUNK_ELEMENTS = 2**15
_NONFINITE = re.compile(r"NaN|-?Infinity")


def json_chunks(array: Array) -> Chunks:
    """Nested lists that read back exactly, with "NaN", "Infinity" and "-Infinity" as strings."""
    if array.size <= _CHUNK_ELEMENTS:
        text = json.dumps(array.tolist(), separators=(",", ":"), default=str)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            text = _NONFINITE.sub(r'"\g<0>"', text)
        yield text.encode()
        return
    stride = _CHUNK_ELEMENTS // (array.size // len(array))
    for start in range(0, len(array), stride or 1):
        yield b"," if start else b"["
        if stride:
            yield next(json_chunks(array[start : start + stride]))[1:-1]
        else:
            yield from json_chunks(array[start])
    yield b"]"


def text_chunks(array: Array) -> Chunks:
    """A line for each row along the last axis, with enough digits to read back exactly."""
    if not array.size:
        return
    narrow = array.dtype.kind == "f" and array.itemsize <= 4
    form = "%.9g" if narrow else "%d" if array.dtype.kind in "biu" else "%r"
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    width = rows.shape[1]
    stride = max(_CHUNK_ELEMENTS // width, 1)
    for top in range(0, len(rows), stride):
        for left in range(0, width, _CHUNK_ELEMENTS):
            block = rows[top : top + stride, left : left + _CHUNK_ELEMENTS]
            end = "\n" if left + _CHUNK_ELEMENTS >= width else " "
            line = " ".join([form] * block.shape[1]) + end
            yield (line * len(block) % tuple(block.ravel().tolist())).encode()


def npy_chunks(array: Array) -> Chunks:
    """The bytes of an .npy file."""
    if array.dtype.hasobject:
        raise TypeError("Values must be arrays of numbers, since nothing is pickled.")
    header = io.BytesIO()
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    yield header.getvalue()
    flat = array.reshape(-1)
    for start in range(0, flat.size, 8 * _CHUNK_ELEMENTS):
        yield flat[start : start + 8 * _CHUNK_ELEMENTS].tobytes()


def zip_chunks(files: Files, *, compress: bool) -> Chunks:
    """The bytes of a zip archive."""
    pipe = _Pipe()
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(pipe, "w", method, compresslevel=1) as archive:
        for name, chunks in files:
            with archive.open(name, "w", force_zip64=True) as file:
                for chunk in chunks:
                    file.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()


class _Pipe(io.RawIOBase):
    """Holds what zipfile has written until it is passed on."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def drain(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)
