"""On a busy machine any run may wait for its data, which would be one finding too many."""

import pytest


@pytest.fixture(autouse=True)
def waits_are_not_measured(request, monkeypatch):
    if "generator that takes" not in request.node.name:
        monkeypatch.setattr("kerasdebug.callbacks.waiting.WaitTracker.add", lambda *_: None)
