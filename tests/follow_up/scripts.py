"""Runs a reproducer in the tests' own process, which is far quicker than starting Keras anew."""

import contextlib
import io
import runpy

import keras

from kerasdebug.diff.report import culprit_case_of
from kerasdebug.diff.reproducer import running
from kerasdebug.diff.reproducer.script import write_script


def run_here(path):
    """Return a script's exit code and what it printed. Both sides must be on this backend."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            return stop.code, printed.getvalue()
        finally:
            keras.config.set_dtype_policy("float32")
    raise AssertionError("The script gave no exit code.")


def whole_script(report, folder):
    """Save the culprit's script with its whole batch, and return the path."""
    running.save(write_script(culprit_case_of(report)), folder / "whole.py")
    return folder / "whole.py"


def edited(path, old, new):
    """Save a copy of a script with its fault mended, and return the path."""
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")
    return path
