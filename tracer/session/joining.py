"""Joins the snapshots of several processes into one.

Each trace numbers its sites from zero. In the joined snapshot, a site's id has the number of its trace above
its lowest SITE_BITS bits, so that a view can ask for its history by the id alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracer.analysis.findings import suspicion
from tracer.model import SITE_BITS, Finding, Forecast, LimitName, Part, Site, Snapshot


def renumbered(snapshot: Snapshot, number: int) -> Snapshot:
    def moved(sites: Sequence[Site]) -> tuple[Site, ...]:
        return tuple(
            site._replace(id=number << SITE_BITS | site.id, pid=snapshot.target.pid) for site in sites
        )

    return snapshot._replace(
        sites=moved(snapshot.sites),
        emptied=snapshot.emptied and moved(snapshot.emptied),
        findings=[
            finding._replace(sites=moved(finding.sites), pid=snapshot.target.pid)
            for finding in snapshot.findings
        ],
        lost_earlier=tuple(
            group if group.origin is None else group._replace(origin=number << SITE_BITS | group.origin)
            for group in snapshot.lost_earlier
        ),
    )


def _in_job(finding: Finding, part: Snapshot, main: Snapshot) -> Finding:
    """Names the job, unless the header does."""
    if part.target.job in (None, main.target.job):
        return finding
    return finding._replace(note=f"{finding.note or ''} In {part.target.job}.".lstrip())


def joined(main: Snapshot, others: Sequence[Snapshot]) -> Snapshot:
    """The header is the main process's."""
    parts = [main, *others]
    spots = [spot.in_process(part.target.pid) for part in others for spot in part.blind_spots]
    findings = [_in_job(each, part, main) for part in parts for each in part.findings]
    return main._replace(
        sites=sorted((site for part in parts for site in part.sites), key=suspicion),
        findings=sorted(findings, key=suspicion),
        emptied=None if main.emptied is None else [site for part in parts for site in part.emptied or ()],
        blind_spots=(*main.blind_spots, *spots),
        lost_earlier=tuple(sorted((g for part in parts for g in part.lost_earlier), key=lambda g: -g.bytes)),
        smallest_leak=max(filter(None, (part.smallest_leak for part in parts)), default=None),
        forecasts=_soonest(parts),
    )


def part_of(snapshot: Snapshot, number: int, began: float, earlier: Sequence[Snapshot]) -> Part:
    """`earlier` are the traces that ended before it began."""
    shared = {name: value for name, value in snapshot._asdict().items() if name in Part._fields}
    before_an_exec = (each for each in earlier if each.target.pid == snapshot.target.pid)
    findings = tuple(finding for each in before_an_exec for finding in each.findings if not finding.sites)
    return Part(**shared, number=number, began=began, earlier_findings=findings)


def _soonest(parts: Sequence[Snapshot]) -> tuple[Forecast, ...]:
    """The processes share the host and, as a rule, their cgroup. Their other limits are their own."""
    soonest: dict[LimitName, Forecast] = {}
    for forecast in (forecast for part in parts for forecast in part.forecasts):
        other = soonest.get(forecast.limit)
        if other and forecast.limit in ("host", "cgroup", "memory.high"):
            forecast = Forecast(
                forecast.limit, min(forecast.room, other.room), forecast.per_second + other.per_second
            )
        if not other or forecast.seconds < other.seconds:
            soonest[forecast.limit] = forecast
    return tuple(sorted(soonest.values(), key=lambda forecast: forecast.seconds))
