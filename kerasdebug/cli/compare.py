"""`kerasdebug compare`: checks a saved model on one batch."""

import argparse
import sys
from typing import Any

from kerasdebug.cli.importing import add_import_option
from kerasdebug.cli.inputs import add_batch_options, model_and_batch, read_batch
from kerasdebug.cli.reports import print_report
from kerasdebug.diff.report import culprit_case_of
from kerasdebug.diff.reproducer.writing import script_path, write_reproducer
from kerasdebug.targets.words import Words, is_model_path
from kerasdebug.text import printable


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "compare",
        help="compare a saved model on a target with a reference, layer by layer",
        description="Compare a saved model on a target with a reference, layer by layer.",
    )
    parser.add_argument("model", help="a .keras or .h5 file, or an unzipped .keras folder")
    parser.add_argument(
        "--target",
        required=True,
        help="words such as xla+mixed_float16, torch or litert:int8; single, reloaded or again, "
        "for the model against itself; or a .keras, .h5, .tflite or .onnx file, or a "
        "SavedModel folder",
    )
    parser.add_argument("--reference", help="written like --target (default: cpu+eager+float32)")
    add_batch_options(parser, "a whole training step is checked")
    parser.add_argument("--layers", action="append", metavar="GLOB", help="judge only these")
    parser.add_argument(
        "--keep-float32", action="append", metavar="GLOB", help="run these layers in float32"
    )
    parser.add_argument("--tolerance", type=float, default=1.0, help="multiplies every limit")
    parser.add_argument("--training", action="store_true", help="run layers in training mode")
    parser.add_argument(
        "--gradients",
        action=argparse.BooleanOptionalAction,
        help="compare each layer's gradients too (default: with --training)",
    )
    parser.add_argument(
        "--reproducer", metavar="FILE.py", help="write a script that shows the culprit's fault"
    )
    parser.add_argument("--json", action="store_true", help="print every row as JSON")
    add_import_option(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    # Before Keras is imported, which takes seconds.
    _check_words(args)
    if args.reproducer:
        script_path(args.reproducer)
    arrays = read_batch(args)

    from kerasdebug.checker.compare import compare

    model, x, y = model_and_batch(args.model, *arrays)
    report = compare(
        model,
        x,
        args.target,
        reference=args.reference,
        layers=args.layers,
        training=args.training,
        gradients=args.gradients,
        tolerance=args.tolerance,
        keep_float32=args.keep_float32,
        y=y,
    )
    code = print_report(report, args.json)
    if args.reproducer and report.culprit:
        path, doubt = write_reproducer(culprit_case_of(report), args.reproducer)
        said = doubt or "It was run, and reproduces the fault."
        print(printable(f"Wrote {path}. {said}"), file=sys.stderr)
    return code


def _check_words(args: argparse.Namespace) -> None:
    for argument, text in (("--target", args.target), ("--reference", args.reference)):
        if text is not None and not is_model_path(text):
            Words.parse(text, argument)
