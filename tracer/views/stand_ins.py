"""Gives the findings that have no site a place in the formats that know only stacks."""

from __future__ import annotations

from tracer.model import Finding, Frame, Reachability, Site, Snapshot, Stack
from tracer.views.names import finding_name


def with_stand_ins(snapshot: Snapshot) -> Snapshot:
    """Each such finding gets a site of one frame, which is its name in brackets and cannot pass for code."""
    if all(finding.sites for finding in snapshot.findings):
        return snapshot
    findings, added = list(snapshot.findings), []
    for index, finding in enumerate(findings):
        if not finding.sites:
            added.append(site := _stand_in(finding, -1 - index, snapshot.seconds))
            findings[index] = finding._replace(sites=(site,))
    return snapshot._replace(sites=[*added, *snapshot.sites], findings=findings)


def _stand_in(finding: Finding, number: int, seconds: float) -> Site:
    # Real sites hold only what came after the attach, so this one must not count what is older.
    size = max(1, min(finding.live_bytes, round(finding.bytes_per_second * seconds)))
    blocks = max(1, round(finding.live_blocks * size / max(finding.live_bytes, 1)))
    scan = None
    if finding.verdict == "lost":
        scan = Reachability(size, 0, blocks, 0)
    elif finding.owner:
        scan = Reachability(0, 0, 0, size, finding.owner)
    fate = "lost " if finding.verdict == "lost" else "held by " if finding.owner else ""
    name = f"[{fate}{finding_name(finding)}]"
    return Site(
        number,
        Stack(finding.kind, "[no stack]", (Frame(name, None, None),), complete=True),
        size,
        blocks,
        verdict=finding.verdict,
        bytes_per_second=finding.bytes_per_second,
        rate_error=finding.rate_error,
        reachability=scan,
    )
