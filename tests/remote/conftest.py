import gc
import itertools

import fsspec
import pytest

from kerasdebug.events.remote import backlog, spool

_buckets = itertools.count()


@pytest.fixture(scope="session")
def s3():
    from tests.remote.server import S3

    server = S3()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def bucket_files(s3):
    """The store as another client sees it."""
    return fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)


@pytest.fixture(autouse=True)
def url(s3, bucket_files, monkeypatch):
    """A log directory in an empty bucket."""
    # A busy machine must not look like a store that is slow.
    monkeypatch.setenv("KERASDEBUG_UPLOAD_WAIT_SECS", "600")
    monkeypatch.setattr(backlog, "STUCK_SECS", 600)
    monkeypatch.setattr(spool, "FILE_SECS", 600)
    bucket = f"bucket-{next(_buckets)}"
    bucket_files.mkdir(bucket)
    s3.received = s3.sent = 0
    gc.freeze()  # Each new S3 client sets off a full collection, of all TensorFlow's objects.
    yield f"s3://{bucket}/my logs"
    gc.unfreeze()
    s3.refuses = False
    s3.answers.set()
    if not s3.is_running:
        s3.start()
    spool._finish_all()
    spool._close_all()
