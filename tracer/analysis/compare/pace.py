"""Judges whether a leak that both runs have got better or worse.

A rate depends on the load, and a developer can rarely repeat a site's. What the bug itself decides is how
much it leaks for each call. So that is compared where the calls are known, and the rates only where they are
not.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tracer.analysis.compare.pairing import Leak
from tracer.analysis.compare.runs import IndexedRun, sites_of
from tracer.analysis.compare.signatures import Signature
from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.comparison import Change, Side
from tracer.model import Finding, Site

_SIGMAS = 3.0  # Chance exceeds this once in some hundred comparisons.
_FACTOR = 1.3  # Two runs never have quite the same load.


class _Estimate(NamedTuple):
    value: float
    error: float

    def exceeds(self, other: _Estimate) -> bool:
        noise = math.hypot(self.error, other.error)
        return self.value > _FACTOR * other.value and self.value - other.value > _SIGMAS * noise


def _change(before: _Estimate, after: _Estimate) -> Change:
    return "faster" if after.exceeds(before) else "slower" if before.exceeds(after) else "unchanged"


def leaked_part(site: Site) -> float:
    """Of what it holds. A site that loses blocks may also have many in use."""
    scan = site.reachability
    lost = scan.direct_bytes + scan.indirect_bytes if scan else 0
    return lost / (lost + scan.held_bytes) if scan and lost and site.verdict == "lost" else 1.0


def leaked_share(sites: Sequence[Site]) -> float | None:
    """Of the blocks that they allocated."""
    calls = sum(site.allocated_blocks for site in sites)
    return min(1.0, sum(site.live_blocks * leaked_part(site) for site in sites) / calls) if calls else None


def judge(
    leak: Leak, old: IndexedRun, new: IndexedRun, before: Side, after: Side
) -> tuple[Change, str | None]:
    by_rate = _change(*(_Estimate(side.rate, side.rate_error) for side in (before, after)))
    # Calls are counted only where both runs have them, so that an allocation added or removed is a change.
    heads = {
        head for head in map(Signature.head, leak.signatures) if head in old.by_head and head in new.by_head
    }
    earlier, later = _for_each_call(leak.old, heads, old), _for_each_call(leak.new, heads, new)
    if not (earlier and later):
        return by_rate, None
    by_call = _change(earlier, later)
    if by_call == by_rate:
        return by_call, None
    if by_call != "unchanged":
        return (
            by_call,
            f"Each call leaks {later.value / earlier.value:.2g} times as much; the load differs too.",
        )
    if by_rate == "slower":
        return (
            "unchanged",
            "Each call leaks as much as before. NEW made fewer calls, as under a lighter load.",
        )
    if _is_the_same_code(leak.new, new) or _load_ratio(heads, old, new) * _FACTOR * before.rate >= after.rate:
        return "unchanged", "Each call leaks as much as before. NEW made more calls, as under a heavier load."
    return "faster", "Each call leaks as much as before, but NEW calls it more often for its load."


def _for_each_call(findings: Sequence[Finding], heads: set[Signature], run: IndexedRun) -> _Estimate | None:
    """Bytes, or descriptors, that are leaked."""
    is_counted = findings[0].kind == "fd"
    sites = sites_of(findings)
    own = {site.id for site in sites}
    calls = 0
    for head in heads:  # Other calls of the same function are not the leak's, unless it has none there.
        alike = run.by_head[head]
        calls += sum(site.allocated_blocks for site in [site for site in alike if site.id in own] or alike)
    leaked = sum((site.live_blocks if is_counted else site.live_bytes) * leaked_part(site) for site in sites)
    share = leaked_share(sites)
    if not (calls and leaked and share and all(finding.sites for finding in findings)):
        return None
    # Sampling blurs the total. So does chance, where only some of the calls leak.
    sampling = math.hypot(*(site.bytes_error for site in sites)) / leaked
    chance = math.sqrt((1 - share) / (share * sum(site.allocated_blocks for site in sites)))
    return _Estimate(leaked / calls, leaked / calls * math.hypot(sampling, chance))


def _is_the_same_code(findings: Sequence[Finding], run: IndexedRun) -> bool:
    stacks = (site.stack for finding in findings for site in finding.sites)
    return all(frame.build_id in run.builds.common for stack in stacks for frame in stack.frames)


def _load_ratio(leaks_heads: set[Signature], old: IndexedRun, new: IndexedRun) -> float:
    """How much busier NEW was, by the rest of the code that both ran. 1 if there is none."""
    ratios = []
    for head in old.by_head.keys() & new.by_head.keys() - leaks_heads:
        before, after = (sum(site.allocated_blocks for site in run.by_head[head]) for run in (old, new))
        if min(before, after) >= SAMPLES_NEEDED:
            ratios.append(after * old.snapshot.seconds / (before * new.snapshot.seconds or 1))
    return statistics.median(ratios or [1.0])
