"""Looks for what accounts for measured growth that the findings leave unexplained.

The kernel's count has shown that something grows, and how fast. So a holder that has gained just about that
needs little evidence of its own. This finds a pool or a buffer that doubles: it takes few steps, but its
pages are touched evenly. It also finds a hoard amid so much churn that scans cannot follow it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracer.analysis.account import SMALLEST_GROWTH, WARM_UP_BYTES, Measured, is_beyond_chance
from tracer.analysis.claims import Witnesses
from tracer.analysis.findings import finding_of
from tracer.analysis.hoards import is_seen
from tracer.growth import SHORTEST_SPAN, rises_and_falls
from tracer.model import UNPLACED, Finding, Heap, Owner, Site
from tracer.series import Floats

# A holder accounts for the growth if it has gained within this factor of it. One that doubles has gained half
# of it just before a step, and twice just after.
_ABOUT = 3
_JUST = 1.25  # for a rate that is well measured; the allocator adds less than this to small blocks
_SIGMAS = 3  # errors above its rate, that an owner's true rate could still be
# The blocks of a steady leak are half as old as the run. With three young ones to each, that is an eighth.
_AGE_OF_A_HOARD = 1 / 8
_TROUGHS = 4  # parts of a run, each of which must hold a collection. In a minute, more of them often do not.

OWNER_UNCLEAR = "It grows as fast as the process does. Scans have not settled who holds its blocks."


def may_account_for_growth(owner: Owner) -> bool:
    """Whether it has risen in steps, or amid noise, so that the growth of the process may be its doing."""
    scans = owner.evidence
    if not scans or owner.path == UNPLACED or owner.verdict == "growing":
        return False
    has_gained = _mean_rate(owner) * scans.seconds > SMALLEST_GROWTH
    return has_gained and scans.rises > 1 and (owner.verdict == "undecided" or not scans.falls)


def matching_sites(witnesses: Witnesses, rate: float, error: float, free: Sequence[Site]) -> Finding | None:
    """The one bug of the `free` sites that grows at just that rate, if its owners cannot deny it."""
    heap = witnesses.heap
    owners = {owner.path: owner for owner in heap.owners} if heap and heap.scans > 1 else {}

    def is_denied(site: Site) -> bool:
        owner = owners.get(site.reachability.holder) if site.reachability else None
        most = (owner.bytes_per_second or 0) + _SIGMAS * owner.rate_error if owner else np.inf
        return most < site.bytes_per_second / 2

    def only_match(sites: Sequence[Site]) -> Finding | None:
        bugs = map(finding_of, witnesses.by_code(sites))
        near = [bug for bug in bugs if (rate - error) / _JUST < bug.bytes_per_second < (rate + error) * _JUST]
        return near[0] if len(near) == 1 else None

    # One that grows and that no scan has seen speaks for itself, once no scan is about to.
    unclaimed = (site for site in free if site.verdict != "growing" or is_seen(site, heap))
    judged = (_without_its_churn(site, witnesses) for site in unclaimed)
    growing = [site for site in judged if site.verdict == "growing"]
    # If the whole heap grows by that, some owner does, and the scans may only have mistaken which.
    is_on_the_heap = heap and heap.verdict == "growing" and (heap.bytes_per_second or 0) > rate / 2
    match = only_match([site for site in growing if not is_denied(site)])
    return match or (only_match(growing) if is_on_the_heap else None)


def _without_its_churn(site: Site, witnesses: Witnesses) -> Site:
    """A garbage collector's sawtooth can hide a large rise from the test for minutes.

    The ages of the blocks show it sooner: the teeth are made of young ones, and those that pile up are old.
    """
    is_old = (site.age or 0) >= max(
        _AGE_OF_A_HOARD * (witnesses.seconds - witnesses.start), SHORTEST_SPAN / 2
    )
    if site.verdict == "growing" or site.live_bytes < WARM_UP_BYTES or not is_old:
        return site
    seconds, levels = map(np.asarray, witnesses.history(site.id))
    if rises_and_falls(levels[:, None])[1][0] < 2:  # it has no teeth
        return site
    if not (rate := _rise_of_troughs(seconds, levels)):
        return site
    blocks = rate * site.live_blocks / site.live_bytes
    return site._replace(verdict="growing", bytes_per_second=rate, blocks_per_second=blocks, evidence=None)


def _rise_of_troughs(seconds: Floats, levels: Floats) -> float:
    """The slope of the lowest readings, or 0 unless each is above the last.

    The teeth say nothing: young blocks get few samples, so a tooth may be missing, or many times too high.
    """
    parts = np.array_split(np.arange(len(seconds)), min(len(seconds), _TROUGHS))
    rows = [part[levels[part].argmin()] for part in parts]
    return float(np.polyfit(seconds[rows], levels[rows], 1)[0]) if (np.diff(levels[rows]) > 0).all() else 0


def with_a_growing_owner(heap: Heap, rate: float, measured: Measured, match: Finding | None) -> Heap | None:
    """The heap, with the owner growing that gained most nearly `rate`; see `matching_sites` for `match`."""
    holders = {site.reachability.holder for site in match.sites if site.reachability} if match else set()

    def is_borne_out(owner: Owner) -> bool:
        if match:
            return owner.path in holders
        return is_beyond_chance(measured.evidence) or not (owner.evidence and owner.evidence.falls)

    owners = [
        owner
        for owner in heap.owners
        if may_account_for_growth(owner)
        and 1 / _ABOUT <= _mean_rate(owner) / rate <= _ABOUT
        and is_borne_out(owner)
    ]
    if not owners:
        return None
    owner = min(owners, key=lambda owner: abs(np.log(_mean_rate(owner) / rate)))
    grown = owner._replace(verdict="growing")
    if not _is_better_measured(owner, rate, measured.error):
        grown = grown._replace(bytes_per_second=min(rate, 2 * _mean_rate(owner)), rate_error=measured.error)
    return heap._replace(owners=tuple(grown if each is owner else each for each in heap.owners))


def _is_better_measured(owner: Owner, rate: float, error: float) -> bool:
    """The kernel's count is the more even beside a pool, but it also holds a warm-up and a collector's peaks.

    An owner's rate that is under half of it was measured between two large steps.
    """
    own = owner.bytes_per_second or 0
    return owner.verdict == "undecided" and 2 * own > rate and owner.rate_error / own < error / rate


def _mean_rate(owner: Owner) -> float:
    """Where it also falls, its first and last readings say little."""
    if not (scans := owner.evidence):
        return 0
    return (owner.bytes_per_second or 0) if scans.falls > 1 else scans.gain / scans.seconds


def with_a_growing_site(
    witnesses: Witnesses, rate: float, measured: Measured, free: Sequence[Site]
) -> Sequence[Site]:
    """All the sites, with the largest `free` one that no scan has seen growing, if it has gained that."""
    unseen = (site for site in free if not is_seen(site, witnesses.heap))
    if not (site := max(unseen, key=lambda site: site.live_bytes, default=None)):
        return witnesses.sites
    levels = np.asarray(witnesses.history(site.id).values)
    (rises,), (falls,) = rises_and_falls(levels[:, None])
    mean = float(levels[-1] - levels[0]) / (witnesses.seconds - witnesses.start)
    if rises < 2 or (falls and site.verdict != "undecided") or not 1 / _ABOUT < mean / rate < _ABOUT:
        return witnesses.sites
    grown = site._replace(
        verdict="growing", bytes_per_second=rate, rate_error=measured.error, evidence=measured.evidence
    )
    return [grown if each is site else each for each in witnesses.sites]
