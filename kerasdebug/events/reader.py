"""Follows one event file as it grows. TensorBoard's own readers sample steps away."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kerasdebug.arrays import Array
from kerasdebug.diff.report import Report
from kerasdebug.errors import UsageError
from kerasdebug.events import format
from kerasdebug.events.appending import is_growing
from kerasdebug.events.records import BadRecord, Gap, Record, read_record, read_records
from kerasdebug.events.tensors import FOLDER, StoredValues

_MAX_PROBLEMS = 5


@dataclass(frozen=True, eq=False, slots=True)
class Check:
    """What stays in memory of one check. The rest is read again when it is asked for.

    Attributes:
        overviews: `format.OVERVIEW` × rows, for "forward", "output" and perhaps "backward".
        faulty: Whether a row is at fault, or the outputs differ.
    """

    step: int
    closing: bool
    faulty: bool
    header: format.Header
    overviews: Mapping[str, Array]
    path: Path
    offset: int

    def report(self) -> Report:
        """Read the whole check again."""
        try:
            with open(self.path, "rb") as file:
                record = read_record(file, self.offset, os.fstat(file.fileno()).st_size)
            stored = format.decode(record.payload)
            if not isinstance(stored, format.StoredCheck) or stored.step != self.step:
                raise BadRecord("the file was replaced")
            rows, output, places, note = stored.contents(self.header)
        except (OSError, BadRecord, format.FormatError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise UsageError(
                f"Step {self.step} can't be read from {self.path.name}: {reason}."
            ) from error
        values = StoredValues(self.path.parent / FOLDER, places, self.header.tensors)
        layers = len(self.header.layers)
        return Report(
            rows[:layers],
            self.header.reference,
            self.header.target,
            output,
            values.get,
            values.why_missing,
            note,
            step_rows=rows[layers:],
            not_compared=list(self.header.not_compared),
            _culprit_case=values.culprit_case,
        )


class FileReader:
    """Reads each byte of an event file once.

    Attributes:
        checks: Every check so far, in the order of the file.
    """

    def __init__(self, path: Path, known: dict[int, format.Header] | None = None) -> None:
        self._path = path
        # Shared in a folder, since a remote run repeats its header in thousands of files.
        self._known = {} if known is None else known
        self._seen: tuple[int, int, int] | None = None
        self._start_over()

    def _start_over(self) -> None:
        self.checks: list[Check] = []
        self._offset = 0
        self._last_bytes = b""
        self._headers: dict[int, format.Header] = {}
        self._waiting: list[int] = []
        self._headless = 0
        self._damage: list[str] = []
        self._tail = ""
        self._newer = False

    @property
    def problems(self) -> list[str]:
        """What could not be read, a sentence for each."""
        found = self._damage[:_MAX_PROBLEMS]
        if len(self._damage) > len(found):
            found.append(f"{len(self._damage) - len(found):,} more places are damaged")
        if headless := self._headless + len(self._waiting):
            found.append(f"checks whose header is lost were skipped ({headless:,})")
        return [f"{self._path.name}: {text}." for text in (*found, self._tail) if text]

    def refresh(self) -> bool:
        """Read what is new, and say whether anything was."""
        try:
            status = self._path.stat()
            seen = (status.st_ino, status.st_size, status.st_mtime_ns)
            if seen == self._seen:
                return False
            with open(self._path, "rb") as file:
                self._read(file, status.st_size)
                is_half_written = bool(self._tail) and is_growing(file, status.st_size)
            self._seen, self._tail = (None, "") if is_half_written else (seen, self._tail)
        except OSError as error:
            self._tail = f"it can't be read ({error.strerror})"
        return True

    def _read(self, file: BinaryIO, size: int) -> None:
        # The last record's checksum shows whether this is still the file that was being read.
        file.seek(self._offset - len(self._last_bytes))
        if file.read(len(self._last_bytes)) != self._last_bytes:
            self._start_over()
        self._tail = ""
        for item in () if self._newer else read_records(file, self._offset, size):
            if isinstance(item, Gap):
                text = f"{item.reason}, so bytes {item.start:,} to {item.stop:,} were skipped"
                if item.at_end:
                    self._tail = text
                    break
                self._damage.append(text)
            else:
                self._take(item, file, size)
            self._offset = item.stop
            if self._newer:
                break
        file.seek(max(self._offset - 4, 0))
        self._last_bytes = file.read(min(self._offset, 4))

    def _take(self, record: Record, file: BinaryIO, size: int) -> None:
        try:
            item = format.decode(record.payload)
            if isinstance(item, format.Header):
                self._headers[item.key] = self._known.setdefault(item.key, item)
                waiting, self._waiting = self._waiting, []
                for offset in waiting:
                    self._take(read_record(file, offset, size), file, size)
            elif item is not None:
                self._add(item, record.start)
        except format.NewerFormat as error:
            self._newer = True
            self._damage.insert(0, str(error))
        except (format.FormatError, BadRecord) as error:
            self._damage.append(f"the record at byte {record.start:,} is malformed ({error})")

    def _add(self, stored: format.StoredCheck, offset: int) -> None:
        header = self._headers.get(stored.header_key)
        if header is None:
            self._waiting.append(offset)  # for the header's next copy
            return
        # To take those in after this one would look like a run that went back.
        self._headless += len(self._waiting)
        self._waiting.clear()
        overviews = stored.overviews(header)
        faulty = any((table[0] >= format.FIRST_FAULT_CODE).any() for table in overviews.values())
        self.checks.append(
            Check(stored.step, stored.closing, faulty, header, overviews, self._path, offset)
        )
