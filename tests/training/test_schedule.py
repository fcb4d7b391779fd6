import random

import pytest

from kerasdebug.callbacks.schedule import Schedule


def due_steps(schedule, steps, step_time=1.0, cost=lambda: 0.0):
    """Play a run. Gives the steps that were due, and the time that each took."""
    now, done = 0.0, {}
    for step in steps:
        if schedule.is_due(step, now):
            done[step] = cost()
            now += done[step]
            schedule.mark_done(step, now, done[step])
        now += step_time
    return done


def test_steps_are_due_at_multiples_and_at_the_start():
    assert list(due_steps(Schedule(every_steps=10), range(7, 35))) == [7, 10, 20, 30]


def test_a_group_that_jumps_over_a_multiple_is_due():
    assert list(due_steps(Schedule(every_steps=10), range(0, 35, 7))) == [0, 14, 21]


def test_seconds_count_from_the_end_of_a_check():
    done = due_steps(Schedule(every_secs=3), range(10), cost=lambda: 100.0)
    assert list(done) == [0, 3, 6, 9]


@pytest.mark.parametrize("seed", range(20))
def test_the_default_spends_close_to_five_percent_and_no_more(seed):
    rng = random.Random(seed)
    typical = 10 ** rng.uniform(-0.5, 1.5)
    done = due_steps(Schedule(), range(50_000), cost=lambda: typical * rng.uniform(0.7, 1.3))
    later = list(done.values())[1:]
    assert 0.04 < sum(later[:-1]) / 50_000 <= 0.05
