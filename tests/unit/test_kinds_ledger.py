"""When system calls are watched, how ranges are kept, and how Python's line tables are read."""

import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.engine.recording.python_lines import line_at
from tracer.engine.resources.holdings import Held, Holdings
from tracer.engine.resources.trigger import Trigger


def _watched(count_at, seconds):
    """For each tenth of a second, whether system calls are watched."""
    trigger, watched = Trigger(0, count_at(0)), []
    for tick in range(1, 10 * seconds):
        watched.append(tick / 10 < trigger.watch_until)
        trigger.update(tick / 10, count_at(tick / 10))
    return [False, *watched]


@pytest.mark.parametrize("noise", [0, 5])
@pytest.mark.parametrize("gap", [1, 10, 60])
def test_a_slow_leak_is_watched_after_its_first_few(gap, noise):
    chance = random.Random(gap)
    watched = _watched(lambda now: 20 + now // gap + chance.randint(0, noise), 30 * gap + 30)
    missed = [leak for leak in range(1, 30) if not watched[10 * gap * leak]]
    assert len(missed) <= (12 if noise else 2) and max(missed) < 20


def test_a_leak_below_an_earlier_peak_is_watched():
    watched = _watched(lambda now: 1000 if now < 100 else 10 + (now - 100) // 5, 700)
    assert all(watched[5500:])


@pytest.mark.parametrize(
    "churn",
    [
        lambda now, chance: 0,
        lambda now, chance: chance.randint(0, 1),
        lambda now, chance: chance.gauss(500, 50) // 1,
        lambda now, chance: 5 * (now % 10 < 1),
        lambda now, chance: now % 30 // 1,
        lambda now, chance: 40 * (now % 300 < 100),
    ],
)
def test_churn_is_hardly_watched(churn):
    chance = random.Random(1)
    watched = _watched(lambda now: 20 + churn(now, chance), 1200)[3000:]
    assert sum(watched) / len(watched) < 0.05


@pytest.mark.parametrize("spell", [5, 40, 300])
def test_a_daemon_that_is_busy_by_spells_is_hardly_watched(spell):
    """Busy, it has one or two more open, for up to a second and a half at a time."""
    chance = random.Random(spell)
    extra = [more for _ in range(2000) for more in (1, 2) for _ in range(chance.randint(1, 15))]
    watched = _watched(lambda now: 14 + (now // spell % 2 == 0) * extra[round(10 * now)], 900)
    assert sum(watched) / len(watched) < 0.002


@pytest.mark.parametrize("step", [1, 50])
@pytest.mark.parametrize("gap", [5, 40])
def test_steps_are_watched_beside_churn(gap, step):
    chance = random.Random(gap)
    watched = _watched(lambda now: 20 + now // gap * step + chance.randint(0, 2), 20 * gap + 1)
    assert all(watched[10 * gap * leak] for leak in range(5, 20))


def test_a_single_rise_is_not_watched():
    assert not any(_watched(lambda now: 20 + 5 * (now > 3), 300))


def test_the_watch_ends_with_the_growth():
    watched = _watched(lambda now: min(now, 100) // 0.2, 300)
    assert all(watched[10:1000]) and not any(watched[1600:])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40), st.integers(1, 12))))
def test_ranges_agree_with_a_page_by_page_model(steps):
    holdings, pages = Holdings(), {}
    for number, (site, start, size) in enumerate(steps):
        if site:
            holdings.acquire(start, Held(site, 1, size, number, 0), None)
        else:
            holdings.release(start, start + size, number)
        pages.update(dict.fromkeys(range(start, start + size), (site, number)))
    for site in (1, 2, 3):
        own = [number for owner, number in pages.values() if owner == site]
        assert (holdings.accounts[site].live_bytes, holdings.accounts[site].live_blocks) == (
            len(own),
            len(set(own)),
        )


def test_a_close_that_is_reported_late_does_not_end_its_successor():
    holdings = Holdings()
    holdings.acquire(5, Held(1, 1, 1, 1.0, 0), 0.0)
    holdings.acquire(5, Held(2, 1, 1, 2.0, 0), 0.0)
    holdings.release(5, 6, 2.1)
    assert [held.site for _, _, held in holdings] == [2]
    holdings.release(5, 6, 3.0)
    assert not list(holdings)


def test_lines_are_those_of_the_running_interpreter():
    functions = [each for each in vars(random.Random).values() if hasattr(each, "__code__")]
    assert len(functions) > 20
    for code in (function.__code__ for function in functions):
        if sys.version_info < (3, 10):
            from dis import findlinestarts

            table, lines = code.co_lnotab, list(findlinestarts(code))
        else:
            table, lines = (
                code.co_linetable,
                [(start, line) for start, end, line in code.co_lines() if end > start],
            )
        for instruction, line in lines:
            assert line_at(sys.version_info[1], table, code.co_firstlineno, instruction) == line
