"""The timelines below TensorBoard's log directories, shared by all request threads."""

import itertools
import os
import posixpath
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from kerasdebug.errors import UsageError
from kerasdebug.events.answer import Answer, conclude
from kerasdebug.events.overview import Overview
from kerasdebug.events.summary_reader import SummaryReader
from kerasdebug.events.timeline import LogReader, Timeline
from kerasdebug.paths import remote_url
from tensorboard_plugin_kerasdebug.remote import Follower, follow
from tensorboard_plugin_kerasdebug.summary_catalog import SummaryCatalog, url_name


@dataclass(frozen=True)
class CatalogEntry:
    """A timeline as it stood at one refresh. A new `revision` tells the page to ask again."""

    timeline: Timeline
    overview: Overview
    answer: Answer
    revision: str


class Catalog:
    """Requests name a timeline that was found here. None of them names a path.

    Attributes:
        summaries: The summaries in the same folders.
        entries: Every timeline by name, as of the last refresh.
    """

    def __init__(self, logdir: str, logdir_spec: str = "", interval: float = 0) -> None:
        self._readers: list[LogReader] = []
        self._followers: list[Follower] = []
        self._refused: list[str] = []
        summary_readers = []
        for prefix, path in {"": logdir}.items() if logdir else _parse_spec(logdir_spec).items():
            try:
                root, follower = follow(path, interval)
                self._readers.append(LogReader(root, prefix))
                summary_readers.append(SummaryReader(root, prefix))
                self._followers += [follower] if follower else []
            except UsageError as error:
                self._refused.append(str(error))
        self.summaries = SummaryCatalog(summary_readers)
        self._lock = threading.Lock()
        self.entries: dict[str, CatalogEntry] = {}
        self._root_name = _last_folder(logdir or next(iter(_parse_spec(logdir_spec).values()), ""))

    @property
    def has_files(self) -> bool:
        return self.summaries.has_files or any(reader.has_files for reader in self._readers)

    def refresh(self) -> tuple[dict[str, CatalogEntry], list[str]]:
        """Read what is new. Give every timeline by name, and what could not be read."""
        with self._lock:
            entries = {}
            problems = self._refused + [p for each in self._followers for p in each.problems()]
            for reader in self._readers:
                reader.refresh()
                problems += reader.problems
                for timeline in reader.timelines:
                    name = url_name(timeline.name)
                    try:
                        entries[name] = self._entry(name, timeline)
                    except UsageError as error:
                        problems.append(f"{name}: {error}")
            self.entries = entries
            return entries, problems

    def find(self, name: str) -> CatalogEntry:
        entry = self.entries.get(name) or self.refresh()[0].get(name)
        if entry is None:
            raise UsageError(f"There is no timeline {name!r}.")
        return entry

    def experiment(self, log_dir: str) -> str:
        """Name a callback's log directory: by its path below TensorBoard's, or else by its own."""
        return url_name(log_dir or self._root_name)

    def _entry(self, name: str, timeline: Timeline) -> CatalogEntry:
        known = self.entries.get(name)
        if known is not None and known.timeline is timeline:
            return known
        overview = Overview(timeline)
        return CatalogEntry(timeline, overview, conclude(timeline, overview), f"{time.time_ns():x}")


def _last_folder(logdir: str) -> str:
    path = logdir if remote_url(logdir) else Path(os.path.abspath(logdir)).as_posix()
    return posixpath.basename(path.rstrip("/")) or path


def _parse_spec(spec: str) -> dict[str, str]:
    """Split "name:path,path" as TensorBoard does, and give each path a prefix of its own."""
    parts = [part for part in spec.split(",") if part]
    roots: dict[str, str] = {}
    for part in parts:
        name, colon, path = part.partition(":")
        if not colon or remote_url(part) or path.startswith("//") or os.path.isabs(part):
            name, path = Path(part).name if len(parts) > 1 else "", part
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        roots[next(n for n in itertools.chain([name], numbered) if n not in roots)] = path
    return roots
