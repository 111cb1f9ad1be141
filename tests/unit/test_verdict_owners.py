"""Findings from the trace, the scans and the kernel's counts together, on simulated processes."""

import numpy as np
import pytest
from pytest import approx

from tests.simulated_process import (
    LOST,
    Part,
    Process,
    a_healthy_week,
    at_its_peak,
    healthy_daemon,
    scan_times,
)
from tests.simulation import Samples, blocks, stack_of, ticks
from tracer.analysis.account import Measured
from tracer.analysis.culprits import with_a_growing_owner
from tracer.analysis.findings import group, with_sites, with_their_descriptors
from tracer.analysis.hoards import MAY_BE_A_CACHE, MAY_BE_A_POOL
from tracer.analysis.replay import judge_range
from tracer.analysis.teardown import Teardown, Verdicts
from tracer.model import Evidence, Heap, Owner, Site, Snapshot, Target

END = 60


def random(seed=1):
    return np.random.default_rng(seed)


def steady(per_second, size, life=np.inf, start=-300.0, end=END + 1):
    return blocks(np.arange(start, end, 1 / per_second), life, size)


POOL = Part("intern", "interned_strings", steady(100, 560), 4)
QUEUE = Part("submit", "job_queue", steady(100, 2000, life=300), 4)


def watch(parts, scans=None, seconds=END, **options):
    """The process, and its verdicts by the second."""
    exits = options.pop("exits", False)
    process = Process(random(), parts, scan_times(seconds) if scans is None else scans, **options)
    return process, dict(process.watch(np.arange(1.0, seconds + 1), exits))


def named(findings):
    return [(each.verdict, each.frames[0].function if each.frames else None, each.owner) for each in findings]


def by_function(sites):
    return {site.stack.frames[0].function: site for site in sites}


def account_of(growth):
    rows = dict(growth.account)
    assert sum(rows.values()) == approx(growth.bytes_per_second)
    return rows


def test_the_hoard_is_the_only_finding_beside_a_full_queue_that_gains_more():
    _, seen = watch([POOL, QUEUE])
    assert {tuple(named(seen[t].findings)) for t in seen if t >= 20} == {
        (("growing", "intern", ("interned_strings",)),)
    }
    (finding,), sites = seen[END].findings, by_function(seen[END].sites)
    assert finding.bytes_per_second == approx(56_000, rel=0.02) and finding.note is None
    assert finding.piled_bytes == approx(360 * 56_000, rel=0.03)
    assert (sites["intern"].verdict, sites["submit"].verdict) == ("growing", "steady")
    assert account_of(seen[END].growth)["findings"] == approx(seen[END].growth.bytes_per_second, rel=0.05)


def test_a_site_that_mostly_fills_a_steady_owner_is_no_part_of_the_hoard():
    _, seen = watch([POOL, QUEUE, Part("submit", POOL.owner, steady(1, 560))], seconds=30)
    (finding,) = seen[30].findings
    assert list(by_function(finding.sites)) == ["intern"] and finding.live_bytes == approx(
        30 * 56_000, rel=0.05
    )


def test_two_scans_of_a_large_heap_are_enough_beside_the_trace():
    _, seen = watch([POOL, QUEUE], scans=[5, 30])
    assert {finding.note for finding in seen[25].findings} == {MAY_BE_A_CACHE}
    assert named(seen[31].findings) == [("growing", "intern", ("interned_strings",))]
    assert seen[31].findings[0].bytes_per_second == approx(56_000, rel=0.02)


def test_a_leak_beside_a_full_cache_has_its_net_rate():
    evicted, forgotten = steady(160, 1000, life=50), steady(40, 1000)
    _, seen = watch([Part("insert", "cache", evicted, 8), Part("insert", LOST, forgotten, 8)], seconds=40)
    assert named(seen[40].findings) == [("lost", "insert", None)]
    assert seen[40].findings[0].bytes_per_second == approx(40_000, rel=0.05)


def test_one_lost_block_is_no_leak_just_because_other_code_loses_its_size():
    _, seen = watch(
        [Part("drop", LOST, steady(10, 200)), Part("once", LOST, blocks(np.array([25.0]), size=200))],
        seconds=30,
    )
    assert named(seen[30].findings) == [("lost", "drop", None)]


