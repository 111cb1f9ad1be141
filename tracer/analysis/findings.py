"""Makes findings of leaking sites, and ranks them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from tracer.analysis.families import place
from tracer.analysis.grouping import REACH, function_of, label_stacks, some_of, survey
from tracer.model import LEAKING, Finding, Frame, Site, Snapshot, Stack
from tracer.symbols.runtimes import in_runtime

DESCRIPTOR_BYTES = 4096
_MOST_OF_THE_RATE = 0.9


def group(sites: Iterable[Site], context: Sequence[Stack] = ()) -> list[Finding]:
    """The findings among `sites`, the most suspicious first. `context` is the program's other stacks."""
    every = list(sites)
    if not (leaking := [site for site in every if site.verdict in LEAKING]):
        return []
    stacks = [site.stack for site in leaking]
    parts: dict[Hashable, list[Site]] = defaultdict(list)
    for site, label in zip(leaking, label_stacks(stacks, survey(context or [site.stack for site in every]))):
        parts[label, site.pid].append(site)
    return sorted(map(finding_of, parts.values()), key=suspicion)


def suspicion(item: Site | Finding) -> tuple[int, float, int]:
    """A sort key. A descriptor counts as a page: there are few to run out of."""
    kind = item.kind if isinstance(item, Finding) else item.stack.kind
    rate = item.blocks_per_second * DESCRIPTOR_BYTES if kind == "fd" else item.bytes_per_second
    rank = LEAKING.index(item.verdict) if item.verdict in LEAKING else len(LEAKING)
    return rank, -rate if item.verdict in LEAKING else 0, -item.live_bytes


def finding_of(sites: Iterable[Site]) -> Finding:
    ranked = tuple(sorted(sites, key=suspicion))
    return Finding(
        frames=_shared_frames(ranked),
        sites=ranked,
        kind=ranked[0].stack.kind,
        verdict=ranked[0].verdict,
        live_bytes=sum(site.live_bytes for site in ranked),
        live_blocks=sum(site.live_blocks for site in ranked),
        bytes_per_second=sum(site.bytes_per_second for site in ranked),
        rate_error=combined_error(ranked),
        blocks_per_second=sum(site.blocks_per_second for site in ranked),
    )


def rates_by_module(sites: Iterable[Site]) -> tuple[tuple[str, float], ...]:
    """Bytes a second of what keeps rising, by the module or the Python file of each site's own function."""
    rates: dict[str, float] = defaultdict(float)
    for site in sites:
        if site.verdict in LEAKING and site.bytes_per_second:
            own = site.stack.frames[site.stack.lead :]
            rates[(own[0].module or own[0].file if own else None) or "[unknown]"] += site.bytes_per_second
    return tuple(sorted(rates.items(), key=lambda item: -item[1]))


def with_sites(snapshot: Snapshot, sites: Sequence[Site]) -> Snapshot:
    """The snapshot with only these of its sites, which may have been named anew."""
    by_id = {site.id: site for site in sites}
    findings = []
    for found in snapshot.findings:
        if members := tuple(by_id[site.id] for site in found.sites if site.id in by_id):
            findings.append(found if members == found.sites else finding_of(members))
    return snapshot._replace(
        sites=sites,
        findings=sorted(findings, key=suspicion),
        growth=snapshot.growth and snapshot.growth._replace(by_module=rates_by_module(sites)),
    )


def combined_error(sites: Iterable[Site]) -> float:
    """One call leaks at several places at once, but reaches each place by only one of its routes."""
    variances: dict[Hashable, float] = defaultdict(float)
    for site in sites:
        frames, lead = site.stack.frames, site.stack.lead
        variances[place(frames[lead]) if lead < len(frames) else None] += site.rate_error**2
    return sum(map(math.sqrt, variances.values()))


def _shared_frames(sites: Sequence[Site]) -> tuple[Frame, ...]:
    """The first stack's innermost run of frames that the others share, led by the program's own."""
    frames = sites[0].stack.frames[sites[0].stack.lead :]
    some = [(set(map(function_of, site.stack.frames)), -suspicion(site)[1]) for site in some_of(sites)]
    whole = sum(rate for _, rate in some)
    apart = [[rate for functions, rate in some if function_of(frame) not in functions] for frame in frames]
    by_all = [not rates for rates in apart]
    by_most = [sum(rates) <= (1 - _MOST_OF_THE_RATE) * whole for rates in apart]
    # Stacks that were joined through others may all meet only in the event loop. Then most must do.
    for shared, reach in ((by_all, REACH), (by_most, REACH), (by_all, len(frames))):
        for start, frame in enumerate(frames[:reach]):
            if shared[start] and not in_runtime(frame):
                return frames[start : [*shared, False].index(False, start)]
    return frames
