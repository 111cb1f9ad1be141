"""What a scan found lost beside the findings: one-offs, and blocks from before the attach."""

from __future__ import annotations

from collections.abc import Sequence

from tracer.model import Finding, Site, Snapshot
from tracer.text import format_bytes, printable
from tracer.views.figures import plural
from tracer.views.names import call_chain, own_frames

_NAME_WIDTH = 50  # what a line of 80 columns has left beside the figures


def _lost(site: Site) -> tuple[int, int]:
    """Bytes and blocks."""
    scan = site.reachability
    return (scan.direct_bytes + scan.indirect_bytes, scan.lost_blocks) if scan else (0, 0)


def lost_once(snapshot: Snapshot, found: list[Finding]) -> list[Site]:
    """The sites that have lost blocks, but are part of nothing that keeps rising. The largest first."""
    if snapshot.scanned is None:
        return []
    covered = {site.id for finding in found for site in finding.sites}
    sites = (site for site in snapshot.sites if any(_lost(site)) and site.id not in covered)
    return sorted(sites, key=_lost, reverse=True)


def one_offs(sites: Sequence[Site], most: int) -> tuple[str, list[str]]:
    """A heading, and the first of them."""
    lines = []
    for site in sites[:most]:
        (size, blocks), name = _lost(site), call_chain(own_frames(site.stack), _NAME_WIDTH)
        lines.append(f"{format_bytes(size)} in {plural(blocks, 'block')}: {name}")
    if sites[most:]:
        lines.append(f"and {plural(len(sites) - most, 'smaller site')}")
    total = format_bytes(sum(_lost(site)[0] for site in sites))
    return f"{total} lost at sites not seen to keep rising", lines


def lost_earlier(snapshot: Snapshot, most: int) -> tuple[str, list[str]]:
    """A heading, and the largest groups."""
    groups = snapshot.lost_earlier
    origins = {group.origin for group in groups[:most]} - {None}
    stacks = {site.id: site.stack for site in snapshot.sites if site.id in origins} if origins else {}
    lines = []
    for group in groups[:most]:
        line = (
            f"{format_bytes(group.bytes)}: {group.blocks:,} x {group.size:,} B {printable(group.type or '')}"
        )
        if group.probable_blocks:
            some = "" if group.probable_blocks == group.blocks else f"{group.probable_blocks:,} of them "
            line = f"{line.rstrip()}, {some}only probably lost"
        if group.origin in stacks:
            line = f"{line.rstrip()}, likely from {call_chain(own_frames(stacks[group.origin]), 0)}"
        lines.append(line.rstrip())
    if groups[most:]:
        lines.append(f"and {plural(len(groups) - most, 'smaller group')}")
    total = format_bytes(sum(group.bytes for group in groups))
    probable = sum(group.probable_blocks * group.size for group in groups)
    doubt = f" ({format_bytes(probable)} only probably)" if probable else ""
    if snapshot.checked_processes is not None:
        return f"{total} of Python objects lost{doubt}", lines
    losses = snapshot.heap.losses if snapshot.heap else ()
    is_steady = losses and all(loss.verdict == "steady" for loss in losses)
    return (
        f"{total} lost before the attach, or untraced{doubt}{', and not growing' if is_steady else ''}",
        lines,
    )
