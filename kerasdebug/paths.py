"""Paths and file names that come from users."""

import os
import re
from pathlib import Path

from kerasdebug.errors import UsageError

_NAME_BYTES = 120
_URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
# pathlib folds "gs://bucket" into "gs:/bucket".
_FOLDED_URL = re.compile(r"^(gs|gcs|s3a?|hdfs|az|abfss?|https?):/(?!/)")
_FILE_URL = re.compile(r"^file:(//)?(?=/)")


def remote_url(path: str | os.PathLike[str]) -> str | None:
    """Give the URL that a path is, or None if it is anything else."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or _FILE_URL.match(text):
        return None
    text = _FOLDED_URL.sub(r"\1://", text)
    return re.sub(r"(?<=[^:/])/+$", "", text) if _URL.match(text) else None


def local_path(path: str | os.PathLike[str], argument: str = "log_dir") -> Path:
    """Expand `~` and make a path absolute. Refuse URLs and whatever is not a path."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"{argument}={path!r} is not a path. Give a string or a Path.")
    if remote_url(text):
        raise UsageError(
            f"{argument}={text!r} is remote, but it takes local paths only. "
            "Use a local folder, or mount the remote one."
        )
    return Path(os.path.expanduser(_FILE_URL.sub("", text))).absolute()


def safe_name(name: str) -> str:
    """Reduce a name to letters of any script, digits, `_` and `-`, for use in a file's name."""
    return re.sub(r"\W+", "-", name).encode()[:_NAME_BYTES].decode(errors="ignore").strip("-")