@pytest.mark.parametrize("is_indirect, rates", [(True, [42_000]), (False, [40_000, 2000])])
def test_a_part_of_a_leak_that_no_sample_caught_joins_it_if_it_hangs_from_lost_blocks(is_indirect, rates):
    parts = [Part("drop", LOST, steady(10, 200), weight=4), Part("fill", LOST, steady(10, 4000), weight=0)]
    process = Process(random(), parts, scan_times(30))

    def marked(loss):
        return loss._replace(indirect_blocks=loss.blocks * (is_indirect and loss.size == 4000))

    add = process.analyzer.scans.add
    process.analyzer.scans.add = lambda heap: add(heap._replace(losses=tuple(map(marked, heap.losses))))
    for t, seen in process.watch(np.arange(1.0, 31)):
        if t in (10, 30):  # before the scans have a verdict, and after
            assert [finding.bytes_per_second for finding in seen.findings] == approx(rates, rel=0.15)


def test_a_shared_wrapper_does_not_join_a_leak_to_a_hoard():
    leak = Part("obtain<compile", LOST, steady(10, 100, start=0))
    _, seen = watch([leak, Part("obtain<load", "table", steady(10, 5000, start=0))])
    assert [(each.verdict, round(each.bytes_per_second, -3)) for each in seen[END].findings] == [
        ("growing", 50_000),
        ("lost", 1000),
    ]


@pytest.mark.parametrize("owner, verdict", [(LOST, "lost"), ("kept", "growing")])
def test_what_no_sample_caught_is_a_finding_without_a_site(owner, verdict):
    _, seen = watch([Part("hidden", owner, steady(10, 200), weight=0), QUEUE])
    (finding,) = seen[20].findings
    assert (finding.verdict, finding.sites, finding.frames) == (verdict, (), ())
    assert finding.bytes_per_second == approx(2000, rel=0.05) and not finding.is_unexplained
    assert (finding.sizes, finding.owner) == (((200,), None) if owner is LOST else ((), ("kept",)))


@pytest.mark.parametrize("makers, function", [((1,), "handle"), ((1, 2), None), ((), None)])
def test_a_loss_that_no_sample_caught_is_named_only_if_one_piece_of_code_makes_its_size(makers, function):
    busy = [Part(name, "stack", steady(10, 200, life=1e-6)) for name in ("handle", "other")]
    process = Process(random(), [Part("hidden", LOST, steady(5, 200), weight=0), *busy], scan_times(30))
    *_, (_, seen) = process.watch(np.arange(1.0, 31), makers={200: makers})
    assert named(seen.findings) == [("lost", function, None)]
    assert seen.findings[0].bytes_per_second == approx(1000, rel=0.05)
    assert list(seen.sites) == list(seen.findings[0].sites)


@pytest.mark.parametrize("weight", [0, 1])
def test_a_finding_of_probable_losses_says_so(weight):
    process = Process(random(), [Part("drop", LOST, steady(5, 200), weight)], scan_times(22))
    add = process.analyzer.scans.add
    process.analyzer.scans.add = lambda heap: add(
        heap._replace(losses=tuple(loss._replace(probable_blocks=loss.blocks) for loss in heap.losses))
    )
    *_, (_, seen) = process.watch(np.arange(1.0, 23))
    assert "only probable" in seen.findings[0].note


def doubling(per_second, age, replaces):
    """A pool keeps its earlier blocks, and a buffer replaces them. It has filled for `age` seconds."""
    moves = 2.0 ** np.arange(-6, 9) * age
    sizes = per_second * np.diff(moves, append=2 * moves[-1]) * (2 if replaces else 1)
    return Samples(
        moves - age + 0.5, 2 * moves - age + 0.5 if replaces else moves * np.inf, sizes, sizes * 0 + 1
    )


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("scans", [None, []])
def test_what_doubles_is_growing_at_the_rate_at_which_it_is_filled(replaces, scans):
    pool = Part("bystander", "TopMemoryContext", doubling(200_000, 5, replaces))
    _, seen = watch([pool], scans, resident=lambda t: 200_000 * t)
    for t in range(20, END + 1):
        assert named(seen[t].findings) == [("growing", "bystander", None if scans == [] else (pool.owner,))]
        assert seen[t].findings[0].bytes_per_second == approx(200_000, rel=0.05)
    assert seen[END].findings[0].note == (MAY_BE_A_CACHE if scans == [] else MAY_BE_A_POOL)


