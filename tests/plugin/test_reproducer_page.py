"""A fault's line of code, and the download of its reproducer, in a real browser."""

import io
import zipfile

import pytest
from playwright.sync_api import expect

from benchmarks import cases
from kerasdebug.diff.records import quoted_source
from tests.follow_up.scripts import run_here
from tests.follow_up.test_stored_reproducers import large_dense, train
from tests.plugin.test_dashboard import download

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def test_the_button_gives_a_script_that_fails_and_says_that_it_was_not_run(visit, logs, tmp_path):
    culprit = train(*cases.f16_unit_norm_overflow(), logs).report(0).culprit
    tab = visit()
    expect(tab.frame.locator("#source")).to_have_text(quoted_source(culprit))
    expect(tab.frame.locator("#layer .facts").first).to_contain_text("the target is wrong")
    name, content = download(tab, "reproducer")
    expect(tab.frame.locator("#reproducer-note")).to_contain_text("has not been run")
    (tmp_path / name).write_bytes(content)
    assert (name, run_here(tmp_path / name)[0]) == ("reproducer_step0.py", 1)


def test_large_weights_come_in_a_zip(visit, logs, tmp_path):
    train(*large_dense(), logs)
    name, content = download(visit(), "reproducer")
    zipfile.ZipFile(io.BytesIO(content)).extractall(tmp_path)
    assert (name, run_here(tmp_path / "reproducer_step0.py")[0]) == ("reproducer_step0.zip", 1)


def test_a_log_without_one_says_why_beside_the_button(visit, logs):
    train(*large_dense(), logs, tensors=None)
    tab = visit()
    tab.frame.locator("#download-reproducer").click()
    expect(tab.frame.locator("#reproducer-note.error")).to_contain_text('tensors="faults"')
