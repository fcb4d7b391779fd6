"""Keras-free jobs that drive the real writers, forked from one process so that they are cheap.

python -m tests.faults.jobs killed|together LOG_DIR
"""

import itertools
import os
import random
import signal
import sys
import threading
import warnings

import kerasdebug as kd
from tests.events.synthetic import report

KILLS = 50
JOBS, STEPS = 4, 60
MAX_BYTES = 200_000
REPORTS = report(), report({"l2_norm": "precision"})


def train(log_dir, steps, label=0):
    """Print each step once it is finished."""
    writer = kd.SummaryWriter(log_dir, tensors="0,faults", max_bytes=MAX_BYTES)
    for step in steps:
        writer.diff(REPORTS[step % 7 == 3], step)
        writer.scalar("x", 1000 * label + step, step)
        writer.flush()
        os.write(1, b"%d\n" % step)


def fork(job, *arguments):
    if (child := os.fork()) == 0:
        try:
            job(*arguments)
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    return child


def die_at_call(number):
    """Send SIGKILL at the so-manieth call or return, in either thread."""
    calls = itertools.count()

    def count(*_):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(count)
    sys.setprofile(count)


def killed(log_dir):
    """Each job resumes at a step of its own, and is killed within its first few."""

    def job(start, moment):
        die_at_call(moment)
        train(log_dir, itertools.count(start))

    train(log_dir, range(4))
    for number, moment in enumerate(random.Random(0).sample(range(20_000), KILLS), start=1):
        _, status = os.waitpid(fork(job, 100 * number, moment), 0)
        assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL


def together(log_dir):
    """All jobs wait at one pipe, and start when it closes."""
    gate, opener = os.pipe()

    def job(label):
        os.close(opener)
        os.read(gate, 1)
        train(log_dir, range(STEPS), label)

    children = [fork(job, label) for label in range(JOBS)]
    os.close(opener)
    assert not any(os.waitpid(child, 0)[1] for child in children)


if __name__ == "__main__":
    warnings.simplefilter("error", kd.KerasDebugWarning)
    kd.SummaryWriter  # noqa: B018  Imported once, before the forks.
    {"killed": killed, "together": together}[sys.argv[1]](sys.argv[2])
