"""`kerasdebug show logs`: what each timeline says."""

import argparse
import dataclasses
import json
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

from kerasdebug.diff.render import as_json, count, printable
from kerasdebug.errors import UsageError, nearest
from kerasdebug.events.answer import Answer, conclude
from kerasdebug.events.overview import Overview
from kerasdebug.events.timeline import Timeline, open_logs

_LISTED = 5


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("show", help="say which layer went wrong in a log, and when")
    add_log_arguments(parser)
    parser.add_argument("--step", type=int, help="print this step's report instead")


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    """Add what every command that reads a log takes."""
    parser.add_argument("log_dir", help="the log_dir of a DiffCallback, or a folder above it")
    parser.add_argument("--run", help="one timeline, by the name that `show` prints")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def load(args: argparse.Namespace) -> tuple[list[Timeline], list[str]]:
    """Give the timelines that the arguments name, and print what could not be read."""
    logs = open_logs(args.log_dir)
    for problem in logs.problems:
        print(f"warning: {printable(problem)}", file=sys.stderr)
    chosen = [line for line in logs.timelines if args.run in (None, line.name)]
    if logs.timelines and not chosen:
        near = nearest(args.run, (line.name for line in logs.timelines))
        raise UsageError(f"--run {args.run!r} names no timeline. Nearest: {near}.")
    return chosen, logs.problems


def only(timelines: list[Timeline]) -> Timeline:
    """Give the one timeline that is meant."""
    current = [line for line in timelines if not line.superseded] or timelines
    if not current:
        raise UsageError("The folder holds no checks. Give the log_dir of a DiffCallback.")
    if len(current) > 1:
        names = _some(repr(line.name) for line in timelines)
        raise UsageError(f"There are {len(timelines)} timelines. Choose one with --run: {names}.")
    return current[0]


def run(args: argparse.Namespace) -> int:
    timelines, problems = load(args)
    if args.step is not None:
        report = only(timelines).report(args.step)
        print(json.dumps(as_json(report)) if args.json else report)
        faulty = report.faults or report.output.verdict not in ("ok", "unchecked")
        return 1 if faulty else 0 if report.ok else 3

    answers = [(line, conclude(line, Overview(line))) for line in timelines]
    if args.json:
        print(json.dumps({"timelines": [_json(*pair) for pair in answers], "problems": problems}))
    elif answers:
        print("\n\n".join(_text(*pair) for pair in answers))
    else:
        print(f"No checks in {printable(args.log_dir)}. Train with kerasdebug.DiffCallback().")
    statuses = {answer.status for _, answer in answers}
    # What could not be read may have held a fault.
    unread = any(line.problems for line in timelines) if args.run else problems
    return 1 if "fault" in statuses else 0 if statuses == {"agrees"} and not unread else 3


def _json(timeline: Timeline, answer: Answer) -> dict[str, Any]:
    fields = dataclasses.asdict(answer)
    del fields["statement"]
    return {
        "run": timeline.name,
        "target": str(timeline.target),
        "reference": str(timeline.reference),
        "checks": len(timeline.steps),
        "first_fault_step": timeline.first_fault_step,
        "summary": answer.sentence,
        **fields,
    }


def _text(timeline: Timeline, answer: Answer) -> str:
    steps = timeline.steps
    faults = _some(
        f"{fault.name} ({fault.phase}, from step {fault.step}, in {count(fault.checks, 'check')})"
        for fault in answer.faults
    )
    unchecked = _some(
        f"{gap.name} ({gap.phase}, in {count(gap.checks, 'check')}: {gap.cause.rstrip('.')})"
        for gap in answer.unchecked
    )
    facts = {
        "cause": answer.cause,
        "run": timeline.name,
        "reference": str(timeline.reference),
        "target": str(timeline.target),
        "checks": f"{len(steps):,}, from step {steps[0]} to {steps[-1]}",
        "at fault": faults,
        "unchecked": unchecked,
    }
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent=" " * 13, break_long_words=False, break_on_hyphens=False
    )
    lines = [wrapper.fill(printable(f"  {key:<11}{text}")) for key, text in facts.items() if text]
    return "\n".join([printable(f"{answer.sentence}."), *lines])


def _some(items: Iterable[str]) -> str:
    listed = list(items)
    more = [f"and {len(listed) - _LISTED:,} more"] if len(listed) > _LISTED else []
    return ", ".join(listed[:_LISTED] + more)