@pytest.mark.parametrize("scans", [None, []])
def test_a_backlog_is_growing_though_it_frees_its_oldest(scans):
    born = np.arange(0, END, 0.01)
    _, seen = watch([Part("enqueue", "backlog", blocks(born, born, 1000))], scans)
    assert seen[END].findings[0].frames[0].function == "enqueue"
    assert seen[END].findings[0].bytes_per_second == approx(50_000, rel=0.05)


def test_a_hoard_is_found_by_the_growth_of_the_process_where_scans_disagree_on_its_owner():
    process = Process(random(), [POOL, QUEUE], scan_times(END))
    add, swings = process.analyzer.scans.add, random()

    def add_with_a_part_misplaced(heap):
        moved, (queue, pool) = int(swings.integers(10**7)), heap.owners
        add(
            heap._replace(
                owners=(
                    queue._replace(bytes=queue.bytes + moved, blocks=queue.blocks + moved // 560),
                    pool._replace(bytes=pool.bytes - moved, blocks=pool.blocks - moved // 560),
                )
            )
        )

    process.analyzer.scans.add = add_with_a_part_misplaced
    *_, (_, seen) = process.watch(np.arange(1.0, END))
    (finding,) = seen.findings
    assert (finding.frames[0].function, finding.bytes_per_second) == ("intern", approx(56_000, rel=0.05))


def test_growth_that_nothing_explains_comes_first_and_makes_the_forecast():
    _, seen = watch([Part("small", LOST, steady(10, 32, start=0))], resident=lambda t: 1e6 * t)
    large, small = seen[END].findings
    assert large.is_unexplained and large.bytes_per_second == approx(1e6, rel=0.01)
    assert (small.verdict, small.bytes_per_second) == ("lost", approx(320, rel=0.05))
    assert next(iter(account_of(seen[END].growth))) == "unexplained"
    assert seen[END].forecasts[0].seconds == approx(10_000, rel=0.01)


def test_a_modest_growth_that_nothing_explains_is_a_finding_too_and_until_then_no_leak_is_ruled_out():
    process = Process(random(), [QUEUE], scan_times(END), resident=lambda t: 40_000 * t)
    for t, seen in process.watch(np.arange(1.0, END)):
        if t == 22:
            assert seen.findings == [] and process.analyzer.smallest_leak(1, 0) is None
    (finding,) = seen.findings
    assert finding.is_unexplained and finding.bytes_per_second == approx(40_000, rel=0.05)


@pytest.mark.parametrize("maps_more", [False, True])
def test_a_collector_is_growing_only_if_it_maps_more(maps_more):
    process = Process(random(), [QUEUE], scan_times(30), resident=lambda t: 1e6 * t)
    plain = process.memory_at
    process.memory_at = lambda t: plain(t)._replace(has_collector=True, data_bytes=int(1e6 * t * maps_more))
    *_, (_, seen) = process.watch(np.arange(1.0, 30))
    assert seen.growth.verdict == "growing" and len(seen.findings) == maps_more


@pytest.mark.parametrize(
    "period, forgets, verdict", [(3, True, "growing"), (10, True, "undecided"), (3, False, "steady")]
)
def test_a_sweep_that_forgets_some_entries_is_never_steady(period, forgets, verdict):
    born = np.arange(-30, END, 0.005)
    lives = np.where(forgets & (np.arange(len(born)) % 10 == 0), np.inf, period - born % period)
    swept = Part("open_session", "sessions", blocks(born, lives, 300), 4)
    _, seen = watch([swept], resident=at_its_peak([swept]))
    assert [owner.verdict for owner in seen[END].heap.owners] == [verdict]
    rates = [finding.bytes_per_second for finding in seen[END].findings]
    assert rates == [approx(6000, rel=0.2)] * (verdict == "growing")


@pytest.mark.parametrize("keeps, scans", [(False, None), (True, None), (True, [])])
def test_a_hoard_is_found_beneath_the_sawtooth_of_a_collector(keeps, scans):
    born = np.arange(-20, END, 0.01)
    lives = np.where(keeps & (np.arange(len(born)) % 11 == 0), np.inf, 5.3 - born % 5.3)
    buffers = Part("allocate", "heap", blocks(born, lives, 44_000))
    resident = at_its_peak([buffers])
    resident(-0.02)  # the top of the last tooth before the attach
    _, seen = watch([buffers], scans, resident=resident)
    assert [each.bytes_per_second for each in seen[END].findings] == [approx(400_000, rel=0.2)] * keeps


def test_one_heavy_sample_of_the_teeth_hides_no_hoard_beneath_them():
    born = np.arange(0, END, 0.01)
    young = Part("allocate", "heap", blocks(born, 5.3 - born % 5.3, 40_000))
    kept = Part("allocate", "heap", blocks(born, np.inf, 4000))
    stray = Part("allocate", "heap", blocks([11.5], 1.0, 4000 << 18))
    _, seen = watch([young, kept, stray], [], resident=at_its_peak([young, kept]))
    assert [each.bytes_per_second for each in seen[END].findings] == [approx(400_000, rel=0.15)]


@pytest.mark.parametrize("owners_error, rate", [(40_000, 400_000), (300_000, 520_000)])
def test_an_owner_that_the_kernel_bears_out_has_the_more_exact_of_their_rates(owners_error, rate):
    scans, kernel = Evidence("scans", 24e6, 60, 18, 0, 1), Evidence("kernel", 31e6, 60, 50, 0, 1)
    owner = Owner(
        ("kept",), 24_000_000, 6000, bytes_per_second=400_000, rate_error=owners_error, evidence=scans
    )
    measured = Measured("undecided", 520_000, 120_000, kernel, 0, 0, None, 0)
    (grown,) = with_a_growing_owner(Heap(60, 0, 0, (owner,)), measured.rate, measured, None).owners
    assert (grown.verdict, grown.bytes_per_second) == ("growing", rate)


@pytest.mark.parametrize("seed", [1001, 1013, 1053])
def test_the_peak_of_caches_that_wander_is_no_growth(seed):
    parts = healthy_daemon(generator := random(seed), END)
    process = Process(generator, parts, scan_times(END), at_its_peak(parts))
    assert not any(seen.findings for _, seen in process.watch(ticks(generator, END)))


def test_blocks_that_are_never_touched_do_not_count_toward_the_hosts_memory():
    _, seen = watch([Part("reserve", LOST, steady(5, 10 << 20, start=0))], resident=lambda t: 5 * 4096 * t)
    assert seen[END].findings[0].bytes_per_second == approx(50 << 20, rel=0.05)
    assert account_of(seen[END].growth)["not resident"] == approx(-50 << 20, rel=0.05)
    assert seen[END].forecasts[0].per_second == approx(20_480, rel=0.01)


def test_a_leak_in_bursts_keeps_its_verdict_and_its_name_between_them():
    bursts = np.repeat(np.arange(5.0, 300, 25), 40)
    late = Part("copy<parse", LOST, blocks(bursts[bursts > 100][::20]), callers=("request", "main"))
    early = Part("make<parse", LOST, blocks(bursts), callers=("request", "main"))
    others = [Part(f"work{number}", "state", steady(1, 64, life=1, end=300)) for number in range(5)]
    _, seen = watch([early, late, *others], seconds=300)
    assert {tuple(named(seen[t].findings)) for t in seen if t > 10} == {(("lost", "make", None),)}
    assert len(seen[300].findings[0].sites) == 2
    assert seen[90].findings[0].bytes_per_second == approx(40 * 100 / 25, rel=0.2)


def test_a_hoard_that_comes_in_regular_bursts_is_found_after_a_few():
    bursts = blocks(np.repeat(np.arange(-95.5, END, 10), 300), size=300)
    _, seen = watch([Part("open_session", "sessions", bursts)])
    assert named(seen[END].findings) == [("growing", "open_session", ("sessions",))]
    assert seen[END].findings[0].bytes_per_second == approx(9000, rel=0.1)


def test_a_hoard_that_is_freed_on_the_way_out_keeps_its_finding():
    born = np.arange(0, 50, 0.01)
    hoard = Part("remember", "history", blocks(born, 50.5 - born, 1000))
    _, seen = watch([hoard, Part("configure", "settings", blocks([0.5], 52))], exits=True)
    (finding,) = seen[END].findings
    assert seen[END - 1].findings == [] and named([finding]) == [("growing", "remember", ("history",))]
    assert finding.bytes_per_second == approx(100_000, rel=0.05) and "on the way out" in finding.note
    assert list(seen[END].sites) == list(finding.sites)
    assert (
        next(iter(account_of(seen[END].growth))) == "findings"
        and seen[END].heap.owners[0].verdict == "growing"
    )


def test_a_scan_during_the_shutdown_does_not_cost_the_hoard_its_stack():
    born = np.arange(-30, 50, 0.01)
    hoard = Part("remember", "history", blocks(born, 50.5 - born, 1000))
    process = Process(random(), [hoard], [*scan_times(40), 50.4])
    update = process.analyzer.update
    process.analyzer.update = lambda t, totals, stacks, fates, **more: update(
        t, totals, stacks, fates if t < 51 else {}, **more
    )
    *_, (_, seen) = process.watch(np.arange(1.0, 53), exits=True)
    assert named(seen.findings) == [("growing", "remember", ("history",))]


def test_growth_that_looks_unexplained_after_the_shutdown_does_not_replace_the_hoard():
    site = Site(0, stack_of("remember", "main"), 3_000_000, 3000, verdict="growing", bytes_per_second=1e5)
    (hoard,) = group([site])
    rest = hoard._replace(frames=(), sites=(), live_bytes=3_200_000)
    teardown = Teardown()
    teardown.note(30, Verdicts([site], [hoard]))
    teardown.note(31, last := Verdicts([], [rest]))
    assert [finding.sites for finding in teardown.restore(last).findings] == [(site,)]


def test_a_call_that_leaks_a_block_and_a_descriptor_is_one_finding():
    stacks = [
        stack_of("list", "main"),
        stack_of("list", "main", kind="fd"),
        stack_of("dial", "main", kind="fd"),
    ]
    sites = [Site(n, stack, 0, 9, verdict="growing", blocks_per_second=1) for n, stack in enumerate(stacks)]
    found = with_their_descriptors(group(sites))
    assert [(each.kind, [site.id for site in each.sites]) for each in found] == [
        ("heap", [0, 1]),
        ("fd", [2]),
    ]


def snapshot_of(seen, seconds=END):
    sites, findings, heap, growth, _ = seen[seconds]
    return Snapshot(
        Target(1, "daemon"), "gate", 0.0, seconds, list(sites), findings, growth=growth, heap=heap
    )


def test_a_filter_keeps_findings_without_sites_and_the_account_adding_up():
    _, seen = watch([POOL, Part("hidden", LOST, steady(10, 200), weight=0)])
    filtered = with_sites(snapshot_of(seen), [])
    assert named(filtered.findings) == [("lost", None, None)]
    assert account_of(filtered.growth)["hidden"] == approx(56_000, rel=0.02)


def test_a_range_gets_the_answer_that_the_live_run_gave():
    parts = [
        POOL,
        QUEUE,
        Part("drop", LOST, steady(3, 72, start=0)),
        Part("x", LOST, steady(9, 200), weight=0),
    ]
    process, seen = watch(parts)
    analyzer = process.analyzer
    again = judge_range(snapshot_of(seen), analyzer.history, 0, analyzer.scans.kept, process.memories)
    assert len(again.findings) == 3 and named(again.findings) == named(seen[END].findings)
    assert [each.bytes_per_second for each in again.findings] == approx(
        [each.bytes_per_second for each in seen[END].findings]
    )
    assert [site.verdict for site in again.sites] == [site.verdict for site in seen[END].sites]
    assert again.heap == seen[END].heap


@pytest.mark.parametrize("seed", range(5))
def test_full_caches_raise_no_alarm(seed):
    generator = random(seed)
    process = Process(generator, healthy_daemon(generator, 60), scan_times(60))
    assert [time for time, seen in process.watch(ticks(generator, 60)) if seen.findings] == []


def test_a_week_of_a_healthy_daemon_raises_no_alarm():
    assert not any(a_healthy_week(random(), scan_gap=1800))
