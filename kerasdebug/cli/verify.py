"""`kerasdebug verify`: compares a model on this machine with a recording."""

import argparse
from typing import Any

from kerasdebug.cli.importing import add_import_option
from kerasdebug.cli.reports import print_report
from kerasdebug.targets.words import Words


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "verify",
        help="compare a model on this machine with a recording, layer by layer",
        description="Compare a model on this machine with a recording, layer by layer.",
    )
    parser.add_argument("recording", help="a file that record wrote")
    parser.add_argument(
        "--model", help="a saved Keras model to run with the recorded weights (default: rebuild it)"
    )
    parser.add_argument(
        "--target", help="words such as gpu+mixed_float16 (default: as fit runs the model here)"
    )
    parser.add_argument("--layers", action="append", metavar="GLOB", help="judge only these")
    parser.add_argument("--tolerance", type=float, default=1.0, help="multiplies every limit")
    parser.add_argument("--json", action="store_true", help="print every row as JSON")
    add_import_option(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    if args.target is not None:  # Before Keras is imported, which takes seconds.
        Words.parse(args.target, "--target")

    from kerasdebug.recording.verify import verify
    from kerasdebug.targets.loading import load_model

    model = None if args.model is None else load_model(args.model, compiled=True)
    report = verify(
        args.recording, model, target=args.target, layers=args.layers, tolerance=args.tolerance
    )
    return print_report(report, args.json)
