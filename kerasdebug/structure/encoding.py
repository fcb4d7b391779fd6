"""Turns the bytes of a text file into text."""

import io
import json

MAX_TEXT_BYTES = 256 * 2**20


def decoded(data: bytes) -> str:
    """Return UTF-8, -16 or -32 as text with `\\n` line ends. Stray bytes are replaced."""
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    # Some editors leave a second byte order mark, Ctrl-Z or padding, which no parser takes.
    return text.lstrip("\ufeff").rstrip("\0\x1a")
