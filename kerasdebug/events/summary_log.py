"""The event file under `<log_dir>/summaries`."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2

from kerasdebug.events import health
from kerasdebug.events.background import BackgroundJobs
from kerasdebug.events.folders import claim_folder
from kerasdebug.events.records import EventFile
from kerasdebug.events.summaries import Value
from kerasdebug.stats.findings import Finding

FILE_SUFFIX = ".summaries"


class SummaryLog:
    """Encodes and appends in the background. The first step decides whether a run is resumed."""

    def __init__(self, log_dir: Path) -> None:
        self.jobs = BackgroundJobs()
        self._log_dir = log_dir
        self._file: EventFile | None = None
        self._folder: Path | None = None

    def written_folder(self) -> Path:
        """Wait until all is written, and give the run's folder."""
        self.jobs.wait()
        if self._folder is None:
            raise OSError("no summary has been written")
        return self._folder

    def add(self, step: int, encode: Callable[[], Iterable[Value]]) -> None:
        """`encode` runs later, so it must hold nothing that training may change."""
        event = event_pb2.Event(wall_time=time.time(), step=step)

        def write() -> None:
            event.summary.CopyFrom(summary_pb2.Summary(value=encode()))
            self._append(event)

        self.jobs.submit(write)

    def add_graph(self, step: int, graph_def: bytes) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step, graph_def=graph_def)
        self.jobs.submit(lambda: self._append(event))

    def _append(self, event: event_pb2.Event) -> None:
        if self._file is None:
            folder = claim_folder(self._log_dir, "summaries", resume=event.step > 0)
            self._file, self._folder = EventFile(folder, FILE_SUFFIX), folder
        self._file.append(event)


def write_finding(log_dir: Path, name: str, finding: Finding, step: int) -> None:
    """Store a finding that belongs to no one callback, as a run of its own."""
    event = event_pb2.Event(wall_time=time.time(), step=step)
    event.summary.value.append(health.finding(finding))
    EventFile(claim_folder(log_dir, name, resume=False), FILE_SUFFIX).append(event)
