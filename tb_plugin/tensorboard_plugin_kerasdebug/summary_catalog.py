"""The summaries below TensorBoard's log directories, and the timelines that go with them."""

import posixpath
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from kerasdebug.errors import UsageError
from kerasdebug.events.layer_series import Table
from kerasdebug.events.overview import wall_times
from kerasdebug.events.summary_reader import SummaryReader, SummaryRun
from kerasdebug.events.timeline import Timeline
from kerasdebug.events.times import LayerTimes
from kerasdebug.stats.findings import Finding


@dataclass(frozen=True, eq=False)
class Summary:
    """A `SummaryRun` as it stood at one refresh, since the next one changes that in place."""

    run: str
    revision: str
    logged: int
    steps: tuple[int, int]
    wall_times: tuple[float, float]
    table: Table
    findings: list[Finding]
    times: LayerTimes | None

    @property
    def log_dir(self) -> str:
        return posixpath.dirname(self.run)

    @property
    def layers(self) -> set[str]:
        """Every layer that has a statistic, a finding or a time."""
        times = self.times
        timed = (*times.forward, *times.backward, *times.merged) if times else ()
        return {*self.table.layers, *timed, *(x.layer for x in self.findings if x.layer)}


class SummaryCatalog:
    """It has its own lock, so that no timeline waits for a long file of histograms.

    Attributes:
        entries: Every run by name, as of the last refresh.
    """

    def __init__(self, readers: Iterable[SummaryReader]) -> None:
        self._readers = list(readers)
        self._lock = threading.Lock()
        self.entries: dict[str, Summary] = {}
        self._known: dict[tuple[SummaryRun, int], Summary] = {}

    @property
    def has_files(self) -> bool:
        return any(reader.has_files for reader in self._readers)

    def refresh(self) -> tuple[dict[str, Summary], list[str]]:
        """Read what is new. Give every run by name, and what could not be read."""
        with self._lock:
            for reader in self._readers:
                reader.refresh()
            runs = (run for reader in self._readers for run in reader.runs)
            keys = ((run, run.version) for run in runs if run.logged or run.findings)
            self._known = {key: self._known.get(key) or _frozen(key[0]) for key in keys}
            self.entries = {url_name(each.run): each for each in self._known.values()}
            return self.entries, [x for reader in self._readers for x in reader.problems]

    def find(self, name: str) -> Summary:
        summary = self.entries.get(name) or self.refresh()[0].get(name)
        if summary is None:
            raise UsageError(f"There are no summaries {name!r}.")
        return summary


def url_name(name: str) -> str:
    """A folder's name need not be valid Unicode, but it must survive a URL."""
    return name.encode(errors="backslashreplace").decode()


def log_dir_of(timeline: Timeline) -> str:
    """The folder that holds its `diff` folder, below TensorBoard's log directory."""
    return posixpath.dirname(posixpath.dirname(timeline.run))


def summary_beside(timeline: Timeline, summaries: Iterable[Summary]) -> Summary | None:
    """The summaries of the same training: in the same log directory, and written meanwhile.

    The folders' numbers don't tell, since either callback may have been left out of a run.
    """
    near = [each for each in summaries if each.log_dir == log_dir_of(timeline)]
    if not near or (span := wall_times(timeline)) is None:
        return None
    meanwhile = (x for x in near if x.wall_times[0] <= span[1] and span[0] <= x.wall_times[1])
    return min(meanwhile, key=lambda each: abs(each.wall_times[0] - span[0]), default=None)


def _frozen(run: SummaryRun) -> Summary:
    steps = run.first_step or 0, run.last_step or 0
    facts = run.logged, steps, run.wall_times, run.table, run.findings, run.times
    return Summary(run.run, f"{time.time_ns():x}", *facts)
