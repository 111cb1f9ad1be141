"""When a run scans by itself."""

from types import SimpleNamespace

import numpy as np

from tracer.scan_result import Effort
from tracer.session.schedule import ScanSchedule

HOUR = 3600


def scans(cpu_seconds, seconds, stirs=lambda now: False, fails=False, steady_after=np.inf):
    """When they begin."""
    clock = SimpleNamespace(now=0.0)
    schedule, began = ScanSchedule(lambda: clock.now), []
    while clock.now < seconds:
        if stirs(clock.now):
            schedule.stir()
        if schedule.is_due(1):
            began.append(clock.now)
            clock.now += cpu_seconds
            schedule.spend(Effort(cpu_seconds, cpu_seconds), fails, clock.now > steady_after)
        clock.now += 0.25 if clock.now < 100 else 2
    return np.array(began)


def test_a_small_heap_has_enough_scans_within_twenty_seconds_and_a_large_one_within_a_minute():
    assert len(scans(0.05, 20)) >= 12
    assert len(scans(2, 60)) >= 9


def test_they_become_rare_and_cheap():
    for cpu_seconds in (0.05, 2, 60):
        late = scans(cpu_seconds, 24 * HOUR)
        late = late[late > 12 * HOUR]
        assert 2 < len(late) <= 72 and np.diff(late).min() >= 200 * cpu_seconds


def test_while_nothing_grows_they_take_a_thousandth_of_a_core_and_a_rise_still_brings_them_back():
    began = scans(1, 3 * HOUR, stirs=lambda now: 2 * HOUR <= now < 2 * HOUR + 2, steady_after=180)
    assert np.diff(began[(began > 180) & (began < 2 * HOUR)]).min() >= 1000
    assert np.any((began >= 2 * HOUR) & (began < 2 * HOUR + 10))


def test_a_new_rise_brings_them_back():
    began = scans(1, 6 * HOUR, stirs=lambda now: 5 * HOUR <= now < 5 * HOUR + 2)
    assert np.count_nonzero((began >= 5 * HOUR) & (began < 5 * HOUR + 60)) >= 9


def test_a_daemon_in_which_something_always_rises_is_not_scanned_without_end():
    began = scans(2, 24 * HOUR, stirs=lambda now: True)
    assert 2 * np.count_nonzero(began > 12 * HOUR) < 0.02 * 12 * HOUR


def test_a_scan_that_fails_is_seldom_tried_again():
    assert len(scans(0.05, HOUR, fails=True)) < 20
