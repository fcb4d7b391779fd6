"""`kerasdebug export logs diff.json`: one check's stored values, or its reproducer."""

import argparse
import json
import sys
from typing import Any

from kerasdebug.cli.show import add_log_arguments, load, only
from kerasdebug.diff.coverage import count_rows
from kerasdebug.diff.export import Export
from kerasdebug.diff.report import culprit_case_of
from kerasdebug.diff.reproducer.writing import write_reproducer
from kerasdebug.events.answer import conclude
from kerasdebug.events.overview import Overview
from kerasdebug.text import printable


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export", help="write both sides' stored values to a file, or the culprit as a script"
    )
    add_log_arguments(parser)
    parser.add_argument(
        "path", help="a .json, .zip or .npz file, or a new folder; or a .py file for the reproducer"
    )
    parser.add_argument("--step", type=int, help="default: where the fault began, or else the last")
    parser.add_argument(
        "--index", default="0-9", help="as in 0-3,9,10-100; -1 for all; faults (default: 0-9)"
    )


def run(args: argparse.Namespace) -> int:
    timeline = only(load(args)[0])
    step = conclude(timeline, Overview(timeline)).step if args.step is None else args.step
    if args.path.endswith(".py"):
        path, doubt = write_reproducer(culprit_case_of(timeline.report(step)), args.path)
        fields = {"path": str(path), "run": timeline.name, "step": step, "notes": [doubt]}
        print(json.dumps(fields) if args.json else printable(f"Wrote {path}. {doubt}"))
        return 0
    export = Export(timeline.report(step), args.index)
    path = export.save(args.path)
    stored = [row.index for row in export.stored]
    for note in export.notes():
        print(f"warning: {printable(note)}", file=sys.stderr)
    if args.json:
        fields = {"path": str(path), "run": timeline.name, "step": step, "exported": stored}
        print(json.dumps({**fields, "not_stored": [*export.missing], "notes": export.notes()}))
    else:
        rows = count_rows(row.part for row in export.stored)
        print(printable(f"Wrote {rows} of step {step} to {path}"))
    return 0 if stored else 3
