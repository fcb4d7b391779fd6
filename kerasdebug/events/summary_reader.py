"""Follows the summaries below a folder as they grow, without Keras or a backend."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from kerasdebug.events import health, tensors, times
from kerasdebug.events.layer_series import LayerSeries, Table
from kerasdebug.events.names import MAX_DEPTH
from kerasdebug.events.reader import FileReader
from kerasdebug.events.records import Record
from kerasdebug.events.summary_log import FILE_SUFFIX
from kerasdebug.events.timeline import _natural
from kerasdebug.stats.findings import Finding
from kerasdebug.stats.health.monitor import Monitor
from kerasdebug.stats.snapshot import Snapshot


class SummaryRun:
    """One `summaries` folder. Each byte is read once, and memory doesn't grow with the steps.

    Attributes:
        run: Its folder below the log directory.
        version: Goes up whenever something new was read.
        problems: What could not be read, a sentence for each.
        logged: How many steps were logged.
        first_step: The first of them, or None.
        last_step: The highest.
        wall_times: When its first and its latest record were written.
        times: Each layer's time in the latest trace, or None.
    """

    def __init__(self, path: Path, run: str) -> None:
        self.run = run
        self.version = 0
        self.problems: list[str] = []
        self._path = path
        self._start_over()

    def _start_over(self) -> None:
        self.logged = 0
        self.first_step: int | None = None
        self.last_step: int | None = None
        self._counted_step: int | None = None
        self.wall_times = 0.0, 0.0
        self.times: times.LayerTimes | None = None
        self._files: dict[str, _File] = {}
        self._series = LayerSeries()
        self._monitor = Monitor()
        self._earlier: dict[tuple[str, str | None], Finding] = {}
        self._open: Snapshot | None = None
        self._table: Table | None = None

    @property
    def findings(self) -> list[Finding]:
        """Earliest first. What several `fit`s found in one layer counts once."""
        monitor = self._monitor.after(self._open) if self._open else self._monitor
        found = dict(self._earlier)
        for each in monitor.findings:
            found.setdefault((each.kind, each.layer), each)
        return sorted((replace(x, run=self.run) for x in found.values()), key=lambda x: x.step)

    @property
    def table(self) -> Table:
        """Layers × steps. It is the same object until `version` changes."""
        if self._table is None:
            self._table = self._series.table(self._open)
        return self._table

    def refresh(self, names: list[str]) -> None:
        """Read what is new in these files."""
        before = list(self._files)
        try:
            if names[: len(before)] != before:
                raise _Replaced
            has_changed = self._read(names)
        except _Replaced:
            self._start_over()
            self._read(names)
            has_changed = True
        if has_changed:
            self.version, self._table = self.version + 1, None
            self.problems = [f"{self.run}/{x}" for f in self._files.values() for x in f.problems]

    def _read(self, names: list[str]) -> bool:
        self._files = {n: self._files.get(n) or _File(self._path / n, self._take) for n in names}
        changes = [file.refresh() for file in self._files.values()]
        return any(changes)

    def _take(self, event: event_pb2.Event) -> None:
        if not event.summary.value:
            return
        self.wall_times = self.wall_times[0] or event.wall_time, event.wall_time
        if times.holds_times(event.summary.value[0]):
            self.times = times.decode(event.summary.value[0])
            return
        if self._open is None or self._open.step != event.step:
            self._close()
        for value in event.summary.value:
            snapshot = self._open or Snapshot(event.step, event.wall_time)
            item = health.decode(value, snapshot)
            if isinstance(item, health.Start):
                self._close()
                self._begin_fit(event.step)
            elif item is not None:
                self._monitor = self._monitor.told(item)
                # It was printed, even if the monitor takes this fit for part of an earlier one.
                self._earlier.setdefault((item.kind, item.layer), item)
            elif self._open is None:
                # A step's images come before its fit's start, which closes the snapshot.
                self.logged += event.step != self._counted_step
                self._open, self._counted_step = snapshot, event.step
                self.last_step = max(event.step, self.last_step or 0)
                self.first_step = event.step if self.first_step is None else self.first_step

    def _close(self) -> None:
        snapshot, self._open = self._open, None
        if snapshot is not None:
            self._series.add(snapshot)
            self._monitor = self._monitor.after(snapshot)

    def _begin_fit(self, step: int) -> None:
        for each in self._monitor.findings:
            self._earlier.setdefault((each.kind, each.layer), each)
        self._monitor = self._monitor.next_fit(step)


class SummaryReader:
    """Follows every summaries run below a folder, and no link.

    Attributes:
        runs: By name. A run stays the same object from one `refresh` to the next.
        has_files: Whether any summaries file was found, even while it is still being read.
    """

    def __init__(self, root: Path, prefix: str = "") -> None:
        self.has_files = False
        self._root = root
        self._prefix = prefix
        self._runs: dict[Path, SummaryRun] = {}

    @property
    def runs(self) -> list[SummaryRun]:
        return list(self._runs.values())

    @property
    def problems(self) -> list[str]:
        return [problem for run in self.runs for problem in run.problems]

    def refresh(self) -> None:
        """Read what is new."""
        runs = {}
        for path, names in _walk(self._root, MAX_DEPTH):
            self.has_files = True
            name = (self._prefix / path.relative_to(self._root)).as_posix()
            runs[path] = self._runs.get(path) or SummaryRun(path, name)
            runs[path].refresh(names)
        self._runs, self.has_files = runs, bool(runs)


class _Replaced(Exception):
    """A file is no longer the one that was being read."""


class _File(FileReader):
    """Hands on each event, and keeps none."""

    def __init__(self, path: Path, take: Callable[[event_pb2.Event], None]) -> None:
        self._offset = 0
        self._take_event = take
        super().__init__(path)

    def _start_over(self) -> None:
        if self._offset:
            raise _Replaced
        super()._start_over()

    def _take(self, record: Record, file: BinaryIO, size: int) -> None:
        try:
            self._take_event(event_pb2.Event.FromString(record.payload))
        except (DecodeError, ValueError) as error:
            self._damage.append(f"the record at byte {record.start:,} can't be read ({error})")


def _walk(folder: Path, depth: int) -> Iterator[tuple[Path, list[str]]]:
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: _natural(entry.name))
        entries = [entry for entry in entries if not entry.is_symlink()]
        names = [x.name for x in entries if x.name.endswith(FILE_SUFFIX) and x.is_file()]
        has_events = any("tfevents" in entry.name for entry in entries)
        below = [x for x in entries if not (has_events and x.name == tensors.FOLDER) and x.is_dir()]
    except OSError:  # `LogReader` says so, as it does of links.
        return
    if names:
        yield folder, names
    for entry in below if depth else ():
        yield from _walk(entry, depth - 1)
