"""A window's samples weigh as much as the work that is done until the next."""

import pytest

from tracer.engine.gate.objects import Window

SHIFTS = [1, 2, 8]


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_busy_target_works_faster_between_windows(shift):
    window = Window(seconds=0.1, cpu_seconds=0.1, cost=0.03)
    work_inside, work_between = 0.07, window.stands_for(shift) - 0.1
    assert work_inside + work_between == pytest.approx(2**shift * work_inside)


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_target_that_mostly_waits_for_requests_keeps_its_pace(shift):
    window = Window(seconds=0.1, cpu_seconds=0.01, cost=0.003)
    assert window.stands_for(shift) == pytest.approx(2**shift * 0.1, rel=0.03)
