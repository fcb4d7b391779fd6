"""`kerasdebug show logs`: what each timeline says, and the findings in the summaries."""

import argparse
import dataclasses
import json
import math
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

from kerasdebug.diff.render import as_json
from kerasdebug.errors import UsageError, nearest
from kerasdebug.events.answer import Answer, Fault, Unchecked, conclude
from kerasdebug.events.findings import gather, open_all
from kerasdebug.events.names import newer_runs
from kerasdebug.events.overview import Overview
from kerasdebug.events.summary_reader import SummaryRun
from kerasdebug.events.timeline import Timeline, open_logs
from kerasdebug.stats.health.rules import PATIENCE
from kerasdebug.text import count, printable

_LISTED = 5


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("show", help="say what went wrong in a log, and when")
    add_log_arguments(parser)
    parser.add_argument("--step", type=int, help="print a DiffCallback's check of this step")


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    """Add what every command that reads a log takes."""
    parser.add_argument("log_dir", help="the log_dir of a callback, or a folder above it")
    parser.add_argument("--run", help="one run, by the name that `show` prints")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def load(args: argparse.Namespace) -> tuple[list[Timeline], list[str]]:
    """Give the timelines that the arguments name, and print what could not be read."""
    logs = open_logs(args.log_dir)
    names = _choose(args, [line.name for line in logs.timelines], logs.problems)
    return [line for line in logs.timelines if line.name in names], logs.problems


def _choose(args: argparse.Namespace, names: list[str], problems: list[str]) -> list[str]:
    for problem in problems:
        print(f"warning: {printable(problem)}", file=sys.stderr)
    if names and args.run not in (None, *names):
        near = nearest(args.run, names)
        raise UsageError(f"--run {args.run!r} names no timeline. Nearest: {near}.")
    return [name for name in names if args.run in (None, name)]


def only(timelines: list[Timeline]) -> Timeline:
    """Give the one timeline that is meant."""
    current = [line for line in timelines if not line.superseded] or timelines
    if not current:
        raise UsageError(
            "The folder holds no checks. Give the log_dir of a DiffCallback. The statistics of a "
            "SummaryCallback are shown in TensorBoard."
        )
    if len(current) > 1:
        names = _some(repr(line.name) for line in timelines)
        raise UsageError(f"There are {len(timelines)} timelines. Choose one with --run: {names}.")
    return current[0]


def run(args: argparse.Namespace) -> int:
    if args.step is not None:
        report = only(load(args)[0]).report(args.step)
        print(json.dumps(as_json(report)) if args.json else report)
        faulty = report.faults or report.output.verdict not in ("ok", "unchecked")
        return 1 if faulty else 0 if report.ok else 3

    timelines, runs, problems = open_all(args.log_dir)
    everything = [*(line.run for line in timelines), *(each.run for each in runs)]
    names = _choose(args, [line.name for line in timelines] + [x.run for x in runs], problems)
    timelines, runs = [x for x in timelines if x.name in names], [x for x in runs if x.run in names]
    answers = [(line, conclude(line, Overview(line))) for line in timelines]
    found = gather(runs, answers)
    if args.json:
        result = {
            "timelines": [_json(*pair) for pair in answers],
            "summaries": [_summaries_json(each) for each in runs],
            "findings": [finding.as_json() for finding in found],
            "problems": problems,
        }
        print(json.dumps(result))
    elif answers or runs:
        blocks = [(line.run, _text(line, answer)) for line, answer in answers]
        blocks += [(each.run, _summaries_text(each)) for each in runs]
        # What went wrong first is the likeliest cause of the rest. On a tie, a diff says more.
        firsts = {finding.run: finding.step for finding in reversed(found)}
        newer = newer_runs(everything)
        blocks.sort(key=lambda block: (block[0] in newer, firsts.get(block[0], math.inf)))
        print("\n\n".join(_with_newer(text, newer.get(run)) for run, text in blocks))
    else:
        print(
            f"No checks or summaries in {printable(args.log_dir)}. Train with "
            "kerasdebug.DiffCallback() or kerasdebug.SummaryCallback()."
        )
    is_clean = (answers or runs) and all(answer.status == "agrees" for _, answer in answers)
    # What could not be read may have held a fault.
    unread = [*(x.problems for x in timelines), *(x.problems for x in runs)]
    return 1 if found else 0 if is_clean and not (any(unread) if args.run else problems) else 3


def _with_newer(text: str, newer: str | None) -> str:
    return text if newer is None else f"{text}\n  newer run  {printable(newer)}"


def _summaries_json(run: SummaryRun) -> dict[str, Any]:
    steps = {"first_step": run.first_step, "last_step": run.last_step}
    return {"run": run.run, "logged_steps": run.logged, **steps}


def _summaries_text(run: SummaryRun) -> str:
    found = run.findings
    verdict = count(len(found), "finding") if found else "No finding"
    logged = f"{count(run.logged, 'logged step')}, from step {run.first_step} to {run.last_step}"
    facts = [(f"step {x.step}", x.message) for x in found]
    if not found and (run.last_step or 0) - (run.first_step or 0) < PATIENCE:
        facts = [("note", f"Most health rules need logged steps that are {PATIENCE} apart.")]
    return _block(f"{verdict} in {run.run} ({logged}).", facts)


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
        f"{fault.name} ({_phase(fault)}from step {fault.step}, in {count(fault.checks, 'check')})"
        for fault in answer.faults
    )
    unchecked = _some(
        f"{gap.name} ({_phase(gap)}in {count(gap.checks, 'check')}: {gap.cause.rstrip('.')})"
        for gap in answer.unchecked
    )
    facts = {
        "cause": answer.cause,
        "source": answer.source,
        "run": timeline.name,
        "reference": str(timeline.reference),
        "target": str(timeline.target),
        "checks": f"{len(steps):,}, from step {steps[0]} to {steps[-1]}",
        "at fault": faults,
        "unchecked": unchecked,
        "left out": " ".join(answer.not_compared),
    }
    return _block(f"{answer.sentence}.", facts.items())


def _phase(row: Fault | Unchecked) -> str:
    """Name the phase only of the parts that have two."""
    return f"{row.phase}, " if row.part in ("layer", "loss") else ""


def _block(headline: str, facts: Iterable[tuple[str, str]]) -> str:
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent=" " * 13, break_long_words=False, break_on_hyphens=False
    )
    lines = [wrapper.fill(printable(f"  {key:<10} {text}")) for key, text in facts if text]
    return "\n".join([printable(headline), *lines])


def _some(items: Iterable[str]) -> str:
    listed = list(items)
    more = [f"and {len(listed) - _LISTED:,} more"] if len(listed) > _LISTED else []
    return ", ".join(listed[:_LISTED] + more)
