"""Real TensorBoard on loopback, and a real browser that can reach nothing else.

with tensorboard("--logdir", logs) as server, chromium() as browser:
    with open_tab(browser, server.url) as tab:
        expect(tab.frame.locator("#answer")).to_contain_text("l2_norm")
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, FrameLocator, Page, expect, sync_playwright

LOADERS = ("rust", "python")
TIMEOUT_SECS = 600  # Only a guard against a hang.
_NOT_LOOPBACK = re.compile(r"^https?://(?!(127\.0\.0\.1|localhost)[:/])")
# TensorBoard imports TensorFlow if it can, which takes seconds and changes nothing that we use.
_WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None; "
_MAIN = "from tensorboard.main import run_main; run_main()"


@dataclass(frozen=True)
class Server:
    """A running TensorBoard. Its `url` ends in a slash."""

    url: str
    pid: int


@contextlib.contextmanager
def tensorboard(
    *arguments: str | Path,
    loader: str = "rust",
    python: str | Path = sys.executable,
    with_tensorflow: bool = False,
) -> Iterator[Server]:
    """Run TensorBoard on a free loopback port, under one of LOADERS."""
    program = _MAIN if with_tensorflow else _WITHOUT_TENSORFLOW + _MAIN
    fast = {"rust": "true", "python": "false"}[loader]
    command = [python, "-c", program, "--host=127.0.0.1", "--port=0", f"--load_fast={fast}"]
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "tensorboard.log")
        with open(log, "wb") as output:
            process = subprocess.Popen(
                [*command, *arguments],
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=scratch,
                env={**os.environ, "TMPDIR": scratch},
                start_new_session=True,
            )
        try:
            yield Server(_wait_for_url(process, log), process.pid)
        finally:
            # The group holds the Rust data server too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_for_url(process: subprocess.Popen, log: Path) -> str:
    deadline = time.monotonic() + TIMEOUT_SECS
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"TensorBoard \S+ at (http://\S+) ", log.read_text(errors="replace")):
            return found[1]
        time.sleep(0.05)
    raise RuntimeError(f"TensorBoard did not start:\n{log.read_text(errors='replace')}")


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """Launch $CHROMIUM, or the one on PATH, or else Playwright's own.

    Playwright allows one of these at a time in a thread, so share it no wider than a module.
    """
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    expect.set_options(timeout=TIMEOUT_SECS * 1000 / 3)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        try:
            yield browser
        finally:
            browser.close()


@dataclass(frozen=True)
class Tab:
    """A browser page.

    Attributes:
        errors: Console errors and uncaught exceptions, from every frame.
        blocked: Requests to other hosts than loopback, none of which were sent.
    """

    page: Page
    errors: list[str]
    blocked: list[str]

    @property
    def frame(self) -> FrameLocator:
        """The kerasdebug dashboard."""
        return self.page.frame_locator("iframe[src*='name=kerasdebug']")

    def settle(self) -> None:
        """Wait until the dashboard has drawn all that it has asked for."""
        self.frame.locator("main[aria-busy='false']").wait_for(state="attached")


@contextlib.contextmanager
def open_tab(browser: Browser, url: str | None = None, **options: Any) -> Iterator[Tab]:
    """Open a page with no history. `options` go to Playwright's `new_context`."""
    context = browser.new_context(**{"viewport": {"width": 1366, "height": 768}, **options})
    context.set_default_timeout(TIMEOUT_SECS * 1000 / 3)
    tab = Tab(context.new_page(), [], [])

    def block(route: Any) -> None:
        tab.blocked.append(route.request.url)
        route.abort()

    def note(message: Any) -> None:
        # Under --path_prefix, TensorBoard's own page asks for its fonts without the prefix.
        if message.type == "error" and "/font-roboto/" not in message.location["url"]:
            tab.errors.append(f"{message.text} ({message.location['url']})")

    context.route(_NOT_LOOPBACK, block)
    tab.page.on("console", note)
    tab.page.on("pageerror", lambda error: tab.errors.append(error.stack or str(error)))
    try:
        if url is not None:
            tab.page.goto(url)
        yield tab
    finally:
        context.close()
