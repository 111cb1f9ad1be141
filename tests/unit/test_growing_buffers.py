"""A buffer that realloc extends is seen to grow, though few of its calls are sampled."""

import numpy as np
import pytest

from tests.simulation import Samples, stack_of, thinned, ticks, totals_at
from tracer.analysis.analyzer import Analyzer
from tracer.engine.recording.growing_buffers import GrowingBuffers

GAP = 0.001
CALLS = np.arange(0, 25, GAP)


def course(sizes, life=GAP):
    """The sites at each tick, with 1 call in 128 sampled."""
    random = np.random.default_rng(1)
    samples = thinned(random, Samples(CALLS, CALLS + life, sizes, np.ones(len(CALLS))), 128)
    stacks, times = [stack_of("append", "main")._replace(allocator="realloc")], ticks(random, 21)
    extensions, analyzer = GrowingBuffers(), Analyzer()
    for time, totals in zip(times, totals_at(times, [samples])):
        allocated = np.array([(samples.size * samples.weight)[samples.born <= time].sum()])
        yield list(analyzer.update(time, extensions.corrected(totals, allocated, stacks, time), stacks)[0])


@pytest.mark.parametrize("before", [0, 10**7])
def test_an_extended_buffer_is_growing_at_its_true_rate(before):
    *_, (site,) = course(before + 100 + 100_000 * CALLS)
    assert (site.verdict, site.live_blocks) == ("growing", 1)
    assert site.bytes_per_second == pytest.approx(100_000, rel=0.1)
    assert site.live_bytes == pytest.approx(before + 2_000_000, rel=0.1)


def test_buffers_that_are_built_and_freed_are_not():
    assert all(site.verdict != "growing" for sites in course(100 + 1e5 * (CALLS % 3)) for site in sites)


def test_blocks_that_all_stay_are_still_added_up():
    *_, (site,) = course(100 + 10 * CALLS, life=np.inf)
    assert site.live_blocks == pytest.approx(20_000, rel=0.1)


def test_short_lived_blocks_of_one_size_are_not_taken_for_a_buffer():
    assert not any(course(np.full(len(CALLS), 100), life=0))
