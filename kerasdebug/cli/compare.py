"""`kerasdebug compare`: checks a saved model on one batch."""

import argparse
import json
import os
import sys
from typing import Any

from kerasdebug.cli.inputs import arrange, read_inputs, sample_inputs
from kerasdebug.diff import render
from kerasdebug.diff.records import FAULTS
from kerasdebug.targets.words import Words, is_model_path


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "compare",
        help="compare a saved model on a target with a reference, layer by layer",
        description="Compare a saved model on a target with a reference, layer by layer.",
    )
    parser.add_argument("model", help="a .keras file")
    parser.add_argument(
        "--target",
        required=True,
        help="words such as xla+mixed_float16, torch or litert:int8; or a .keras, .tflite or "
        ".onnx file",
    )
    parser.add_argument("--reference", help="written like --target (default: cpu+eager+float32)")
    parser.add_argument(
        "--inputs",
        help="one batch: a .npy file, or a .npz file with one array per input (default: random)",
    )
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
    parser.add_argument("--json", action="store_true", help="print every layer as JSON")
    return parser


def run(args: argparse.Namespace) -> int:
    # Before Keras is imported, which takes seconds.
    _check_words(args)
    arrays = None if args.inputs is None else read_inputs(args.inputs)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    import keras

    from kerasdebug.capture.entries import declared_inputs
    from kerasdebug.checker.compare import compare
    from kerasdebug.targets.request import load_model

    model = load_model(args.model)
    declared = declared_inputs(model)
    structure = _input_nest(model, declared)
    if arrays is None:
        x = keras.tree.pack_sequence_as(structure, sample_inputs(declared))
        print("Using random inputs. Real ones (--inputs) show more faults.", file=sys.stderr)
    else:
        x = arrange(arrays, structure, declared)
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
    )
    print(json.dumps(render.as_json(report), indent=2) if args.json else report)
    if report.faults or report.output.verdict in FAULTS:
        return 1
    return 0 if report.ok else 3


def _input_nest(model: Any, declared: list[Any]) -> Any:
    # A Sequential has `inputs`, but no `input`.
    return getattr(model, "input", declared[0] if len(declared) == 1 else declared)


def _check_words(args: argparse.Namespace) -> None:
    for argument, text in (("--target", args.target), ("--reference", args.reference)):
        if text is not None and not is_model_path(text):
            Words.parse(text, argument)
