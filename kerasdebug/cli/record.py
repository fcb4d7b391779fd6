"""`kerasdebug record`: writes a saved model's values on one batch to a file."""

import argparse
import json
from typing import Any

from kerasdebug.cli.importing import add_import_option
from kerasdebug.cli.inputs import add_batch_options, model_and_batch, read_batch
from kerasdebug.targets.words import Words
from kerasdebug.text import printable


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "record",
        help="record a saved model on one batch, to verify it on another machine or version",
        description="Record a saved model on one batch, to verify it on another machine or "
        "version. The recording holds the batch and the weights.",
    )
    parser.add_argument("model", help="a saved Keras model")
    parser.add_argument("recording", help="the file to write, such as laptop.kdrec")
    add_batch_options(parser, "a whole training step is recorded")
    parser.add_argument(
        "--setup", help="words such as cpu+eager+float32 (default: as fit runs the model here)"
    )
    parser.add_argument("--training", action="store_true", help="run layers in training mode")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    add_import_option(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    # Before Keras is imported, which takes seconds.
    if args.setup is not None:
        Words.parse(args.setup, "--setup")
    arrays = read_batch(args)

    from kerasdebug.recording.record import record

    model, x, y = model_and_batch(args.model, *arrays)
    path = record(model, x, args.recording, y=y, setup=args.setup, training=args.training)
    size = path.stat().st_size
    text = printable(f"Wrote {path} ({size:,} bytes). It holds the batch and the weights.")
    print(json.dumps({"path": str(path), "bytes": size}, indent=2) if args.json else text)
    return 0
