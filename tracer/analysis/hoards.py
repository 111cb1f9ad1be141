"""Makes findings of what grows and is still held.

A site's rate is gross, and its owner's is net, so where scans have seen the owner, the owner is right. Its
sites take its verdict, and share its rate. A site that they have not seen speaks for itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tracer.analysis.claims import Claim, Witnesses
from tracer.analysis.findings import MINOR_SHARE, finding_of
from tracer.analysis.objects import is_reused
from tracer.analysis.scans import LOST_REPEATEDLY
from tracer.growth import SHORTEST_SPAN
from tracer.model import ON_HEAP, UNPLACED, Finding, Heap, Owner, OwnerPath, Site

# Standard errors of its sites' rate by which an owner must have risen to bear them out. In a full cache the
# deaths scatter as the births do, so this is four standard errors of their difference.
_BEARS_OUT = 4 * math.sqrt(2)
_POOL_BLOCK_BYTES = 32 << 10  # blocks of this size are seldom single objects
_OF_PYTHON = ("list", "dict", "set")  # their tables are large blocks too, and only their own code fills them

MAY_BE_A_CACHE = (
    "It may be a cache whose older blocks are being freed: scans have not yet seen its owner twice."
)
MAY_BE_A_POOL = (
    "Its blocks are few and large. If they are a pool's, the stack is only that of whoever needed the "
    "next one: look at the owner."
)

# Each owner's sites, and the traced bytes that it holds of each.
_Held = dict[OwnerPath, list[tuple[Site, int]]]


def is_seen(site: Site, heap: Heap | None) -> bool:
    """Whether scans say what becomes of its blocks, the older ones too."""
    return bool(heap and heap.scans > 1 and site.reachability)


def _held(sites: Iterable[Site]) -> _Held:
    held: _Held = defaultdict(list)
    for site in sites:
        for path, size in site.reachability.owners if site.reachability else ():
            held[path].append((site, size))
    return held


def borne_out(heap: Heap, sites: Iterable[Site]) -> Heap:
    """The heap, with those owners growing that have kept what their growing sites gave them.

    On a large heap scans are too rare for a quick verdict of their own. But the trace has shown that the
    births go on, and two scans show whether deaths make up for them.
    """
    held = _held(site for site in sites if site.verdict == "growing")
    return heap._replace(
        owners=tuple(
            owner._replace(verdict="growing") if _bears_out(owner, held.get(owner.path, ())) else owner
            for owner in heap.owners
        )
    )


def _bears_out(owner: Owner, sites: Sequence[tuple[Site, int]]) -> bool:
    """Whether it never fell, and gained at least half of what its sites gave it, far beyond the noise."""
    scans = owner.evidence
    if not sites or not scans or owner.verdict != "undecided" or owner.path == UNPLACED:
        return False
    rate = error = blocks = 0.0
    for site, size in sites:
        share = _part(site, size)
        rate += share * site.bytes_per_second
        blocks += share * site.blocks_per_second * scans.seconds
        error += share * site.rate_error * math.sqrt((site.evidence or scans).seconds / scans.seconds)
    if scans.rises > LOST_REPEATEDLY:  # enough to show that bursts are regular, if they are
        error = min(error, owner.rate_error)
    # Even if births come like clockwork, deaths may come at random.
    error = max(error, rate / math.sqrt(max(blocks, 1)))
    # A single jump among many scans is as large as its own error.
    enough = max(rate / 2, _BEARS_OUT * error, 2 * owner.rate_error)
    return scans.seconds >= SHORTEST_SPAN / 2 and not scans.falls and (owner.bytes_per_second or 0) >= enough


def claim_owners(witnesses: Witnesses) -> list[Claim]:
    """Owners that are filled from the same stack are one bug, and the fastest of them names it."""
    growing = (
        [owner for owner in witnesses.heap.owners if owner.verdict == "growing"] if witnesses.heap else []
    )
    held = _held(witnesses.sites) if growing else {}
    bugs: dict[int | OwnerPath, list[tuple[Owner, list[tuple[Site, int]]]]] = defaultdict(list)
    for owner in sorted(growing, key=lambda owner: -(owner.bytes_per_second or 0)):
        feeders = _feeders(held.get(owner.path, ()))
        leaders = (site.id for site, _ in feeders if not is_reused(site))
        bugs[next(leaders, owner.path)].append((owner, feeders))
    return [_claim(bug) for bug in bugs.values()]


def _part(site: Site, size: int) -> float:
    """The share that so many bytes are of all that the last scan found of a site."""
    found = site.reachability
    return size / max(found.held_bytes + found.direct_bytes + found.indirect_bytes if found else 0, 1)


def _feeders(sites: Sequence[tuple[Site, int]]) -> list[tuple[Site, int]]:
    """The largest first. One that is at rest, or mostly fills others, must have made much of it."""
    whole = sum(size for _, size in sites)
    feeders = (
        (site, size)
        for site, size in sites
        if size >= MINOR_SHARE * whole or (site.verdict != "steady" and _part(site, size) >= 1 / 2)
    )
    return sorted(feeders, key=lambda each: -each[1])


def _claim(bug: Sequence[tuple[Owner, list[tuple[Site, int]]]]) -> Claim:
    """The owners give the rate. Each one's is divided among its sites, by the bytes that it holds of them."""
    owners, first = [owner for owner, _ in bug], bug[0][0]
    rate = sum(owner.bytes_per_second or 0 for owner in owners)
    sites: dict[int, Site] = {}
    shares: dict[int, float] = defaultdict(float)  # of the finding's rate
    parts: dict[int, float] = defaultdict(float)  # of each site's own total
    for owner, feeders in bug:
        whole = sum(size for _, size in feeders) or 1
        for site, size in feeders:
            sites[site.id] = site
            parts[site.id] += _part(site, size)
            shares[site.id] += size / whole * (owner.bytes_per_second or 0) / rate
    piled, blocks = sum(owner.bytes for owner in owners), sum(owner.blocks for owner in owners)
    finding = Finding((), (), "heap", "growing", piled, blocks, rate, 0, 0)
    if sites:
        rated = (
            each._replace(verdict="growing", bytes_per_second=shares[each.id] * rate)
            for each in sites.values()
        )
        finding = finding_of(rated)._replace(
            live_bytes=round(sum(site.live_bytes * parts[site.id] for site in sites.values())),
            live_blocks=round(sum(site.live_blocks * parts[site.id] for site in sites.values())),
        )
    block_bytes = max(finding.live_bytes, 1) / max(finding.live_blocks, 1)
    is_known_container = (first.container or "").startswith("std::") or first.container in _OF_PYTHON
    is_pool = bool(sites) and block_bytes >= _POOL_BLOCK_BYTES and not is_known_container
    return Claim(
        finding._replace(
            bytes_per_second=rate,
            rate_error=math.hypot(*(owner.rate_error for owner in owners)),
            blocks_per_second=rate / block_bytes if finding.live_blocks > 1 else 0.0,
            owner=first.path,
            type=finding.type or (first.types[0].type if first.types else None),
            piled_bytes=piled - sum(owner.spare_bytes for owner in owners),
            evidence=first.evidence,
            note=MAY_BE_A_POOL if is_pool else finding.note,
        ),
        shares,
    )


def claim_unseen(witnesses: Witnesses, sites: Iterable[Site]) -> list[Claim]:
    """Findings of those of these growing sites for which no scan speaks, or is about to."""
    unseen = [
        site for site in sites if not is_seen(site, witnesses.heap) and not _awaits_a_scan(site, witnesses)
    ]
    claims = []
    for bug in witnesses.by_code(unseen):
        finding = finding_of(bug)
        if finding.kind in ON_HEAP:
            holders = (site.reachability.holder for site in finding.sites if site.reachability)
            finding = finding._replace(note=MAY_BE_A_CACHE, owner=next(filter(None, holders), None))
        claims.append(Claim(finding, {}))
    return claims


def _awaits_a_scan(site: Site, witnesses: Witnesses) -> bool:
    """A site that the last scan could have seen and did not is on a heap that scans cannot read."""
    if not witnesses.scan_is_near or site.stack.kind not in ON_HEAP:
        return False
    heap, history = witnesses.heap, witnesses.history(site.id)
    return not heap or heap.scans < 2 or not np.interp(heap.seconds - SHORTEST_SPAN / 2, *history)
