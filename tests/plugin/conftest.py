import contextlib
import shutil

import pytest

from tests import browser as helpers


@pytest.fixture(scope="session")
def shared_logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def server(shared_logs):
    with helpers.tensorboard("--logdir", shared_logs) as running:
        yield running


@pytest.fixture
def logs(shared_logs):
    """The folder that `server` reads, empty for each test."""
    for entry in shared_logs.iterdir():
        shutil.rmtree(entry)
    return shared_logs


@pytest.fixture(scope="module")
def browser():
    with helpers.chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser, server):
    """Opens the dashboard. The test fails on any console error or request to another host."""
    tabs = []
    with contextlib.ExitStack() as stack:

        def open_dashboard(link="#kerasdebug", *, url=server.url, script="", **options):
            tab = stack.enter_context(helpers.open_tab(browser, **options))
            tabs.append(tab)
            tab.page.add_init_script(script)
            tab.page.goto(url + link)
            tab.settle()
            return tab

        yield open_dashboard
        assert [(tab.errors, tab.blocked) for tab in tabs] == [([], [])] * len(tabs)
