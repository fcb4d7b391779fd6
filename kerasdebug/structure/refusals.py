"""Files that hold no graph, and what to tell whoever brings one."""

import re
from typing import Any

WEIGHTS_ONLY = (
    "it holds weights only, and no graph. Describe the whole model: one saved with model.save, "
    "an export, or a checkpoint's .meta file"
)
UNKNOWN = (
    "it is no Keras model, SavedModel, GraphDef, MetaGraph, event file, LiteRT model or ONNX model"
)
_CHECKPOINT_INDEX_END = bytes.fromhex("57fb808b247547db")
_BY_BEGINNING = (
    (rb"\x93NUMPY|.{4}\0{4}\{\"|GGUF", WEIGHTS_ONLY),
    (rb"\x80[\x02-\x05]", "it is a pickle, which can't be read without running code from it"),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar", "it is a compressed file or a tar archive. Unpack it"),
)


def why_refused(data: Any, text: str) -> str | None:
    """Recognize a file by its bytes, or by the text that it begins with."""
    if not text.strip():
        return "it is empty" if len(data) < 2**12 or text else "it begins with nothing but zeros"
    if text.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer, and not the model. Fetch that with: git lfs pull"
    if re.match(r"\s*<(!doctype html|html)", text, re.IGNORECASE):
        return "it is a web page, and not the model. Download the raw file"
    if data[-8:] == _CHECKPOINT_INDEX_END:
        return WEIGHTS_ONLY
    return next((why for start, why in _BY_BEGINNING if re.match(start, data[:300], re.S)), None)
