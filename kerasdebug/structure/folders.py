"""Finds the file that holds the graph, in a folder or beside a checkpoint."""

import re
from pathlib import Path

from kerasdebug.errors import UsageError
from kerasdebug.structure.encoding import decoded
from kerasdebug.structure.refusals import WEIGHTS_ONLY

_CHECKPOINT_PART = re.compile(r"\.(index|data-\d+-of-\d+)$")
_LATEST = re.compile(r'^model_checkpoint_path:\s*"(?:.*[/\\])?(.*)"', re.MULTILINE)
# The first of these to match decides. A SavedModel may lie in a folder for its version.
_PATTERNS = (
    "saved_model.pb",
    "saved_model.pbtxt",
    "*.meta",
    "graph.pbtxt",
    "config.json",
    "*/saved_model.pb",
    "*tfevents*",
    "*/*tfevents*",
    "*/*/*tfevents*",
)


def candidates(path: Path) -> list[Path]:
    """The files that a path may stand for, best first."""
    if path.is_dir() or (path.name == "checkpoint" and path.is_file() and _latest(path)):
        return _in_folder(path if path.is_dir() else path.parent)
    is_part = bool(_CHECKPOINT_PART.search(path.name))
    if path.is_file() and not is_part:
        return [path]
    prefix = _CHECKPOINT_PART.sub("", str(path))
    if Path(f"{prefix}.meta").is_file():
        return [Path(f"{prefix}.meta")]
    if Path(f"{prefix}.index").is_file():
        raise UsageError(WEIGHTS_ONLY)
    if path.is_file():
        return [path]
    raise UsageError("it is not a regular file" if path.exists() else "there is no such file")


def _in_folder(folder: Path) -> list[Path]:
    state = folder / "checkpoint"
    latest = f"{_latest(state)}.meta" if state.is_file() else None

    def recency(path: Path) -> tuple[bool, str]:
        return path.name == latest, re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))

    for pattern in _PATTERNS:
        if found := sorted(filter(Path.is_file, folder.glob(pattern)), key=recency, reverse=True):
            return found
    if any(folder.glob("*.index")):
        raise UsageError(WEIGHTS_ONLY)
    raise UsageError(
        "it is a folder without a SavedModel, a checkpoint's graph, a Keras config or an event "
        "file. Name the model's file"
    )


def _latest(state: Path) -> str | None:
    with open(state, "rb") as file:
        found = _LATEST.search(decoded(file.read(2**16)))
    return found and found[1]
