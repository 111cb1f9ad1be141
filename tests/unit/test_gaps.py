"""The gate's count of calls corrects a site's figures, where most blocks survive."""

from types import SimpleNamespace

import numpy as np
import pytest

from tracer.engine import layout
from tracer.engine.gate.buckets import Buckets
from tracer.engine.recording.totals import Thinning, corrected, sum_by_site

BUCKET, SIZE, SIZE_CLASS = 7, 64, 6


def observe(buckets, calls, weights, freed=0, elsewhere=(0, 0)):
    """Gives the one site's totals. All figures count from the start.

    The first `freed` samples have been freed. `elsewhere` is its blocks and bytes in other buckets.
    """
    tables, live = np.zeros(1, layout.GATE_TABLES)[0], weights[freed:]
    tables["counters"]["calls"][BUCKET], tables["plans"]["recorded"][BUCKET] = calls % 2**32, len(weights)
    tables["plans"]["size_class"][BUCKET], tables["plans"]["run_end"][BUCKET] = (
        SIZE_CLASS,
        (calls + 1) % 2**32,
    )
    recorder = SimpleNamespace(
        survivors=lambda _: (np.array([len(live)], np.uint32), np.array([sum(live)])),
        sampled_calls=lambda _: np.array([sum(weights)], np.uint32),
    )
    buckets.observe(1.0, tables, recorder)
    rows = np.zeros(1, layout.STACK_TOTALS)
    rows["bucket"], rows["live_samples"] = BUCKET, len(live)
    rows["added"]["blocks"], rows["added"]["bytes"] = np.add((sum(live), sum(live) * SIZE), elsewhere)
    totals, _ = sum_by_site(rows, np.array([0]), 1, Thinning(buckets.thinned, buckets.gaps))
    return corrected(totals)


def test_a_run_that_left_no_sample_is_added_and_doubted():
    buckets = Buckets()
    for samples in (100, 200):
        totals = observe(buckets, samples + 26, [1] * samples)
        assert [totals.live_blocks[0], totals.allocated_blocks[0]] == pytest.approx([samples + 26] * 2)
        assert totals.live_bytes[0] == pytest.approx((samples + 26) * SIZE)
        assert totals.variance_added[0] == pytest.approx((26 * SIZE) ** 2)


def test_a_sample_that_is_too_heavy_is_taken_back():
    assert observe(Buckets(), 110, [1] * 100 + [64]).live_blocks[0] == pytest.approx(110)


def test_the_calls_of_a_gap_survive_as_the_others_do():
    assert observe(Buckets(), 120, [1] * 100, freed=25).live_blocks[0] == pytest.approx(90)


def test_a_call_that_is_under_way_changes_nothing():
    totals = observe(Buckets(), 101, [1] * 100)
    assert (totals.live_blocks[0], totals.variance_added[0], totals.exact[0]) == (100, 0, True)


def test_a_bucket_is_not_steered_while_its_first_call_is_under_way():
    tables = np.zeros(1, layout.GATE_TABLES)[0]
    tables["counters"]["calls"][[BUCKET, BUCKET + 1]] = 1
    tables["plans"]["run_end"][BUCKET] = 2
    nothing = np.zeros(layout.BUCKETS, np.uint32).take
    recorder = SimpleNamespace(survivors=lambda rows: (nothing(rows), nothing(rows)), sampled_calls=nothing)
    assert Buckets().observe(1.0, tables, recorder).buckets.tolist() == [BUCKET]


def test_churn_from_before_a_leak_is_not_added():
    buckets = Buckets()
    for step in range(1, 6):  # the gate's count wraps around
        assert observe(buckets, step * 10**9, [1] * 100 * step, freed=100 * step - 1).live_blocks[0] == 1
    assert observe(buckets, 5 * 10**9 + 105, [1] * 600, freed=499).live_blocks[0] == pytest.approx(106)


def test_a_flood_of_calls_that_no_sample_has_met_is_not_taken_for_blocks():
    assert observe(Buckets(), 10**7, [1] * 100).live_blocks[0] <= 200


def test_a_gap_is_not_multiplied_by_what_the_stack_holds_in_other_buckets():
    totals = observe(Buckets(), 60, [1] * 30, elsewhere=(1000, 10**9))
    assert 0 < totals.live_bytes[0] - 10**9 - 30 * SIZE <= 30 * 2 * SIZE + 1
