import numpy as np
import pytest

from tests.simulation import (
    Samples,
    blocks,
    joined,
    poisson,
    stack_of,
    steady_program,
    thinned,
    ticks,
    totals_at,
    watch,
)
from tracer.analysis.analyzer import Analyzer
from tracer.analysis.replay import judge_range
from tracer.model import LEAKING, Reachability, Series, Site, Snapshot, Target

END = 150


def random():
    return np.random.default_rng(1)


def course(samples, times=None):
    """The site at each tick when it held something."""
    times = ticks(random(), END) if times is None else times
    return {time: sites[0] for time, sites, _ in watch(times, [samples]) if sites}


def alarms(judged):
    return [time for time, site in judged.items() if site.verdict in LEAKING]


def last(judged):
    return judged[max(judged)]


def every(gap, start=0.0, end=END):
    return np.arange(start, end, gap)


def sawtooth(period, kept_one_in):
    born = every(period / 100)
    kept = np.arange(len(born)) % kept_one_in == 0
    return blocks(born, np.where(kept, np.inf, (born // period + 1) * period - born))


def queue(period):
    born = every(0.05)
    return blocks(born[born % period < period / 2], period / 2)


LEAKS = {  # samples, the time by which it must be growing for good, bytes a second
    "line": (blocks(every(0.1)), 20, 1000),
    "a block a second": (blocks(every(1, 0.5)), 20, 100),
    "a block in five seconds": (blocks(every(5, 1)), 72, 20),
    "late start": (blocks(every(0.1, 60)), 80, 1000),
    "sampled": (thinned(random(), blocks(every(0.01)), 64), 20, 10_000),
    "heavy early samples": (joined(blocks([1.5, 3], weight=256), blocks(every(0.05, 3))), 20, 2000),
    "after a large one-off": (joined(blocks([2.5], size=10**7), blocks(every(0.1))), 20, 1000),
    "staircase": (blocks(np.repeat(every(5, 2), 50)), 25, 1000),
    "slow staircase": (blocks(np.repeat(every(15, 2), 50)), 70, 333),
    "sawtooth": (sawtooth(4, 5), 55, 500),
    "slow sawtooth": (sawtooth(10, 5), 120, 200),
    "buffer that realloc extends": (blocks(every(0.5), 0.5, 50 * np.arange(1, 2 * END + 1)), 20, 100),
    "error path": (joined(blocks(every(1)), blocks(poisson(random(), 1000, END), 0.001)), 45, 100),
    "every other call": (joined(blocks(every(1, 0.5)), blocks(poisson(random(), 1, END), 1e-4)), 20, 100),
    "beside a pool": (joined(blocks(every(0.2)), blocks(poisson(random(), 100, END), 1)), 75, 500),
}


@pytest.mark.parametrize("shape", LEAKS)
def test_a_leak_is_growing_in_time_and_stays_so(shape):
    samples, due, rate = LEAKS[shape]
    judged = course(samples)
    assert {site.verdict for time, site in judged.items() if time >= due - 1} == {"growing"}
    assert last(judged).bytes_per_second == pytest.approx(rate, rel=0.15)
    assert abs(last(judged).bytes_per_second - rate) <= 3 * last(judged).rate_error


HARMLESS = {
    "start-up": blocks(every(0.01, 0, 4)),
    "one-off": blocks([30.0] * 500),
    "three one-offs": blocks([2.0, 9.0, 15.0], size=10**6),
    "rise after the attach": blocks(every(0.01), 12),
    "slow rise after the attach": blocks(every(0.01), random().exponential(15, 100 * END)),
    "bursts that linger": blocks(np.repeat([1, 4, 8, 11, 15, 19], 30), random().exponential(12, 180)),
    "queue": queue(20),
    "step amid noise": joined(blocks(poisson(random(), 50, END), 1), blocks([70.0] * 2000)),
    "table that doubled at start-up": Samples(
        *np.array([[0, 1, 2, 4], [1, 2, 4, 999], [1, 2, 4, 8], [1] * 4])
    ),
}


@pytest.mark.parametrize("shape", HARMLESS)
def test_what_only_looks_like_a_leak_raises_no_alarm(shape):
    judged = course(HARMLESS[shape])
    assert alarms(judged) == []
    assert last(judged).verdict == "steady"


@pytest.mark.parametrize("weight", [1, 8])
def test_a_cache_stops_growing_soon_after_it_is_full(weight):
    judged = course(thinned(random(), blocks(poisson(random(), 100, END), 60), weight))
    assert min(alarms(judged)) < 20 and 58 < max(alarms(judged)) < 70
    assert last(judged).verdict == "steady"


@pytest.mark.parametrize("seed", range(8))
def test_a_full_cache_stays_steady_as_its_samples_get_heavier(seed):
    generator = np.random.default_rng(seed)
    stages = ((0, 4, 1), (4, 8, 2), (8, 16, 4), (16, 40, 8))
    samples = (
        thinned(generator, blocks(every(0.01, start, end), 3), weight) for start, end, weight in stages
    )
    judged = course(joined(*samples), ticks(generator, 40))
    assert {site.verdict for time, site in judged.items() if time > 20} == {"steady"}


def test_a_slow_queue_is_not_suspected_once_it_has_freed_something():
    assert max(alarms(course(queue(50))), default=0) < 27


@pytest.mark.parametrize("seed", range(3))
def test_thousands_of_steady_sites_raise_no_alarm(seed):
    generator = np.random.default_rng(seed)
    program = steady_program(generator, 60, longest_life=5)
    assert [time for time, _, findings in watch(ticks(generator, 60), *program) if findings] == []


def test_stated_errors_of_rates_cover_the_truth_as_often_as_they_claim():
    generator = random()
    *_, (_, sites, _) = watch(ticks(generator, 60), [blocks(poisson(generator, 3, 60)) for _ in range(500)])
    off = np.array([abs(site.bytes_per_second - 300) / site.rate_error for site in sites])
    assert 0.6 < np.mean(off < 1) < 0.8 and np.mean(off < 2) > 0.9


def spread(life):
    generator = random()
    sites = [blocks(poisson(generator, 0.005, 40), life) for _ in range(1000)]
    stacks = [stack_of("remember", f"caller{index}", "main") for index in range(1000)]
    return list(
        watch(ticks(generator, 40), [*sites, blocks([1.0])], [*stacks, stack_of("configure", "main")])
    )


def test_a_leak_spread_over_a_thousand_stacks_is_one_finding():
    for _, _, (finding,) in spread(np.inf)[19:]:
        assert finding.verdict == "growing" and finding.frames[0].function == "remember"
        assert finding.bytes_per_second == pytest.approx(500, rel=0.3)
        assert 1000 not in [site.id for site in finding.sites]


def test_short_lived_blocks_spread_over_a_thousand_stacks_are_no_finding():
    assert not any(findings for _, _, findings in spread(8))


def test_a_block_an_hour_is_found_in_a_run_with_long_gaps():
    times = np.cumsum(random().choice([1, 1, 1, 1800], 400))
    judged = course(blocks(every(3600, end=times[-1])), times)
    assert min(alarms(judged)) < 15 * 3600 and last(judged).verdict == "growing"
    assert last(judged).bytes_per_second == pytest.approx(100 / 3600, rel=0.05)


def test_a_leak_that_begins_late_in_a_long_run_is_found_as_soon_and_dropped_when_it_ends():
    times = np.concatenate([np.arange(100.0, 9900, 100), np.arange(9950.0, 10_100)])
    found = alarms(course(blocks(every(0.1, 10_000, 10_050)), times))
    assert min(found) <= 10_020 and 10_050 < max(found) < 10_080


def scanned(samples, seconds, lost, held=0):
    scan = {0: Reachability(100 * lost, 0, lost, 100 * held)}
    *_, (_, (site,), _) = watch(np.append(np.arange(1.0, seconds), seconds), [samples], last_scan=scan)
    return site.verdict


def test_lost_needs_a_rise_and_a_scan_that_explains_it():
    leak = blocks(every(0.1, end=30))
    assert scanned(leak, 30, lost=300) == "lost"
    assert scanned(leak, 30, lost=0, held=300) == "growing"
    assert scanned(leak, 30, lost=4, held=296) == "growing"
    assert scanned(blocks([0.1] * 50), 30, lost=50) == "steady"


def test_a_short_program_that_loses_blocks_repeatedly_is_lost_but_a_one_off_is_not():
    assert scanned(blocks(every(0.01, end=0.2)), 0.3, lost=20) == "lost"
    assert scanned(blocks([0.1]), 0.3, lost=1) == "undecided"
    assert scanned(blocks([0.1]), 10, lost=1) == "steady"


def test_a_leak_that_stopped_with_its_load_is_lost_and_outranks_a_somewhat_faster_cache():
    sites = [blocks(every(0.01), size=50), blocks(every(0.1, 5, 10))]
    scan = {0: Reachability(0, 0, 0, 200_000), 1: Reachability(5000, 0, 50, 0)}
    *_, (_, _, findings) = watch(np.arange(1.0, 40), sites, last_scan=scan)
    assert [(finding.sites[0].id, finding.verdict) for finding in findings] == [(1, "lost"), (0, "growing")]
    assert findings[0].bytes_per_second == pytest.approx(1000, rel=0.25)


def test_a_rare_route_or_a_single_burst_does_not_inflate_the_rate_of_a_leak():
    sites = [blocks(every(0.1, 0.05, 10)), blocks([4.5] * 3), blocks([4.5] * 30)]
    stacks = [stack_of("load", "usual", "main"), stack_of("load", "rare", "main"), stack_of("other", "main")]
    scan = {n: Reachability(100 * len(site.born), 0, len(site.born), 0) for n, site in enumerate(sites)}
    *_, (_, _, findings) = watch(np.arange(1.0, 35), sites, stacks, scan)
    assert [finding.bytes_per_second for finding in findings] == pytest.approx([1030, 100], rel=0.02)


def run(sites, stacks, change=lambda totals: totals, **options):
    analyzer, times = Analyzer(), np.arange(1.0, 30)
    for time, totals in zip(times, totals_at(times, sites)):
        result = analyzer.update(time, change(totals), stacks, **options)
    return analyzer, *result[:2]


def test_a_rise_proves_nothing_where_frees_are_missed():
    _, (site,), findings = run(
        [blocks(every(0.1))],
        [stack_of("copy", "main")],
        lambda totals: totals._replace(frees_missed=np.ones(1, bool)),
        reachability={0: Reachability(29_000, 0, 290, 0)},
    )
    assert site.verdict == "undecided" and not findings


def test_descriptors_are_judged_by_their_number():
    analyzer, (site,), _ = run(
        [blocks(every(0.5, 0.25), size=0)],
        [stack_of("dial", "main", kind="fd")],
        refers_to={0: (("socket", 58),)},
    )
    assert site.refers_to == (("socket", 58),)
    assert (site.verdict, site.bytes_per_second, site.blocks_per_second) == ("growing", 0, 2)
    assert analyzer.history(0).values[:4] == [0, 2, 4, 6]


def test_empty_and_filtered_sites_are_left_out():
    stacks = [stack_of("a", "main", module="libone"), stack_of("b", "main"), stack_of("c", module="libone")]
    sites = [blocks(every(0.1)), blocks(every(0.1)), blocks([1.5], 2)]
    _, sites, findings = run(sites, stacks, shown=lambda stack: stack.frames[0].module == "libone")
    assert [site.id for site in sites] == [0] and len(findings) == 1


def test_a_result_is_not_changed_by_later_updates_and_names_arrive_late():
    analyzer, times, stacks = Analyzer(), [1.0, 2.0], [stack_of("", "main")]
    first, second = totals_at(times, [blocks(every(0.1, 0.05))])
    early = analyzer.update(1.0, first, stacks).sites
    stacks[0] = stack_of("named", "main")
    late = analyzer.update(2.0, second, stacks).sites
    assert [(s.live_blocks, s.stack.frames[0].function) for s in (*early, *late)] == [(10, ""), (20, "named")]


def test_history_is_bounded_and_holds_real_points():
    analyzer, times = Analyzer(), np.arange(1.0, 400)
    for time, totals in zip(times, totals_at(times, [blocks(every(1, 0.5, 1000))])):
        analyzer.update(time, totals, [stack_of("main")])
    seconds, values = analyzer.history(0)
    assert len(seconds) <= 128 and seconds[0] == 0 and list(seconds[-5:]) == list(times[-5:])
    assert values == [100 * time for time in seconds]


def analyzed(times, samples):
    analyzer = Analyzer()
    for time, totals in zip(times, totals_at(times, [samples])):
        analyzer.update(time, totals, [stack_of("main")])
    return analyzer


def test_the_smallest_leak_is_one_that_is_found():
    times, nothing = np.arange(1.0, 121), blocks([0.5])
    rate = analyzed(times, nothing).smallest_leak(weight=32, size=100)
    assert last(course(thinned(random(), blocks(every(100 / rate)), 32), times)).verdict == "growing"
    assert analyzed(times[:5], nothing).smallest_leak(1, 100) is None


@pytest.mark.parametrize("life", [0.3, 3])
def test_the_smallest_leak_is_found_amid_the_churn_that_the_run_had(life):
    times, churn = np.arange(1.0, 61), blocks(poisson(random(), 300, 61), life)
    rate = analyzed(times, churn).smallest_leak(weight=1, size=100)
    assert last(course(joined(churn, blocks(every(100 / rate, end=61))), times)).verdict == "growing"


def in_range(sites, history, start, end):
    return judge_range(Snapshot(Target(1, "daemon"), "gate", 0.0, end, sites), history, start)


@pytest.mark.parametrize("start, end, verdict, rate", [(0, 3000, "growing", 10), (4000, 7000, "steady", 0)])
def test_a_recorded_range_is_judged_by_itself(start, end, verdict, rate):
    seconds = np.arange(0.0, 7000, 20)
    series = Series(seconds, 10 * np.minimum(seconds, 3500))
    held = 10 * min(end, 3500)
    site = Site(7, stack_of("fill", "main"), held, held // 100, verdict="steady")
    judged = in_range([site], {7: series}.get, start, end)
    (again,), findings = judged.sites, judged.findings
    assert (again.verdict, again.bytes_per_second) == (verdict, pytest.approx(rate))
    assert len(findings) == (verdict == "growing")


def test_one_step_amid_noise_in_a_recorded_range_is_not_growth():
    generator, seconds = random(), np.arange(1.0, 101) * 30
    noise = generator.normal(size=(100, 1000))
    for row in range(1, 100):
        noise[row] = 0.9 * noise[row - 1] + 0.44 * noise[row]
    step = np.arange(100)[:, None] > generator.integers(0, 100, 1000)
    held = np.rint(1e6 * (1 + step * generator.uniform(0.2, 10, 1000)) * (1 + 0.03 * noise))
    sites = [Site(n, stack_of(f"f{n}"), int(held[-1, n]), 10_000, verdict="steady") for n in range(1000)]
    assert in_range(sites, lambda n: Series(seconds, held[:, n]), 0, 3000).findings == []
