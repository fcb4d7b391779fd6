"""Text files, however they were saved."""

import codecs
import re

MAX_TEXT_BYTES = 256 * 2**20
# UTF-32's mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decoded(data: bytes) -> str:
    """Decode UTF-8, -16 or -32, with any line ends. Stray bytes, as in a comment, are replaced."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    text = data.decode(encoding, errors="replace").lstrip("\ufeff").rstrip("\0\x1a")
    return re.sub(r"\r+\n?", "\n", text)
