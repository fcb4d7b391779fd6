import io
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c

from kerasdebug.events.records import MAX_RECORD_BYTES, EventFile, Gap, Record, frame, read_records

seeded = settings(derandomize=True, deadline=None, database=None)
payload_lists = st.lists(st.binary(max_size=60), min_size=1, max_size=6)


def read_all(data):
    items = list(read_records(io.BytesIO(data), 0, len(data)))
    payloads = [item.payload for item in items if isinstance(item, Record)]
    return payloads, [item for item in items if isinstance(item, Gap)]


@seeded
@given(st.binary(max_size=300))
def test_a_frame_equals_tensorboards(payload):
    expected = io.BytesIO()
    RecordWriter(expected).write(payload)
    assert frame(payload) == expected.getvalue()


@seeded
@given(payload_lists, st.data())
def test_a_flipped_bit_costs_exactly_its_own_record(payloads, data):
    frames = [bytearray(frame(payload)) for payload in payloads]
    victim = data.draw(st.integers(0, len(frames) - 1))
    bit = data.draw(st.integers(0, 8 * len(frames[victim]) - 1))
    frames[victim][bit // 8] ^= 1 << bit % 8
    found, [gap] = read_all(b"".join(frames))
    assert found == payloads[:victim] + payloads[victim + 1 :]
    assert gap.start == sum(map(len, frames[:victim]))
    assert gap.stop - gap.start == len(frames[victim])


@seeded
@given(payload_lists, st.data())
def test_a_cut_file_gives_every_finished_record(payloads, data):
    ends = np.cumsum([len(payload) + 16 for payload in payloads]).tolist()
    size = data.draw(st.integers(1, ends[-1]))
    found, gaps = read_all(b"".join(map(frame, payloads))[:size])
    assert found == [payload for payload, end in zip(payloads, ends, strict=True) if end <= size]
    assert [gap.at_end for gap in gaps] == ([] if size in ends else [True])


@pytest.mark.parametrize("length", [2**20 - 11, 2**20 - 1, 2**20, 2**20 + 1, 3 * 2**20])
@pytest.mark.parametrize("filler", ["zeros", "noise"])
def test_reading_goes_on_behind_megabytes_of_damage(length, filler):
    junk = bytes(length) if filler == "zeros" else np.random.default_rng(0).bytes(length)
    long = b"x" * (2**24 + 2**16 + 2**8 + 1)
    found, [gap] = read_all(frame(b"before") + junk + frame(long))
    assert found == [b"before", long]
    assert gap.stop - gap.start == length


def test_a_half_written_record_does_not_hide_those_behind_it():
    found, [gap] = read_all(frame(b"x" * 1000)[:40] + frame(b"after"))
    assert found == [b"after"]
    assert not gap.at_end


def test_a_record_past_the_limit_is_refused_unread():
    length = struct.pack("<Q", MAX_RECORD_BYTES + 1)
    found, [gap] = read_all(length + struct.pack("<I", masked_crc32c(length)) + frame(b"after"))
    assert found == [b"after"]
    assert "268,435,456 allowed" in gap.reason


def test_a_record_that_really_is_past_the_limit_is_stepped_over(tmp_path):
    class Counting(io.FileIO):
        bytes_read = 0

        def read(self, size):
            self.bytes_read += size
            return super().read(size)

    length = struct.pack("<Q", 2**30)
    with Counting(tmp_path / "sparse", "w+") as file:
        file.write(length + struct.pack("<I", masked_crc32c(length)))
        file.seek(2**30 + 16)
        file.write(frame(b"after"))
        gap, record = read_records(file, 0, file.tell())
    assert (gap.stop, record.payload) == (2**30 + 16, b"after")
    assert file.bytes_read < 100


def test_event_files_sort_in_the_order_of_their_creation(tmp_path):
    paths = [EventFile(tmp_path, ".x").path for _ in range(12)]
    assert sorted(tmp_path.iterdir()) == paths


def test_an_event_file_begins_with_its_version(tmp_path):
    file = EventFile(tmp_path, ".x")
    file.append(event_pb2.Event(step=1))
    file.append(event_pb2.Event(step=2))
    events = map(event_pb2.Event.FromString, read_all(file.path.read_bytes())[0])
    assert [event.file_version or event.step for event in events] == ["brain.Event:2", 1, 2]
