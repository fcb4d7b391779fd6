"""Seeded cuts and bit flips of whole log directories: never a crash, never a wrong value."""

import numpy as np
import pytest
from tensorboard.compat.proto import event_pb2

from kerasdebug.diff.render import as_json
from kerasdebug.events.records import read_records
from kerasdebug.events.timeline import LogReader
from tests.events.synthetic import event_file, report, values, write_log

REPORTS = {step: report({"l2_norm": "precision"} if step >= 3 else {}) for step in range(6)}


def cut(data, random):
    return data[: random.integers(1, len(data))]


def flip(data, random):
    at = int(random.integers(len(data)))
    return data[:at] + bytes([data[at] ^ 1 << random.integers(8)]) + data[at + 1 :]


def blank(data, random):
    """A stretch of zeros behind the headers, as a power cut leaves."""
    at = int(random.integers(len(data) // 2, len(data) - 512))
    return data[:at] + bytes(512) + data[at + 512 :]


def read(log_dir):
    logs = LogReader(log_dir)
    logs.refresh()
    return logs


@pytest.mark.parametrize("harm", [cut, flip, blank])
def test_exactly_the_unharmed_checks_are_read_and_the_harm_is_reported(harm, tmp_path):
    path = event_file(write_log(tmp_path, REPORTS, tensors=None))
    sound, random = path.read_bytes(), np.random.default_rng(0)
    with open(path, "rb") as file:
        records = list(read_records(file, 0, len(sound)))
    events = [(record, event_pb2.Event.FromString(record.payload)) for record in records]
    checks = {e.step: r for r, e in events if any(v.tag == "check" for v in e.summary.value)}
    for _ in range(100):
        harmed = harm(sound, random)
        path.write_bytes(harmed)
        logs = read(tmp_path)
        found = {s: as_json(line.report(s)) for line in logs.timelines for s in line.steps}
        whole = (
            s for s, r in checks.items() if harmed[r.start : r.stop] == sound[r.start : r.stop]
        )
        assert found == {step: as_json(REPORTS[step]) for step in whole}
        assert logs.problems or len(harmed) in [record.start for record in records]


@pytest.mark.parametrize("harm", [cut, flip, blank])
def test_a_harmed_tensor_file_gives_its_true_values_or_a_reason(harm, tmp_path):
    write_log(tmp_path, REPORTS, tensors="faults")
    [path] = tmp_path.rglob("*fault3.npz")
    sound, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    stored = read(tmp_path).timelines[0].report(3)
    for _ in range(300):
        path.write_bytes(harm(sound, random))
        if (found := stored.values(3)) is None:
            refused += "can't be read" in stored.why_no_values(3)
        else:
            np.testing.assert_equal(found.arrays(), values(3).arrays())
    assert refused > 200
