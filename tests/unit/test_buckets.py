"""Calls that no sample stands for count towards a site's error, where they may have left blocks."""

from types import SimpleNamespace

import numpy as np
import pytest

from tracer.engine import layout
from tracer.engine.gate.buckets import Buckets
from tracer.engine.recording.totals import Thinning, sum_by_site

BUCKET, SIZE = 7, 64


def observe(buckets, calls, samples, live):
    """Gives the site's unsampled bytes. All figures count from the start, and each sample weighs 1."""
    tables = np.zeros(1, layout.GATE_TABLES)[0]
    tables["counters"]["calls"][BUCKET], tables["plans"]["recorded"][BUCKET] = calls % 2**32, samples
    recorder = SimpleNamespace(
        survivors=lambda _: (np.array([live], np.uint32), np.array([live])),
        sampled_calls=lambda _: np.array([samples], np.uint32),
    )
    buckets.observe(1.0, tables, recorder)
    rows = np.zeros(1, layout.STACK_TOTALS)
    rows["bucket"], rows["added"]["blocks"], rows["added"]["bytes"] = BUCKET, live, live * SIZE
    totals, _ = sum_by_site(rows, np.array([0]), 1, Thinning(buckets.thinned, buckets.unsampled_share))
    return totals.unsampled_bytes[0]


def test_a_run_that_left_no_sample_is_an_error_of_its_blocks():
    buckets = Buckets()
    assert observe(buckets, calls=126, samples=100, live=100) == pytest.approx(26 * SIZE)
    assert observe(buckets, calls=226, samples=200, live=200) == pytest.approx(26 * SIZE)


def test_a_call_that_is_under_way_is_none():
    assert observe(Buckets(), calls=101, samples=100, live=100) == 0


def test_churn_from_before_a_leak_is_none():
    buckets = Buckets()
    for calls in range(10**9, 6 * 10**9, 10**9):  # the gate's count wraps around
        assert observe(buckets, calls, samples=10, live=1) == 0
    assert observe(buckets, calls + 105, samples=110, live=101) == pytest.approx(5 * SIZE)
