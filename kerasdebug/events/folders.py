"""Log directories: checking one, and claiming a folder in it."""

import os
import re
import tempfile
from pathlib import Path

from kerasdebug.errors import UsageError
from kerasdebug.paths import local_path


def prepare_log_dir(log_dir: str | os.PathLike[str]) -> Path:
    """Create a log directory, prove that it can be written, and give its absolute path."""
    path = local_path(log_dir)
    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(
            f"Cannot write to log_dir={str(path)!r}: {reason}. Choose another folder."
        ) from error
    return path


def claim_folder(parent: Path, name: str, *, resume: bool) -> Path:
    """Give a writer its folder: `name`, then `name.2`, `name.3` and so on.

    A new run creates the next one, and a resumed run continues the newest.
    """
    parent.mkdir(parents=True, exist_ok=True)
    pattern = re.compile(re.escape(name) + r"(?:\.([2-9]|[1-9][0-9]+))?")
    matches = (pattern.fullmatch(entry) for entry in os.listdir(parent))
    number = max((int(match[1] or 1) for match in matches if match), default=0)
    if resume and _numbered(parent, name, number).is_dir():
        return _numbered(parent, name, number)
    while True:
        number += 1
        try:
            # mkdir is atomic, so of two jobs that start at once, only one gets this name.
            _numbered(parent, name, number).mkdir()
        except FileExistsError:
            continue
        return _numbered(parent, name, number)


def _numbered(parent: Path, name: str, number: int) -> Path:
    return parent / (name if number <= 1 else f"{name}.{number}")
