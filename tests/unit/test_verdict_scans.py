"""Rates and verdicts of owners and losses, from repeated scans."""

import numpy as np
import pytest
from pytest import approx

from tracer.analysis.evidence import sentence
from tracer.analysis.losses import quarry_of
from tracer.analysis.scans import Scans, judge_scans
from tracer.model import UNPLACED, Heap, Loss, Owner, Reachability

TIMES = np.cumsum(np.random.default_rng(1).uniform(2.5, 4, 13)).tolist()


def owner(name, blocks, size=100, **more):
    return Owner(tuple(name.split(".")), round(blocks * size), round(blocks), **more)


def scanned(owners_at=lambda t: [], losses_at=lambda t: [], times=TIMES):
    scans = Scans()
    for t in times:
        owners, losses = tuple(owners_at(t)), tuple(losses_at(t))
        parts = (*owners, *losses)
        heap = scans.add(Heap(t, sum(p.bytes for p in parts), sum(p.blocks for p in parts), owners, losses))
    return heap


def verdicts(items):
    return [item.verdict for item in items]


def test_the_owner_that_grows_is_told_from_those_that_are_full():
    jitter = np.random.default_rng(2)
    heap = scanned(lambda t: [owner("pool", 3e5 + 100 * t), owner("queue", 4e5 + jitter.integers(15))])
    assert verdicts(heap.owners) == ["growing", "steady"]
    assert heap.owners[0].bytes_per_second == approx(10_000, rel=0.01)
    assert (heap.verdict, heap.bytes_per_second, heap.scans) == ("growing", approx(10_000, rel=0.01), 13)
    assert sentence(heap.owners[0].evidence) == (
        "From scan to scan it rose by 393 kB in 39 s, with 12 rises and no fall; "
        "chance would do that less than once in a million runs."
    )


def test_one_scan_gives_no_rate_even_if_it_was_stored_with_one():
    (alone,) = judge_scans([scanned(lambda t: [owner("pool", 100 * t)])]).owners
    assert (alone.verdict, alone.bytes_per_second) == ("undecided", None)


def test_slack_that_creeps_into_a_full_cache_is_no_growth():
    assert verdicts(scanned(lambda t: [owner("cache", 1e5, 100 + t / 10)]).owners) == ["steady"]
    assert verdicts(scanned(lambda t: [owner("strings", 1e5, 100 + t)]).owners) == ["growing"]


def test_a_vector_that_doubles_has_the_rate_at_which_it_fills():
    def vector(t):
        room = 2 ** int(np.ceil(np.log2(2e5 * t)))
        return [owner("patients", 1, room, spare_bytes=room - round(2e5 * t))]

    (found,) = scanned(vector).owners
    assert (found.verdict, found.bytes_per_second) == ("growing", approx(2e5, rel=0.01))


def test_a_pool_is_judged_by_its_touched_pages_and_a_hoard_of_untouched_blocks_by_its_bytes():
    def owners(t):
        blocks = 3 + (t > 20)
        pool = owner("pool", blocks, 8e6, untouched_bytes=round(8e6 * blocks - 20e6 - 2e5 * t))
        return [pool, owner("reserved", 5 * t, 1e6, untouched_bytes=round(5 * t * 0.9e6))]

    assert [(each.verdict, each.bytes_per_second) for each in scanned(owners).owners] == [
        ("growing", approx(2e5, rel=0.01)),
        ("growing", approx(5e6, rel=0.01)),
    ]


def test_a_container_that_fills_its_room_is_not_made_to_grow_by_one_unrelated_block():
    def container(t):
        return [Owner(("table",), 680_000 + 712 * (t > TIMES[6]), 5000, 7000 + round(10 * t))]

    assert verdicts(scanned(container).owners) != ["growing"]


@pytest.mark.parametrize("arrivals", [(6,), (4, 8), (3, 6, 9)])
def test_a_bounded_cache_that_fills_is_not_made_to_grow_by_unrelated_blocks(arrivals):
    def cache(t):
        names, others = round(10 * t), sum(t > TIMES[row] for row in arrivals)
        whole = Owner(("runtime",), 680_000 + 64 * names + 712 * others, 5000 + names + others, 7000 + names)
        return [whole._replace(spare_bytes=64 * names, bounded_blocks=names)]

    assert verdicts(scanned(cache).owners) != ["growing"]


def test_a_table_that_is_rehashed_has_the_rate_of_its_elements():
    def table(t):
        return [Owner(("table",), round(1e4 * t + 3e6 * (1 + (t > 35))), round(100 * t), round(100 * t))]

    (found,) = scanned(table).owners
    assert (found.verdict, found.bytes_per_second) == ("growing", approx(1e4, rel=0.01))


