"""How the gate's cost is reckoned from the timers that found the target in it."""

import pytest

from tracer.engine.budget import Period
from tracer.engine.prices import GatePrices, ProbePrices
from tracer.engine.recording.shared import Counts


def bills(seconds, calls, visits, ticks, in_gate):
    """For a target that runs flat out; the arguments are for each second."""
    prices = GatePrices()
    return [
        prices.costs(Period(1, 1), Counts(ticks=ticks * at, ticks_in_gate=in_gate * at), calls, visits)
        for at in range(1, seconds + 1)
    ]


@pytest.mark.parametrize("in_gate", [5, 20, 100])
def test_the_cost_follows_the_ticks_whatever_the_calls(in_gate):
    for calls in (0, 1_000_000, 5_000_000):
        assert sum(bills(20, calls, 1000, 250, in_gate)[-1][:2]) == pytest.approx(in_gate / 500, rel=0.1)


def test_waiting_for_memory_may_cost_all_of_its_ticks():
    """A tenth of the time is in the gate: first for a few slow calls, and then for many quick ones."""
    assert sum(bills(20, 10_000, 0, 250, 25)[-1]) == pytest.approx(0.1, rel=0.1)
    assert bills(20, 20_000_000, 0, 250, 25)[-1].doubt == 0


def test_without_ticks_each_call_has_the_usual_price():
    assert bills(5, 1_000_000, 0, 0, 0)[-1] == pytest.approx((0.004, 0, 0))


def test_a_target_that_sleeps_pays_nothing():
    prices, counts = GatePrices(), Counts(ticks=250, ticks_in_gate=50)
    assert sum(prices.costs(Period(1, 1), counts, 1_000_000, 0)[:2]) > 0.05
    assert prices.costs(Period(1, 0), counts, 0, 0) == (0, 0, 0)


@pytest.mark.parametrize(("hits", "factor"), [(100, 2.6), (10_000, 1.8), (200_000, 1)])
def test_a_rare_hit_costs_more_than_is_timed(hits, factor):
    counts = Counts(hits=hits, recorder_seconds=hits * 2e-6, trap_seconds=1e-6)
    assert ProbePrices().cost(Period(1, 1), counts) == pytest.approx(hits * 3e-6 * factor)
