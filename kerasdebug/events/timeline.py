"""Timelines: finding them in a log directory, and putting their checks in order."""

import bisect
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kerasdebug.diff.records import Side
from kerasdebug.diff.report import Report
from kerasdebug.errors import KerasDebugWarning, UsageError
from kerasdebug.events import format, tensors
from kerasdebug.events.folders import readable_log_dir
from kerasdebug.events.names import MAX_DEPTH
from kerasdebug.events.reader import Check, FileReader
from kerasdebug.text import count, printable


class Timeline:
    """One target's checks over one training run.

    Attributes:
        run: Its folder below the log directory.
        name: Unique in the log directory: `run`, and a note if it was superseded.
        superseded: Whether a resumed run went back behind these checks.
        steps: The steps that were checked, strictly increasing.
        problems: What could not be read in its folder, a sentence for each.
    """

    def __init__(
        self, run: str, checks: Sequence[Check], problems: Sequence[str], superseded: int = 0
    ) -> None:
        self.run = run
        self.name = f"{run} (superseded {superseded})" if superseded else run
        self.superseded = bool(superseded)
        self.steps = [check.step for check in checks]
        self.problems = list(problems)
        self._checks = checks

    @property
    def target(self) -> Side:
        """Where the target ran, in the last check."""
        return self._checks[-1].header.target

    @property
    def reference(self) -> Side:
        """Where the reference ran, in the last check."""
        return self._checks[-1].header.reference

    @property
    def first_fault_step(self) -> int | None:
        """The first step at which a row was at fault or the outputs differed."""
        return next((check.step for check in self._checks if check.faulty), None)

    def report(self, step: int) -> Report:
        """Rebuild the report of a checked step. Its values are the stored tensors."""
        place = bisect.bisect_left(self.steps, step)
        if self.steps[place : place + 1] != [step]:
            near = ", ".join(map(str, self.steps[max(place - 2, 0) : place + 2]))
            raise UsageError(f"Step {step} was not checked in {self.name!r}. Nearest: {near}.")
        return self._checks[place].report()

    def __repr__(self) -> str:
        return (
            f"<Timeline {self.name!r}: {count(len(self.steps), 'check')}, steps {self.steps[0]} "
            f"to {self.steps[-1]}, first_fault_step={self.first_fault_step}>"
        )


def checks_of(timeline: Timeline) -> Sequence[Check]:
    """Give what is in memory of each check, for views over a whole timeline."""
    return timeline._checks


def read(log_dir: str | os.PathLike[str]) -> list[Timeline]:
    """Read every timeline below a folder or a URL, without Keras or a backend.

    What can't be read gives a KerasDebugWarning, or a UsageError if nothing else is there.
    """
    logs = open_logs(log_dir)
    for problem in logs.problems:
        warnings.warn(printable(problem), KerasDebugWarning, stacklevel=2)
    return logs.timelines


def open_logs(log_dir: str | os.PathLike[str]) -> "LogReader":
    """Read a folder once, and leave it to the caller to report its problems."""
    logs = LogReader(readable_log_dir(log_dir, format.FILE_SUFFIX))
    logs.refresh()
    if logs.problems and not logs.timelines:
        raise UsageError(printable(f"No check can be read. {' '.join(logs.problems[:3])}"))
    return logs


class LogReader:
    """Follows every timeline below a folder, and never leaves that folder.

    Attributes:
        timelines: By run; each run's current timeline comes before those that it superseded.
            A timeline is never changed, only replaced, and only when its folder has changed.
        problems: What could not be read.
    """

    def __init__(self, root: Path, prefix: str = "") -> None:
        self._root = root
        self._prefix = prefix
        self._folders: dict[Path, _Folder] = {}
        self.timelines: list[Timeline] = []
        self.problems: list[str] = []

    @property
    def has_files(self) -> bool:
        """Whether any event file is ours, readable or not."""
        return bool(self._folders)

    def refresh(self) -> None:
        """Read what is new."""
        problems: list[str] = []
        folders = {}
        for path, names in self._walk(self._root, problems, MAX_DEPTH):
            folders[path] = self._folders.get(path) or _Folder(path, self._run(path))
            folders[path].refresh(names)
            problems += folders[path].problems
        self._folders = folders
        self.timelines = [line for folder in folders.values() for line in folder.timelines]
        self.problems = problems

    def _run(self, path: Path) -> str:
        return (self._prefix / path.relative_to(self._root)).as_posix()

    def _walk(
        self, folder: Path, problems: list[str], depth: int
    ) -> Iterator[tuple[Path, list[str]]]:
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: _natural(entry.name))
        except FileNotFoundError:
            return
        except OSError as error:
            problems.append(f"{self._run(folder)} can't be listed: {error.strerror}.")
            return
        ours = [entry for entry in entries if entry.name.endswith(format.FILE_SUFFIX)]
        if names := [entry.name for entry in ours if entry.is_file(follow_symlinks=False)]:
            yield folder, names
        for entry in entries:
            if entry.is_symlink():
                if (entry in ours or os.path.isdir(entry)) and self._leads_out(entry.path):
                    run = self._run(folder / entry.name)
                    problems.append(f"{run} is a link out of the log directory, and was skipped.")
            elif entry.is_dir() and not (names and entry.name == tensors.FOLDER):
                if depth:
                    yield from self._walk(folder / entry.name, problems, depth - 1)
                else:
                    run = self._run(folder / entry.name)
                    problems.append(f"{run} lies over {MAX_DEPTH} folders deep, and was skipped.")

    def _leads_out(self, link: str) -> bool:
        return not Path(os.path.realpath(link)).is_relative_to(os.path.realpath(self._root))


class _Folder:
    """One writer's folder: an event file for each `fit`."""

    def __init__(self, path: Path, run: str) -> None:
        self._path = path
        self._run = run
        self._files: dict[str, FileReader] = {}
        self._headers: dict[int, format.Header] = {}
        self.timelines: list[Timeline] = []
        self.problems: list[str] = []

    def refresh(self, names: list[str]) -> None:
        before = list(self._files)
        self._files = {
            n: self._files.get(n) or FileReader(self._path / n, self._headers) for n in names
        }
        files = self._files.values()
        changes = [file.refresh() for file in files]
        if any(changes) or before != names:
            self.problems = [f"{self._run}/{text}" for file in files for text in file.problems]
            lines = _untangle(check for file in files for check in file.checks)
            self.timelines = [
                Timeline(self._run, checks, self.problems, superseded=number)
                for number, checks in enumerate(lines)
                if checks
            ]


def _untangle(checks: Iterable[Check]) -> list[list[Check]]:
    """Give the current line of checks, and then each stretch that a resumed run went back on."""
    current: list[Check] = []
    lines = [current]
    for check in checks:
        if current and check.step <= current[-1].step:
            cut = bisect.bisect_left(current, check.step, key=lambda earlier: earlier.step)
            first, *later = current[cut:]
            del current[cut:]
            if later or first.faulty or not first.closing or first.step != check.step:
                lines.append([first, *later])
        current.append(check)
    return lines


def _natural(name: str) -> list[str | int]:
    """Order "run.2" before "run.10"."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
