"""`kerasdebug cure`: finds the layers of a saved model to keep in float32."""

import argparse
import json
import math
from typing import Any

from kerasdebug.cli.importing import add_import_option
from kerasdebug.cli.inputs import add_batch_options, model_and_batch, read_batch
from kerasdebug.curing.result import Cure, Figures, file_path
from kerasdebug.curing.words import precision_words
from kerasdebug.diff import render
from kerasdebug.diff.records import FAULTS
from kerasdebug.text import printable


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "cure",
        help="find the fewest layers to keep in float32, for 16 bits or int8",
        description="Find the fewest layers to keep in float32, so that compare passes in 16 bits "
        "or int8. The exit code is that of the cured model's check.",
    )
    parser.add_argument("model", help="a .keras or .h5 file, or an unzipped .keras folder")
    parser.add_argument(
        "--target", required=True, help="litert:int8, or words such as xla+mixed_float16"
    )
    add_batch_options(parser, "a whole training step has to pass")
    parser.add_argument(
        "--save", metavar="FILE", help="write the cured model: a .tflite or a .keras file"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    add_import_option(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    # Before Keras is imported, and before a search that may take minutes.
    suffix = ".keras" if precision_words(args.target, "--target").precision else ".tflite"
    file = None if args.save is None else file_path(args.save, suffix, "--save")
    arrays = read_batch(args)

    from kerasdebug.curing.cure import cure

    model, x, y = model_and_batch(args.model, *arrays)
    found = cure(model, x, args.target, y=y)
    report, saved = found.report, None
    try:
        saved = str(found.save(file)) if file and report.ok else None
    finally:  # The search's answer is worth having even if the file can't be written.
        if args.json:
            print(json.dumps(_as_json(found, saved), indent=2))
        else:
            print(found)
            if saved:
                print(printable(f"Wrote {saved}."))
            elif found.keep_float32 and not file:
                print(f"To write the cured model, add --save cured{suffix}.")
    if report.faults or report.output.verdict in FAULTS:
        return 1
    return 0 if report.ok else 3


def _as_json(cure: Cure, saved: str | None) -> dict[str, Any]:
    def plain(figures: Figures) -> dict[str, Any]:
        return {key: x if math.isfinite(x) else None for key, x in figures._asdict().items()}

    return {
        "ok": cure.report.ok,
        "summary": cure.summary,
        "keep_float32": cure.keep_float32,
        "changes": cure.changes,
        "before": plain(cure.before),
        "after": cure.after and plain(cure.after),
        "checks": cure.checks,
        "notes": cure.notes,
        "saved": saved,
        "report": render.as_json(cure.report),
    }
