"""Remote log directories: keeping their mirrors fresh, for our tab and for TensorBoard's own."""

import argparse
import importlib.util
import sys
import threading
import time
from pathlib import Path

from tensorboard.compat import tf

from kerasdebug.errors import UsageError
from kerasdebug.events import format, summary_log
from kerasdebug.events.remote.mirror import Mirror, mirror_of, open_mirror
from kerasdebug.paths import local_path, remote_url

_FIRST_SYNC_SECS = 5.0


class Follower:
    """Syncs a mirror in a thread of its own, so that no request waits for a slow store."""

    def __init__(self, mirror: Mirror, suffixes: tuple[str, ...], interval: float) -> None:
        self._mirror = mirror
        self._problem = f"{mirror.name} is still being fetched."
        self._has_synced = threading.Event()
        self._patience = time.monotonic() + _FIRST_SYNC_SECS
        arguments = suffixes, interval
        threading.Thread(
            target=self._follow, args=arguments, name="kerasdebug", daemon=True
        ).start()

    def problems(self) -> list[str]:
        """Say why the mirror may be out of date. At the start, give the first sync a moment."""
        self._has_synced.wait(max(self._patience - time.monotonic(), 0))
        return [self._problem] if self._problem else []

    def _follow(self, suffixes: tuple[str, ...], interval: float) -> None:
        while True:
            try:
                exists = self._mirror.sync(suffixes)
                self._problem = "" if exists else f"{self._mirror.name} does not exist yet."
            except UsageError as error:
                self._problem = str(error)
            self._has_synced.set()
            if not interval:  # As `--reload_interval=0` asks.
                return
            time.sleep(interval)


def follow(logdir: str, interval: float) -> tuple[Path, Follower | None]:
    """Give the local folder in which to read a log directory, and what fills it."""
    if url := remote_url(logdir):
        mirror = open_mirror(url)
        return mirror.root, Follower(
            mirror, (format.FILE_SUFFIX, summary_log.FILE_SUFFIX), interval
        )
    root = local_path(logdir, "logdir")
    # After `mirror_unreadable`, the other tabs read here too, so every event file is fetched.
    shared = mirror_of(root)
    return root, Follower(shared, ("",), interval) if shared else None


def mirror_unreadable(flags: argparse.Namespace) -> None:
    """Put a mirror in the place of each URL at which TensorBoard would refuse to start."""
    if flags.logdir:
        flags.logdir = _readable(flags.logdir)
    elif flags.logdir_spec:
        parts = []
        for part in flags.logdir_spec.split(","):
            name, _, path = part.partition(":")
            is_named = not remote_url(part) and remote_url(path)
            parts.append(f"{name}:{_readable(path)}" if is_named else _readable(part))
        flags.logdir_spec = ",".join(parts)


def _readable(logdir: str) -> str:
    url = remote_url(logdir)
    if url is None or _tensorboard_reads(url.partition("://")[0]):
        return logdir
    mirror = open_mirror(url)
    print(
        f"kerasdebug: TensorBoard reads {mirror.name} from a copy in {mirror.root}", file=sys.stderr
    )
    return str(mirror.root)


def _tensorboard_reads(protocol: str) -> bool:
    """It uses fsspec only where TensorFlow is missing, and TensorFlow has no driver for S3."""
    if protocol == "gs" or tf.__version__ == "stub":
        return True
    has_more_drivers = importlib.util.find_spec("tensorflow_io") is not None
    return has_more_drivers or protocol in tf.io.gfile.get_registered_schemes()
