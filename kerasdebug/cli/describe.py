"""`kerasdebug describe`: a saved model's graph, or what differs between two."""

import argparse
import json
from typing import Any

from kerasdebug.errors import UsageError
from kerasdebug.structure.differences import differences
from kerasdebug.structure.structure import VIEWS
from kerasdebug.text import count, printable


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "describe",
        help="show a saved model's graph, or what differs between two",
        description="Show a saved model's graph, or what differs between two. No code is run.",
        epilog="With two models, the exit code is 1 if their structures differ.",
    )
    parser.add_argument(
        "path",
        help="a .keras, .h5, .pb, .pbtxt, .tflite, .onnx or event file, SavedModel or checkpoint",
    )
    parser.add_argument("other", nargs="?", help="a second model, to compare it with")
    parser.add_argument("--format", choices=list(VIEWS), default="text", help="(default: text)")
    parser.add_argument(
        "--json", dest="format", action="store_const", const="json", help="short for --format json"
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help="keep constants, initializers, savers, optimizers and summaries",
    )
    parser.add_argument(
        "--depth", type=int, metavar="N", help="fold neighbours whose names agree in N parts"
    )
    return parser


def run(args: argparse.Namespace) -> int:
    if args.other is not None and args.format not in ("text", "json"):
        raise UsageError(f"--format {args.format} shows one model. For two, use text or json.")

    from kerasdebug.describing.describe import describe

    first = describe(args.path, all=args.all, depth=args.depth)
    if args.other is None:
        print(first.view(args.format))
        return 0
    second = describe(args.other, all=args.all, depth=args.depth)
    found, notes = differences(first, second), list(dict.fromkeys(first.notes + second.notes))
    if first.format != second.format:
        notes.append(f"{first.format} and {second.format} may spell one model in different ways.")
    if args.format == "json":
        print(json.dumps({"notes": notes, "differences": list(map(vars, found))}, indent=2))
    else:
        summary = count(len(found), "difference") if found else "the same structure"
        header = [f"- {args.path}, + {args.other}: {summary}", *notes]
        print(*(printable(f"# {line}") for line in header), *(d.text for d in found), sep="\n")
    return 1 if found else 0
