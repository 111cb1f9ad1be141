"""How the samples and the scouts are shared among the gate's buckets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.engine import layout
from tracer.engine.gate.buckets import Observation
from tracer.engine.gate.policy import Allowance, fit_shifts, orders_for

SECONDS = 10
buckets = st.lists(st.tuples(st.floats(0.01, 1e6), st.floats(0.01, 100)), min_size=1, max_size=50)


@given(buckets, st.floats(1, 1e5))
def test_shifts_spend_between_half_and_all_of_the_allowance(rows, allowance):
    rates, claims = np.array(rows).T
    shifts = fit_shifts(rates, claims, allowance)
    spent = rates @ np.exp2(-shifts)
    assert spent <= allowance * (1 + 1e-9)
    assert spent >= allowance / 2 * (1 - 1e-9) or not shifts.any()


def observed(*groups):
    """Each group is (buckets, calls a second, share of blocks that survive, size class)."""
    counts, *columns = zip(*groups)
    rates, survival, size_class = (np.repeat(column, counts).astype(float) for column in columns)
    plans, nothing = np.zeros(len(rates), layout.PLAN), np.zeros(len(rates), np.int32)
    plans["size_class"] = size_class
    calls = rates * SECONDS
    followed = np.minimum(calls, 40)
    rows = (plans, nothing, nothing, rates, rates, calls * survival, calls, followed, followed * survival)
    return Observation(np.arange(len(rates)), *rows)


def granted(seen, samples, scouts=1000):
    """Each bucket's samples and scouts, a second."""
    wishes = orders_for(seen, Allowance(samples, 0, scouts), fill=0).wishes[seen.buckets]
    shifts = wishes & 0x1F, wishes >> layout.WISH_SCOUT_SHIFT_AT
    return [seen.recent_rates / 2.0**shift for shift in shifts]


def test_with_few_samples_the_largest_leak_comes_before_thousands_of_others():
    seen = observed((1, 50, 1, 12), (100, 50, 0.05, 5), (200, 0.1, 1, 5), (3000, 100, 0, 5))
    samples, scouts = granted(seen, 20)
    assert samples[0] > 3 and samples.sum() <= 20 and scouts.sum() <= 1000


def test_with_many_samples_most_go_where_survivors_are_mixed_with_churn():
    samples, _ = granted(observed((5, 10_000, 1, 6), (5, 40_000, 0.25, 6), (100, 1000, 0, 6)), 2000)
    assert samples[:5].min() >= 10 and samples[5:10].min() > 100


def test_a_rare_leak_is_recorded_on_every_call_beside_churn():
    samples, scouts = granted(observed((1, 1, 1, 5), (1, 1e8, 0, 5)), 200)
    assert samples[0] == 1 and scouts[1] >= 500


@pytest.mark.parametrize(("survival", "is_cut"), [(0.25, True), (1, False)])
def test_a_run_whose_sample_was_taken_goes_on_only_where_blocks_survive(survival, is_cut):
    three_seconds = np.array([3000], np.int32)
    seen = observed((1, 1000, survival, 6))._replace(until_pick=three_seconds, until_due=three_seconds)
    seen.plans["shift"] = 12
    [wish] = orders_for(seen, Allowance(100, 0, 100), fill=0).wishes[seen.buckets]
    assert bool(wish & layout.WISH_REPLAN) == is_cut
