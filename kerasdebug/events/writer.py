"""Writes one target's checks during one `fit`, or a finding by itself."""

import functools
import re
import zlib
from pathlib import Path
from typing import Any

from kerasdebug.diff.records import Side
from kerasdebug.diff.report import Report
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.events import format
from kerasdebug.events.folders import claim_folder
from kerasdebug.events.records import EventFile
from kerasdebug.events.tensors import FOLDER, TensorStore

# A header is repeated, so that damage to one copy doesn't cost the checks that rely on it.
_HEADER_EVERY = 100
_SLUG_LENGTH = 80


class TimelineWriter:
    """Appends checks to `<log_dir>/diff/<target>`. It holds no open file, so needs no closing.

    Args:
        log_dir: A folder from `prepare_log_dir`.
        target: Names the folder.
        first_step: A run that starts at 0 gets a new folder; a later one continues the newest.
        tensors: The rows whose full values are kept.
        max_bytes: How much those may take up, in this timeline's folder.
    """

    def __init__(
        self,
        log_dir: Path,
        target: Side,
        *,
        first_step: int,
        tensors: IndexSelection,
        max_bytes: int,
    ) -> None:
        self.folder = claim_folder(log_dir / "diff", _slug(target), resume=first_step > 0)
        self._file = EventFile(self.folder, format.FILE_SUFFIX)
        self._selection = tensors
        self._store = TensorStore(self.folder / FOLDER, tensors, max_bytes)
        self._header: tuple[format.Header, str] | None = None
        self._checks_under_header = 0
        self._header_file = 0

    def write(self, step: int, report: Report, *, closing: bool = False) -> None:
        """Append a check. If storing its tensors fails, the check is written before that raises.

        Args:
            step: The number of batches trained before it.
            report: Its result.
            closing: Whether it is the extra check at the end of `fit`, which the first check of
                a later `fit` replaces unless it found a fault.
        """
        places: dict[str, Any] = {}
        try:
            self._store.store(step, report, places)
        finally:
            self._append(step, report, closing, places)

    def _append(self, step: int, report: Report, closing: bool, places: dict[str, Any]) -> None:
        if self._header is None or not self._header[0].fits(report):
            self._header = format.make_header(report, str(self._selection))
            self._checks_under_header = 0
        if self._file.is_empty() or self._file.number != self._header_file:
            self._checks_under_header = 0
        header, text = self._header
        events = [format.check_event(header, step, report, closing, places)]
        if self._checks_under_header == 0 or self._checks_under_header % _HEADER_EVERY == 1:
            events.insert(0, format.header_event(text, step))
        self._file.append(*events)
        if len(events) > 1:
            self._header_file = self._file.number
        self._checks_under_header += 1


class LazyTimeline:
    """A `TimelineWriter` that takes its target and its first step from its first check."""

    def __init__(self, log_dir: Path, tensors: IndexSelection, max_bytes: int) -> None:
        self._open = functools.partial(
            TimelineWriter, log_dir, tensors=tensors, max_bytes=max_bytes
        )
        self._writer: TimelineWriter | None = None

    def write(self, step: int, report: Report, *, closing: bool = False) -> None:
        if self._writer is None:
            self._writer = self._open(report.target, first_step=step)
        self._writer.write(step, report, closing=closing)


def _slug(target: Side) -> str:
    """Name a target's folder. Where that loses something, a checksum tells targets apart."""
    text = str(target).replace(":", "-")
    slug = re.sub(r"[^A-Za-z0-9_+-]+", "-", text)[:_SLUG_LENGTH].strip("-")
    if slug and slug == text:
        return slug
    return f"{slug or 'target'}-{zlib.crc32(ascii(text).encode()):08x}"
