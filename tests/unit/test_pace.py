"""How leaktop rations its own CPU time."""

import time

import pytest

from tracer.pace import Pace


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def turns(cost, seconds, **options):
    """The ages at which work of this cost runs, if it runs as soon as it may."""
    clock = Clock()
    pace, ages = Pace(clock=clock, **options), []
    while (age := clock.now - Clock.now) < seconds:
        assert pace.due
        ages.append(age)
        clock.now += cost
        pace.spend(cost)
        assert not pace.due
        clock.now = pace.due_at
    return ages


@pytest.mark.parametrize("cost", [0.0001, 0.01, 1])
def test_work_takes_its_share_whatever_a_turn_costs(cost):
    seconds = cost * 100_000
    assert len(turns(cost, seconds, share_of_a_core=0.002)) * cost / seconds == pytest.approx(0.002, rel=0.01)


def test_the_rest_stays_within_its_bounds():
    assert turns(1e-6, 5, shortest=2) == pytest.approx([0, 2, 4], abs=0.001)
    assert turns(1, 12, longest=4) == [0, 5, 10]


def test_bounds_that_grow_with_age_give_early_turns_and_then_the_share():
    ages = turns(1, 10_000, share_of_a_core=0.01, longest=lambda age: age)
    assert ages[:5] == [0, 2, 6, 14, 30] and ages[-1] - ages[-2] == 101


def test_hurrying_only_ever_shortens_the_rest():
    pace = Pace(0.01, clock=Clock())
    pace.spend(1)
    pace.hurry(within=500)
    assert pace.seconds_until_due == 100
    pace.hurry(within=2)
    assert pace.seconds_until_due == 2
    pace.hurry()
    assert pace.due


def test_a_turn_that_fails_is_paid_for():
    pace = Pace(0.001, clock=Clock())
    with pytest.raises(OSError), pace.working():
        began = time.thread_time()
        while time.thread_time() < began + 0.002:
            pass
        raise OSError
    assert pace.seconds_until_due >= 2
