"""Logs that earlier code wrote open, whole, and say what they said then."""

import json
import shutil
from pathlib import Path

import pytest

import kerasdebug as kd
from kerasdebug.events import format
from tests.stored.make import contents

KEPT = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


def assert_includes(found, expected, where=""):
    """A later release may tell more, but nothing less and nothing else."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where}/{key}"
            assert_includes(found[key], value, f"{where}/{key}")
    elif isinstance(expected, list):
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_includes(*pair, f"{where}/{at}")
    else:
        assert found == expected, where


@pytest.mark.parametrize("kept", KEPT, ids=lambda path: path.name)
def test_a_kept_log_reads_as_it_did(kept, tmp_path):
    folder = shutil.copytree(kept, tmp_path / "logs")
    assert_includes(contents(folder), json.loads((kept / "expected.json").read_text()))
    (timeline,) = kd.read(folder)
    assert (timeline.problems, timeline.report(0).culprit.name) == ([], "exp")
    assert ("diff", "exp", 0) in [(x.kind, x.layer, x.step) for x in kd.findings(folder)]


def test_the_current_format_has_one():
    assert any(path.name.startswith(f"v{format.VERSION}-") for path in KEPT)
