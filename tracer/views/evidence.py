"""What is known of one site or finding, in sentences that every view shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tracer.analysis.evidence import sentence
from tracer.analysis.objects import without_bystanders
from tracer.model import Evidence, Finding, Reachability, Site
from tracer.text import format_bytes, printable
from tracer.views import figures
from tracer.views.figures import Holder, kind_of, sites_of
from tracer.views.names import is_named_by_owner, owner_name, type_name

_MOST_TYPES, _MOST_FILES, _MOST_PIDS = 3, 3, 5  # in one sentence
# Times the time that its blocks took to pile up: three times the age of a leak that goes on.
_PAUSED_AGE = 1.5
_NOTABLE_HELD_SHARE = 0.25  # of what is lost; a leak's newest blocks are often still held
_MUCH_MORE = 1.25  # a smaller difference may be only that between usable sizes and those asked for


def _course(holder: Holder) -> str:
    """The blocks of a leak that goes on are half as old, on average, as they took to pile up."""
    ages = [site.age for site in sites_of(holder) if site.age is not None]
    if not ages or min(ages) * holder.bytes_per_second <= _PAUSED_AGE * holder.live_bytes:
        return "It keeps rising"
    if holder.evidence and holder.evidence.witness == "scans":  # it may be the sampling that has paused
        return "It has risen at this rate"
    return "It rose at this rate and has paused"


def meaning(holder: Holder) -> str:
    """What its verdict says, and no more."""
    if figures.is_unexplained(holder):
        return "The process keeps growing by this much beyond all that the trace and the scans account for."
    if holder.verdict == "lost":
        scans = [site.reachability for site in sites_of(holder) if site.reachability]
        lost = sum(scan.direct_bytes + scan.indirect_bytes for scan in scans)
        held = sum(scan.held_bytes for scan in scans)
        which = "some of its blocks" if held > _NOTABLE_HELD_SHARE * lost else "its blocks"
        if figures.has_no_rate(holder):
            return f"Nothing points to {which}: a leak."
        return f"{_course(holder)}, and nothing points to {which}: a leak."
    if holder.verdict == "steady":
        # Its total counts from the attach, and so rises until its first blocks are old enough to be freed.
        if (
            isinstance(holder, Site)
            and not holder.evidence
            and holder.reachability
            and holder.reachability.owners
        ):
            return "Its owner is not growing, when the blocks from before the attach are counted too."
        return "It is not rising now."
    if holder.verdict == "undecided":
        return "There is too little evidence yet."
    if kind_of(holder) in ("fd", "mmap"):
        return "It keeps rising: a leak, or a pool that is still filling."
    is_owned = isinstance(holder, Finding) and holder.owner
    if is_owned or any(site.reachability and site.reachability.held_bytes for site in sites_of(holder)):
        return "It keeps rising but is still referenced: a cache that is filling, or a hoard."
    return "It keeps rising; no scan has shown whether anything points to its blocks."


def scan_result(scans: Sequence[Reachability]) -> str:
    """Such as `15.8 MB lost (12.3 MB of it indirectly), 28.7 kB referenced`."""
    direct, indirect = sum(scan.direct_bytes for scan in scans), sum(scan.indirect_bytes for scan in scans)
    held = sum(scan.held_bytes for scan in scans)
    words = f"{format_bytes(direct + indirect) if direct + indirect else 'nothing'} lost"
    if indirect:
        words += f" ({format_bytes(indirect) if direct else 'all'} of it indirectly)"
    return f"{words}, {format_bytes(held) if held else 'nothing'} referenced"


def how_lost(site: Site) -> str:
    """Tells the stacks of one leak apart: freeing what is lost directly frees the rest."""
    scan = site.reachability
    if not scan or not scan.direct_bytes + scan.indirect_bytes:
        return ""
    return "lost directly" if scan.direct_bytes >= scan.indirect_bytes else "lost indirectly"


def in_order_of_fixing(sites: Sequence[Site]) -> list[Site]:
    """What hangs from a lost block is often larger than that block, but is not where the mistake is."""
    believed = {site.id for site in without_bystanders(sites)}
    return sorted(sites, key=lambda site: (site.id not in believed, how_lost(site) != "lost directly"))


def _blocks_and_owner(holder: Holder) -> list[str]:
    """What the blocks are, and who holds them. A finding knows better than its sites."""
    finding = holder if isinstance(holder, Finding) else None
    scans = [site.reachability for site in sites_of(holder) if site.reachability]
    sentences = []
    most_held = max(scans, key=lambda scan: (bool(scan.holder), scan.held_bytes), default=None)
    path = (finding and finding.owner) or (most_held and most_held.holder)
    # A leak's newest block is often still on a stack, which says nothing.
    if path and holder.verdict != "lost" and not (finding and is_named_by_owner(finding)):
        sentences.append(f"Held by: {owner_name(path)}.")
    types = filter(None, (finding and finding.type, *(scan.type for scan in scans)))
    if names := list(dict.fromkeys(map(type_name, types))):
        sentences.append(f"Type: {', '.join(names[:_MOST_TYPES])}.")
    if finding and finding.sizes:
        sentences.append(f"Usable size of its blocks: {', '.join(f'{size:,} B' for size in finding.sizes)}.")
    return sentences


def _has_judged_parts(holder: Holder, evidence: Evidence) -> bool:
    """The trace judges each stack by itself, and the scans each size of lost block."""
    if evidence.witness == "scans":
        return isinstance(holder, Finding) and holder.verdict == "lost" and len(holder.sizes) > 1
    return evidence.witness == "trace" and len(sites_of(holder)) > 1


def grounds(holder: Holder) -> list[str]:
    """What its verdict rests on, and what qualifies it."""
    sentences = []
    if evidence := holder.evidence:
        sentences.append(sentence(evidence, kind_of(holder) == "fd", _has_judged_parts(holder, evidence)))
    return sentences + ([printable(holder.note)] if isinstance(holder, Finding) and holder.note else [])


def facts(holder: Holder) -> list[str]:
    """Sentences on its frees, its reachability and what it has open."""
    sites, sentences = sites_of(holder), []
    if allocated := sum(site.allocated_blocks for site in sites):
        freed = sum(site.freed_blocks for site in sites)
        verb = "freed" if kind_of(holder) in ("heap", "object") else "released"
        sentences.append(f"{f'{freed:,}' if freed else 'None'} of {allocated:,} {verb}.")
    if scans := [site.reachability for site in sites if site.reachability]:
        sentences.append(f"At the last scan: {scan_result(scans)}.")
    sentences += _blocks_and_owner(holder)
    opened: Counter[str] = Counter()
    for site in sites:
        opened.update(dict(site.refers_to))
    if opened:
        listed = ", ".join(
            f"{printable(name)} ({count:,})" for name, count in opened.most_common(_MOST_FILES)
        )
        more = f" and {len(opened) - _MOST_FILES:,} more" if len(opened) > _MOST_FILES else ""
        sentences.append(f"Open on: {listed}{more}.")
    if pids := sorted({each.pid for each in (holder, *sites) if each.pid is not None}):
        others = " and others" if len(pids) > _MOST_PIDS else ""
        sentences.append(f"In pid {', '.join(map(str, pids[:_MOST_PIDS]))}{others}.")
    return sentences


def piled(holder: Holder) -> list[str]:
    """Sites count from the attach, but scans count blocks of every age."""
    if not isinstance(holder, Finding) or holder.is_unexplained:
        return []
    if not holder.sites:
        return ["That counts blocks of every age. No traced stack is known to make them."]
    if not holder.piled_bytes or holder.piled_bytes <= _MUCH_MORE * holder.live_bytes:
        return []
    whole = format_bytes(holder.piled_bytes)
    older = f"{whole} of such blocks is lost" if holder.verdict == "lost" else f"its owner holds {whole}"
    return [f"With what is older than the attach, {older}."]


def account(finding: Finding) -> str:
    stacks = f", from {len(finding.sites):,} stacks" if len(finding.sites) > 1 else ""
    amount = f"{'Has come to' if finding.is_unexplained else 'Holds'} {figures.held_by(finding)}{stacks}."
    return " ".join([amount, *piled(finding), meaning(finding), *facts(finding), *grounds(finding)])
