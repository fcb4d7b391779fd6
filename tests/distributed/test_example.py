"""`examples/multi_worker.py`, as a user runs it."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

import kerasdebug as kd
from tests.distributed.cluster import ROOT, TIMEOUT


@pytest.mark.thorough
def test_the_example_starts_its_workers_and_names_the_broken_one(tmp_path):
    command = [sys.executable, ROOT / "examples/multi_worker.py", "--log-dir", tmp_path]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as job:
        try:
            output, errors = job.communicate(timeout=TIMEOUT)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == 0, errors[-3000:]
    assert "KerasDebugWarning" not in errors
    assert output.count("step 0: halve computes something else on cpu:0 of worker 1") == 1
    (finding,) = kd.findings(tmp_path)
    assert (finding.layer, "(worker 1)" in finding.message) == ("halve", True)
