"""`kerasdebug diagnose`: looks for what is wrong with a saved model, without training it."""

import argparse
import json
from typing import Any

from kerasdebug.cli.importing import add_import_option
from kerasdebug.cli.inputs import add_batch_options, model_and_batch, read_batch


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "diagnose",
        help="look for what stops a saved model from learning, or makes it wrong at inference",
        description="Look for what stops a saved model from learning, or makes it wrong at "
        "inference.",
    )
    parser.add_argument("model", help="a .keras or .h5 file, or an unzipped .keras folder")
    add_batch_options(parser, "the loss and the labels are checked too")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    add_import_option(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    arrays = read_batch(args)  # Before Keras is imported, which takes seconds.

    from kerasdebug.diagnosing.diagnose import examine

    found = examine(*model_and_batch(args.model, *arrays), None)
    result = {
        "findings": [finding.as_json() for finding in found.findings],
        "checked": found.checked,
        "not_checked": found.not_checked,
    }
    print(json.dumps(result, indent=2) if args.json else found)
    return 1 if found.findings else 0
