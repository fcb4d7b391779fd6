"""`kerasdebug export logs diff.json`: the stored values of one check, as a file."""

import argparse
import json
import sys
from typing import Any

from kerasdebug.cli.show import add_log_arguments, load, only
from kerasdebug.diff.coverage import count_rows
from kerasdebug.diff.export import Export
from kerasdebug.events.answer import conclude
from kerasdebug.events.overview import Overview
from kerasdebug.text import printable


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("export", help="write both sides' stored values to a file")
    add_log_arguments(parser)
    parser.add_argument("path", help="a .json, .zip or .npz file, or a new folder")
    parser.add_argument("--step", type=int, help="default: where the fault began, or else the last")
    parser.add_argument(
        "--index", default="0-9", help="as in 0-3,9,10-100; -1 for all; faults (default: 0-9)"
    )


def run(args: argparse.Namespace) -> int:
    timeline = only(load(args)[0])
    step = conclude(timeline, Overview(timeline)).step if args.step is None else args.step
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
