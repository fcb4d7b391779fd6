"""Jobs that write to a URL, each as if from a process of its own."""

import time

from kerasdebug.events.folders import prepare_log_dir
from kerasdebug.events.remote import spool
from tests.events.synthetic import report, write_log

HEALTHY, FAULTY = report(), report({"l2_norm": "precision"})


def new_spool(url):
    """Set this process's spool for the URL aside, so that a new one is made."""
    if earlier := spool._spools.pop(url, None):
        spool._spools[str(earlier.root)] = earlier
    return prepare_log_dir(url)


def run_job(url, reports, **options):
    folder = new_spool(url)
    write_log(folder, reports, **options)
    spool.finish_uploads(folder)


def eventually(condition):
    deadline = time.monotonic() + 600  # Only a guard against a hang.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
