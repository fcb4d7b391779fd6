"""Programs written against a release keep working, and docs/api.md lists what they may use.

`public_api.txt` may gain lines, and a signature may gain keywords at its end. Nothing else changes.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import kerasdebug as kd
from kerasdebug import hooks
from kerasdebug.cli.main import COMMANDS
from kerasdebug.diff.records import LayerValues, Metrics, Side

ROOT = Path(__file__).parent.parent
NAMED = {name: getattr(module, name) for module in (kd, hooks) for name in module.__all__}
# Users are handed these, but never make one.
HANDED_OUT = (kd.Report, kd.LayerDiff, kd.Finding, kd.Structure, kd.Timeline, kd.Cure)
HANDED_OUT += (Metrics, Side, LayerValues)


def signature(function):
    found = inspect.signature(function)
    bare = (p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self")
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = {**vars(kind), **{field.name: None for field in fields}}
    found |= vars(kind("run", [], [])) if kind is kd.Timeline else {}
    for name, member in sorted(found.items()):
        if not name.startswith("_"):
            yield f"{kind.__name__}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def python_lines():
    for name, thing in NAMED.items():
        is_made = callable(thing) and thing not in (
            *HANDED_OUT,
            kd.UsageError,
            kd.KerasDebugWarning,
        )
        yield name + (signature(thing) if is_made else "")
    for kind in (kd.SummaryWriter, *HANDED_OUT):
        yield from members(kind)


def command_lines():
    subparsers = argparse.ArgumentParser().add_subparsers()
    for command in COMMANDS:
        command.add_parser(subparsers)
    for name, parser in subparsers.choices.items():
        for action in parser._actions[1:]:
            yield f"kerasdebug {name} {' '.join(action.option_strings) or action.dest.upper()}"


def test_the_public_signatures_are_those_that_were_promised():
    pinned = (ROOT / "tests/public_api.txt").read_text("utf-8").splitlines()
    assert [*python_lines(), *command_lines()] == pinned


def test_the_reference_has_every_signature_and_member():
    reference = " ".join((ROOT / "docs/api.md").read_text("utf-8").split()).replace('"', "'")
    reference = reference.replace("( ", "(").replace(", )", ")").replace("10**9", "1000000000")
    spelled = (re.sub(r"^\w+\.", ".", line) for line in python_lines())
    missing = [line for line in spelled if line not in reference]
    assert not missing
