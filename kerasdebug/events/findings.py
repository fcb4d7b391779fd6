"""Gathers the findings in a log directory, from its summaries and its diff timelines."""

import os
import warnings
from collections.abc import Iterable

from kerasdebug.errors import KerasDebugWarning, UsageError
from kerasdebug.events import format, summary_log
from kerasdebug.events.answer import Answer, conclude
from kerasdebug.events.folders import readable_log_dir
from kerasdebug.events.overview import Overview
from kerasdebug.events.summary_reader import SummaryReader, SummaryRun
from kerasdebug.events.timeline import LogReader, Timeline
from kerasdebug.stats.findings import Finding
from kerasdebug.text import printable


def findings(log_dir: str | os.PathLike[str]) -> list[Finding]:
    """Say what is wrong with the runs below a folder, earliest first, without Keras or a backend.

    Example:
        for finding in kerasdebug.findings("logs"):
            print(finding.run, finding.step, finding.message)

    What can't be read gives a KerasDebugWarning. A folder with no readable log is a UsageError,
    since an empty list would pass for a healthy run.
    """
    timelines, runs, problems = open_all(log_dir)
    if not timelines and not runs:
        raise UsageError(
            f"{os.fspath(log_dir)!r} holds no logs of kerasdebug. Give the log_dir of a "
            "SummaryCallback or a DiffCallback."
        )
    for problem in problems:
        warnings.warn(printable(problem), KerasDebugWarning, stacklevel=2)
    faulty = (line for line in timelines if line.first_fault_step is not None)
    return gather(runs, ((line, conclude(line, Overview(line))) for line in faulty))


def open_all(log_dir: str | os.PathLike[str]) -> tuple[list[Timeline], list[SummaryRun], list[str]]:
    """Read a folder once: its timelines, its summaries, and what could not be read."""
    root = readable_log_dir(log_dir, format.FILE_SUFFIX, summary_log.FILE_SUFFIX)
    checks, summaries = LogReader(root), SummaryReader(root)
    checks.refresh()
    summaries.refresh()
    runs = [run for run in summaries.runs if run.logged or run.findings]
    problems = checks.problems + summaries.problems
    if problems and not checks.timelines and not runs:
        raise UsageError(printable(f"No check can be read. {' '.join(problems[:3])}"))
    return checks.timelines, runs, problems


def gather(runs: Iterable[SummaryRun], answers: Iterable[tuple[Timeline, Answer]]) -> list[Finding]:
    """The findings of these summaries and the culprits of these timelines, earliest first."""
    found = [finding for run in runs for finding in run.findings]
    found += [
        Finding("diff", x.culprit, x.step, f"{x.sentence}, on {line.target}.", x.cause, line.run)
        for line, x in answers
        if x.status == "fault"
    ]
    return sorted(found, key=lambda finding: finding.step)
