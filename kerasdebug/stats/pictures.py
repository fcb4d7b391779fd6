"""Turns a batch of images of any range and layout into PNG files."""

import struct
import zlib

import numpy as np

from kerasdebug.arrays import Array

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # PNG's, by the number of channels.
_SMALLEST_SIDE = 5


def looks_like_images(shape: tuple[int, ...], dtype: str) -> bool:
    """Whether a model's input is probably images. Without channels, only squares are."""
    if len(shape) == 3:
        return shape[1] == shape[2] >= _SMALLEST_SIDE and (dtype == "uint8" or "float" in dtype)
    if len(shape) != 4 or dtype in ("string", "object"):
        return False
    layouts = ((shape[3], shape[1:3]), (shape[1], shape[2:]))
    return any(depth in _COLOUR_TYPES and min(size) >= _SMALLEST_SIDE for depth, size in layouts)


def as_pixels(batch: Array) -> Array:
    """Give uint8 images with their channels last.

    uint8 is shown as it is, and floats within 0 to 1 span black to white. Any other range is
    stretched to do so. NaN is black.
    """
    if batch.ndim == 3:
        batch = batch[..., None]
    if batch.ndim == 4 and batch.shape[3] not in _COLOUR_TYPES:
        batch = np.moveaxis(batch, 1, 3)
    if batch.ndim != 4 or batch.shape[3] not in _COLOUR_TYPES or 0 in batch.shape[1:]:
        raise ValueError("is not (images, height, width), with 1, 3 or 4 channels first or last")
    if batch.dtype == np.uint8:
        return batch
    values = batch.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if 0 <= low <= high <= 1 or low == high:
        low, high = min(low, 0), max(high, 1)
    levels = np.clip(np.nan_to_num((values - low) / (high - low)), 0, 1)
    pixels: Array = np.rint(levels * 255).astype(np.uint8)
    return pixels


def png(pixels: Array) -> bytes:
    """Encode one uint8 image. Older TensorBoards bring no imaging library along."""
    height, width, depth = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # Each starts with "no filter".
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[depth], 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    )
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
