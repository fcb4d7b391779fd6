"""Imports point down the list in docs/development.md, and heavy libraries keep to their place."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PLUGIN = "tensorboard_plugin_kerasdebug"
LIBRARIES = {"keras", "tensorflow", "jax", "torch"}
# Modules beside the packages, which hold what all of them share.
LOOSE = {path.stem for path in (ROOT / "kerasdebug").glob("*.py")}


def documented_levels():
    layout = (ROOT / "docs/development.md").read_text("utf-8").split("## Layout")[1].split("##")[0]
    cells = (line.split("|")[1] for line in layout.splitlines() if line.startswith("| `"))
    return {name: at for at, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}


LEVELS = documented_levels()


def imports(folder):
    """Each file with each dotted name that it imports, inside functions too."""
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield str(path.relative_to(ROOT)), (start + alias.name).split(".")


def test_the_list_has_every_package():
    packages = {path.parent.name for path in (ROOT / "kerasdebug").glob("*/__init__.py")}
    assert packages == set(LEVELS)


@pytest.mark.parametrize("package", [*LEVELS, PLUGIN])
def test_imports_point_down(package):
    is_plugin = package == PLUGIN
    folder = ROOT / ("tb_plugin" if is_plugin else "kerasdebug") / package
    least = LEVELS["events"] if is_plugin else LEVELS[package] + 1
    upward = [
        (path, name[1])
        for path, name in imports(folder)
        if name[0] == "kerasdebug" and name[1] not in (package, *LOOSE)
        if LEVELS[name[1]] < least
    ]
    assert not upward


@pytest.mark.parametrize(
    "folder", ["kerasdebug/events", "kerasdebug/diff", "kerasdebug/stats", "tb_plugin"]
)
def test_reading_needs_neither_keras_nor_a_backend(folder):
    assert not [(path, name) for path, name in imports(ROOT / folder) if name[0] in LIBRARIES]


def test_nothing_imports_what_keras_keeps_private():
    assert not [path for path, name in imports(ROOT / "kerasdebug") if name[:2] == ["keras", "src"]]


def test_no_two_classes_share_a_name():
    paths = [*(ROOT / "kerasdebug").rglob("*.py"), *(ROOT / "tb_plugin" / PLUGIN).rglob("*.py")]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, uses in names.items() if uses > 1]


def test_the_judge_imports_nothing_that_runs_a_model():
    names = (name for _, name in imports(ROOT / "kerasdebug/diff/judging"))
    assert {name[1] for name in names if name[0] == "kerasdebug"} <= {"diff", *LOOSE}
