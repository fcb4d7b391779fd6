"""What a terminal shows while a check keeps the user waiting."""

import contextlib
import io
import os
import re
import sys
import time

import pytest
from keras import layers

import kerasdebug as kd
from kerasdebug import progress as progress_module
from kerasdebug.callbacks import terminal
from kerasdebug.progress import progress
from tests.support import chain, normal

pytestmark = pytest.mark.every_backend


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def shown(self):
        """The lines as they stand now: a carriage return lets later text overwrite earlier."""
        lines = []
        for written in re.sub(r"\x1b\[\d*m|\x08", "", self.getvalue()).split("\n"):
            line = ""
            for part in written.split("\r"):
                line = part[3:] if part.startswith("\x1b[K") else part + line[len(part) :]
            lines.append(line)
        return lines


def as_terminal(monkeypatch, quiet_seconds=0):
    screen = Terminal()
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, screen)
    monkeypatch.setattr(progress_module, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setitem(os.environ, "COLUMNS", "80")
    return screen


def wait_for(screen, pattern):
    deadline = time.monotonic() + 60
    while not re.fullmatch(pattern, screen.shown()[-1]):
        assert time.monotonic() < deadline, screen.shown()
        time.sleep(0.01)


def model_and_data():
    x = normal(20, 4)
    model = chain(x, layers.Dense(3), layers.Dense(1))
    model.compile("sgd", "mse")
    return model, x, normal(20, 1)


def test_quick_work_writes_nothing(monkeypatch):
    screen = as_terminal(monkeypatch, quiet_seconds=3600)
    kd.compare(*model_and_data()[:2], "mixed_float16")
    assert screen.getvalue() == ""


def test_nothing_is_written_to_a_file_or_a_pipe(monkeypatch, capsys):
    monkeypatch.setattr(progress_module, "QUIET_SECONDS", 0)
    kd.compare(*model_and_data()[:2], "mixed_float16")
    assert "kerasdebug" not in capsys.readouterr().err


def test_the_line_appears_while_the_work_is_blocked_and_goes_with_it(monkeypatch):
    screen = as_terminal(monkeypatch, quiet_seconds=0.05)
    with contextlib.suppress(KeyboardInterrupt), progress("outer"):
        with progress("middle"), progress("inner") as show:
            show("3 of 7")
            wait_for(screen, r"kerasdebug: outer: inner: 3 of 7 \(\d+ s\)")
        wait_for(screen, r"kerasdebug: outer \(\d+ s\)")
        raise KeyboardInterrupt
    assert screen.shown() == [""]


def test_the_line_fits_a_narrow_terminal_and_keeps_out_of_printed_ones(monkeypatch):
    screen = as_terminal(monkeypatch)
    monkeypatch.setitem(os.environ, "COLUMNS", "30")
    with progress("a name with\na line break, " * 5):
        assert [len(line) for line in screen.shown()] == [29]
        terminal.say("a finding.")
    assert screen.shown() == ["kerasdebug: a finding.", ""]


def test_compare_says_what_it_is_doing(monkeypatch):
    screen = as_terminal(monkeypatch)
    kd.compare(*model_and_data()[:2], "mixed_float16")
    for phase in ("running the reference", "running the target", "comparing"):
        assert f"kerasdebug: checking the model: {phase}" in screen.getvalue()
    assert screen.shown() == [""]


def test_a_fit_ends_with_whole_progress_bars_and_the_time_of_its_checks(monkeypatch, tmp_path):
    screen, (model, x, y) = as_terminal(monkeypatch), model_and_data()
    callbacks = [kd.DiffCallback(tmp_path, every_steps=3), kd.SummaryCallback(tmp_path)]
    start = time.monotonic()
    model.fit(x, y, batch_size=5, epochs=2, verbose=1, callbacks=callbacks)
    seconds = time.monotonic() - start
    for work in ("checking step 3: running the target", "logging step 0", "examining the trained"):
        assert f"kerasdebug: {work}" in screen.getvalue()
    *lines, closing, empty = screen.shown()
    bars = [line.strip() for line in lines if not line.startswith(("kerasdebug: ", "Epoch"))]
    assert [bool(re.fullmatch(r"4/4 ━+ .* loss: [\d.]+", bar)) for bar in bars] == [True, True]
    assert not [line for line in (*lines, empty) if line.endswith(" s)")]
    assert 0 <= float(re.search(r" Checking took ([\d.]+) s\.$", closing)[1]) <= seconds + 0.05
