import itertools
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
def test_the_default_spends_close_to_five_percent_with_the_first_and_the_last_check(seed):
    rng = random.Random(seed)
    typical = 10 ** rng.uniform(-0.5, 1.3)
    costs = iter([typical * rng.uniform(1, 15)])
    done = due_steps(Schedule(), range(50_000), cost=lambda: next(costs, typical))
    assert 0.045 < (sum(done.values()) + typical) / 50_000 <= 0.05
    # The run may end after any check. Only the second one's cost had to be guessed.
    spent = itertools.accumulate(done.values())
    for step, so_far in list(zip(done, spent, strict=True))[2:]:
        assert so_far + typical <= 0.05 * step


def test_a_short_run_gets_no_check_between_the_first_and_the_last():
    assert list(due_steps(Schedule(), range(60), cost=lambda: 3.0)) == [0]


def test_a_slow_check_is_made_up_for():
    costs = iter([1, 1, 50])
    done = due_steps(Schedule(), range(5000), cost=lambda: next(costs, 1))
    assert len(done) > 3
    assert sum(done.values()) + 1 <= 0.05 * 5000