@pytest.mark.parametrize("torn", [5, 11])
def test_a_scan_that_met_a_container_in_motion_does_not_hide_its_growth(torn):
    def owners(t):
        moved = 5e4 * (t == TIMES[torn])
        return [owner("pool", 1e5 + 100 * t - moved), Owner(UNPLACED, round(100 * moved + t), round(moved))]

    pool, unplaced = scanned(owners).owners
    assert (pool.verdict, pool.bytes_per_second) == ("growing", approx(10_000, rel=0.01))
    assert unplaced.verdict == "undecided"


def test_one_scan_that_gives_a_hoard_to_another_owner_changes_no_verdict():
    def owners(t):
        hoard = 3e4 + 100 * t
        if t == TIMES[9]:
            return [owner("cache", 5000 + hoard)]
        return [owner("cache", 5000), owner("pool", hoard)]

    heap = scanned(owners)
    assert verdicts(heap.owners) == ["steady", "growing"]
    assert heap.owners[1].bytes_per_second == approx(10_000, rel=0.01)


def test_a_young_hoard_that_one_scan_misses_is_growing_all_the_same():
    def owners(t):
        return [owner("pool", 100 * t)] * (t != TIMES[6])

    (found,) = scanned(owners).owners
    assert (found.verdict, found.bytes_per_second) == ("growing", approx(10_000, rel=0.01))


def test_an_owner_that_was_first_seen_late_has_the_rate_that_it_has_had_since():
    def owners(t):
        return [owner("pool", 100 * t - 250 * (t % 6 == 0))] * (t > 30)

    (found,) = scanned(owners, times=range(2, 63, 2)).owners
    assert found.verdict != "steady" and found.bytes_per_second == approx(10_000, rel=0.1)


def test_a_containers_own_count_decides_where_scans_often_misplace_its_blocks():
    def owners(t):
        entries, strays = round(3e5 + 100 * t), 2 * t
        misplaced = entries * (TIMES.index(t) in (1, 2, 6, 9))
        return [
            owner("pool", 1 + entries - misplaced, elements=entries),
            owner("history", 2e4 + strays, elements=20_000),
        ]

    heap = scanned(owners)
    assert verdicts(heap.owners) == ["growing", "steady"]
    assert heap.owners[0].bytes_per_second == approx(10_000, rel=0.01)


def test_a_part_that_becomes_an_owner_is_no_change():
    def owners(t):
        apart = t > 20
        return [owner("state", 1000 + 10 * t - 500 * apart), *[owner("state.table", 500)] * apart]

    assert verdicts(scanned(owners).owners) == ["growing", "steady"]


def test_an_owner_whose_holder_is_found_by_another_way_is_still_the_same():
    def owners_at(t):
        table = "timers" if TIMES.index(t) % 3 else "pipes"
        return [owner(f"{table}.job.errors", 1000 + 100 * t), owner("users.name.errors", 50)]

    buffer, _ = scanned(owners_at).owners
    assert (buffer.verdict, buffer.bytes_per_second) == ("growing", approx(10_000, rel=0.01))


def test_owners_that_only_end_alike_are_not_taken_for_one_that_grows():
    heap = scanned(lambda t: [owner(f"table{TIMES.index(t)}.errors", 3 ** TIMES.index(t))])
    assert verdicts(heap.owners) != ["growing"]


def test_losses_that_rise_are_lost_and_old_ones_are_steady():
    heap = scanned(
        losses_at=lambda t: [Loss(None, 200, round(10 * t)), Loss("Old", 64, 5000)], times=TIMES[:7]
    )
    assert verdicts(heap.losses) == ["lost", "steady"]
    assert heap.losses[0].bytes_per_second == approx(2000, rel=0.05)


def test_losses_are_hunted_before_their_verdict_unless_a_site_makes_them():
    heap = scanned(losses_at=lambda t: [Loss(None, 520, round(10 * t)), Loss(None, 72, 9)], times=TIMES[:3])
    assert verdicts(heap.losses)[0] == "undecided"
    assert quarry_of([], heap.losses, []) == ((520,), approx(10, rel=0.1))
    assert quarry_of([], heap.losses, [Reachability(512, 0, 1, 0, lost_groups=((None, 520, 1),))]) is None


def test_a_leak_of_ever_new_sizes_is_lost():
    heap = scanned(losses_at=lambda t: [Loss(None, 1000 + 16 * n, 1) for n in range(round(t))])
    assert sum(loss.bytes_per_second for loss in heap.losses if loss.verdict == "lost") == approx(
        1330, rel=0.1
    )


def test_scans_are_thinned_with_age():
    scans = Scans()
    for second in range(200):
        scans.add(Heap(second, 0, 0))
    assert len(scans.kept) == 48 and (scans.kept[0].seconds, scans.kept[-1].seconds) == (0, 199)
