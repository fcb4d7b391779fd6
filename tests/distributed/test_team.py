"""Exchanges among workers, which are threads here, and what is worked out from them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kerasdebug.callbacks.schedule import Schedule
from kerasdebug.callbacks.shared_schedule import SharedSchedule
from kerasdebug.distributed import wire
from kerasdebug.distributed.team import Team, WorkerFailed
from kerasdebug.errors import UsageError
from kerasdebug.stats.drift import Sketched, find_drift, sketch
from kerasdebug.stats.findings import Finding
from kerasdebug.stats.units import Units, dead_share
from kerasdebug.summaries.tally import tallies_of


class Line:
    """A channel. A wait that nobody answers breaks it."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier, self.calls = rank, slots, barrier, 0

    def gather(self, message):
        self.calls += 1
        self.slots[self.rank] = message
        self.barrier.wait()
        everyone = list(self.slots)
        self.barrier.wait()
        return everyone

    def add_up(self, values):
        values[:] = sum(self.gather(values.copy()))


def on_three_workers(work):
    slots, barrier = [None] * 3, threading.Barrier(3, timeout=600)
    lines = [Line(rank, slots, barrier) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, (Team("abc", line.rank, line) for line in lines)))
    assert not barrier.broken
    (calls,) = {line.calls for line in lines}
    return results, calls


def is_usage(error):
    return isinstance(error, UsageError)


@pytest.mark.parametrize("place", range(3))
def test_a_failure_anywhere_on_one_worker_ends_the_block_on_all_and_leaves_them_in_step(place):
    def work(team):
        steps = [lambda: team.gather(1), lambda: team.totals([np.ones(2)]), lambda: None]

        def block():
            with team.together(is_usage), team.together(is_usage):
                for at, step in enumerate(steps):
                    if (team.rank, at) == (1, place):
                        raise KeyError("planted")
                    step()

        with pytest.raises(KeyError if team.rank == 1 else WorkerFailed, match="planted"):
            block()
        return team.gather(team.rank)

    assert on_three_workers(work)[0] == [[0, 1, 2]] * 3


def test_a_bad_argument_on_one_worker_outranks_another_workers_failure():
    def work(team):
        with pytest.raises(UsageError, match="bad"), team.together(is_usage):
            raise UsageError("bad") if team.rank == 2 else KeyError

    on_three_workers(work)


def test_arrays_are_summed_in_their_own_shapes():
    arrays = [np.arange(6, dtype="float32").reshape(2, 3), np.ones(()), np.ones((0, 2))]
    results, _ = on_three_workers(lambda team: team.totals([x * team.rank for x in arrays]))
    for totals in results:
        assert [x.tolist() for x in totals] == [(3 * x).tolist() for x in arrays]


def test_a_broken_channel_is_not_tried_again():
    barrier = threading.Barrier(2)
    barrier.abort()
    line = Line(0, [None] * 2, barrier)
    team = Team("ab", 0, line)
    for _ in range(2):
        with pytest.raises(WorkerFailed, match="can't be reached"), team.together(is_usage):
            team.gather(1)
    assert line.calls == 1


def due_steps(schedule, seconds_a_step):
    def work(team):
        own = schedule()
        shared, due = SharedSchedule(own, team), []
        for step in range(5000):
            now = step * seconds_a_step * (1 + team.rank)  # The clocks disagree.
            if shared.should_ask(step) and shared.is_due(step, step, now, False):
                due.append(step)
                own.mark_done(step, now, cost=0.5)
        return due

    (first, *others), calls = on_three_workers(work)
    assert others == [first] * 2
    return first, calls


def test_a_cadence_by_time_follows_the_chiefs_clock_and_asks_at_few_steps():
    due, calls = due_steps(lambda: Schedule(every_secs=1000 / 64), 1 / 64)
    assert due == [0, 1000, 2000, 3000, 4000]
    assert calls < 80


def test_the_default_cadence_is_agreed_too():
    due, calls = due_steps(Schedule, 1 / 64)
    assert 5 <= len(due) <= 10
    assert calls < 120


def test_a_cadence_by_steps_asks_twice_for_each():
    assert due_steps(lambda: Schedule(every_steps=1000), 1.0) == ([*range(0, 5000, 1000)], 10)


def test_a_message_makes_no_object_that_was_not_asked_for():
    finding = Finding("nan", None, 3, "a", "b")
    value = {(1, "x"): [finding, float("inf"), None]}
    assert wire.decode(wire.encode(value), [Finding]) == value
    with pytest.raises(ValueError, match="Finding"):
        wire.decode(wire.encode(value))
    with pytest.raises(TypeError, match="can't be sent"):
        wire.encode(np.array([object()]))


def test_a_unit_is_dead_only_if_it_is_zero_in_every_share():
    shares, units = np.zeros((2, 16, 10), "float32"), {"a": Units("relu")}
    shares[0, 3, 0] = shares[1, 5, 1] = 1
    first, second, empty = (tallies_of([("a", x)], units)["a"] for x in (*shares, shares[0, :0]))
    whole = first + empty + second
    assert dead_share(whole.statistics, whole.silent) == 0.8


WEIGHT = np.random.default_rng(0).standard_normal(200_003).astype("float32")


def drift_among(*copies, parts=None):
    pairs = enumerate(zip(copies, parts or [""] * len(copies), strict=True))
    sketches = [Sketched(0, part, f"gpu:{n}", sketch(x)) for n, (x, part) in pairs]
    return find_drift(sketches, [("block/dense/kernel", "float32")], 200, 100)


@pytest.mark.parametrize("change", [1.0, np.nan])
@pytest.mark.parametrize("place", [0, 70_000, -1])
def test_one_changed_value_names_the_one_device_among_eight(place, change):
    odd = WEIGHT.copy()
    odd[place] += change
    finding = drift_among(odd, *[WEIGHT] * 7)
    assert (finding.kind, finding.layer, finding.step) == ("replica_drift", "block/dense", 200)
    assert "on gpu:0 differs from that on the other 7 devices" in finding.evidence


@pytest.mark.parametrize("size", [1, 2, 128, 200_003])
def test_an_even_shift_is_drift(size):
    assert drift_among(np.zeros(size), np.full(size, 1e-6)) is not None


def test_rounding_shards_and_a_nan_on_every_replica_are_no_drift():
    assert drift_among(WEIGHT, np.nextafter(WEIGHT, np.float32(9))) is None
    assert drift_among(WEIGHT, -WEIGHT, WEIGHT, -WEIGHT, parts="abab") is None
    assert drift_among(*[np.array([1, np.nan, np.inf])] * 2) is None
    assert drift_among(np.zeros(3), np.zeros(3)) is None
