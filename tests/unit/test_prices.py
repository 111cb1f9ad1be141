"""How the gate's cost is reckoned from the timers that found the target in it."""

import pytest

from tracer.engine.gate.prices import Prices


def bills(seconds, calls, visits, ticks, in_gate):
    """For a target that runs flat out; the arguments are for each second."""
    prices = Prices(100.0)
    return [prices.bill(calls, visits, 100.0 + at, ticks * at, in_gate * at) for at in range(1, seconds + 1)]


@pytest.mark.parametrize("in_gate", [5, 20, 100])
def test_the_cost_follows_the_ticks_whatever_the_calls(in_gate):
    for calls in (0, 1_000_000, 5_000_000):
        assert sum(bills(20, calls, 1000, 250, in_gate)[-1]) == pytest.approx(
            in_gate / (500 + in_gate), rel=0.1
        )


def test_without_ticks_each_call_has_the_usual_price():
    assert bills(5, 1_000_000, 0, 0, 0)[-1] == pytest.approx((0.004, 0))


def test_a_target_that_sleeps_pays_nothing():
    prices = Prices(0.0)
    assert sum(prices.bill(1_000_000, 0, 1.0, 250, 50)) > 0.05
    assert prices.bill(0, 0, 1.0, 250, 50) == (0, 0)
