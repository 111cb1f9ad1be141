"""What a snapshot allows one to say, in sentences that every view shares."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, takewhile

from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.comparison import Run
from tracer.model import LEAKING, Finding, Reachability, Site, Snapshot, Target
from tracer.text import format_bytes, format_duration, printable
from tracer.views import figures
from tracer.views.figures import HOUR, Holder, format_rate, kind_of, plural, sites_of
from tracer.views.layout import short_command, shortened
from tracer.views.names import call_chain, module_name, own_frames, without_noise

_YEAR = 365 * 86400


def as_finding(site: Site) -> Finding:
    return Finding(
        own_frames(site.stack),
        (site,),
        site.stack.kind,
        site.verdict,
        site.live_bytes,
        site.live_blocks,
        site.bytes_per_second,
        site.rate_error,
        site.blocks_per_second,
    )


def suspects(snapshot: Snapshot) -> list[Finding]:
    """The findings that keep rising, and any rising site that none of them covers."""
    found = [finding for finding in snapshot.findings if finding.verdict in LEAKING]
    covered = {site.id for finding in found for site in finding.sites}
    rising = takewhile(lambda site: site.verdict in LEAKING, snapshot.sites)
    found += [as_finding(site) for site in rising if site.id not in covered]
    return sorted(found, key=lambda finding: finding.verdict != "lost")


def headline(snapshot: Snapshot, found: list[Finding]) -> str:
    lost = [finding for finding in found if finding.verdict == "lost"]
    growing = [finding for finding in found if finding.verdict == "growing"]
    parts = [f"{plural(len(lost), 'leak')} ({_total_rate(lost)})"] if lost else []
    if growing:
        parts.append(f"{len(growing):,} growing, not proven to leak ({_total_rate(growing)})")
    if parts:
        return "; ".join(parts) + "."
    if snapshot.growth and snapshot.growth.advice:
        return "Resident memory has grown, but no traced site is seen to keep rising."
    undecided = sum(site.verdict == "undecided" for site in snapshot.sites)
    if undecided == len(snapshot.sites) and (undecided or snapshot.smallest_leak is None):
        return "No verdict yet: there is too little evidence."
    doubts = [f"{undecided:,} of {plural(len(snapshot.sites), 'site')} undecided"] if undecided else []
    if snapshot.blind_spots:
        doubts.append(plural(len(snapshot.blind_spots), "blind spot"))
    if snapshot.lost_earlier:
        doubts.append(lost_earlier(snapshot, 0)[0])
    if snapshot.suppressed and (hidden := sum(rule.sites for rule in snapshot.suppressed)):
        doubts.append(f"{plural(hidden, 'site')} suppressed")
    if doubts:
        return f"No growth found so far, but: {', '.join(doubts)}."
    if not snapshot.sites:
        return "No growth found: no recorded block is still held."
    return f"No growth found in {plural(len(snapshot.sites), 'site')}."


def _total_rate(found: list[Finding]) -> str:
    in_bytes = [finding.bytes_per_second for finding in found if finding.kind != "fd"]
    descriptors = [finding.blocks_per_second for finding in found if finding.kind == "fd"]
    parts = [format_rate(sum(in_bytes))] if in_bytes else []
    if descriptors:
        parts.append(f"{sum(descriptors) * HOUR:+,.0f} descriptors/h")
    return ", ".join(parts)


def sensitivity(snapshot: Snapshot | Run) -> str:
    if snapshot.smallest_leak is None or not snapshot.smallest_leak < float("inf"):
        return "How small a leak this run could have seen is not known."
    where = ", in what it traced" if snapshot.blind_spots else ""
    sentences = [f"This run could have seen a steady leak of {SAMPLES_NEEDED} blocks or more{where}."]
    if snapshot.smallest_leak:
        hourly = format_bytes(snapshot.smallest_leak * HOUR)
        sentences.append(f"One that shares its call site with heavy churn needed {hourly} an hour.")
    return " ".join([*sentences, "A slower one, or one in code that did not run, may remain."])


def _holds_descriptors(finding: Finding) -> bool:
    # fdopen and its like may wrap a descriptor that is already open, or none at all.
    return finding.kind == "fd" or any(
        site.stack.kind == "file" and (site.refers_to or site.stack.allocator.startswith("fopen"))
        for site in finding.sites
    )


def _within(seconds: float) -> str:
    return "more than a year" if seconds > _YEAR else f"about {format_duration(max(0, seconds))}"


def forecasts(snapshot: Snapshot, found: list[Finding]) -> list[str]:
    """When memory and descriptors run out, if the rates hold."""
    memory, sentences = snapshot.memory, []
    if memory is None:
        return []
    rate = sum(finding.bytes_per_second for finding in found)
    if rate > 0 and memory.headroom_bytes is not None:
        limit = (
            "the cgroup's limit is reached" if memory.limited_by == "cgroup" else "the host's memory runs out"
        )
        mapped = ", if the mappings are filled" if any(finding.kind == "mmap" for finding in found) else ""
        left = f"{format_bytes(memory.headroom_bytes)} left"
        sentences.append(f"At this rate {limit} in {_within(memory.headroom_bytes / rate)}{mapped} ({left}).")
    rate = sum(finding.blocks_per_second for finding in found if _holds_descriptors(finding))
    if rate > 0 and memory.descriptors is not None and memory.descriptor_limit:
        when = _within((memory.descriptor_limit - memory.descriptors) / rate)
        sentences.append(
            f"At this rate descriptors reach their limit of {memory.descriptor_limit:,} in {when} "
            f"({memory.descriptors:,} open)."
        )
    return sentences


def _has_paused(holder: Holder) -> bool:
    """The blocks of a leak that goes on are half as old, on average, as they took to pile up."""
    ages = [site.age for site in sites_of(holder) if site.age is not None]
    return bool(ages) and min(ages) * holder.bytes_per_second > 1.5 * holder.live_bytes


def meaning(holder: Holder) -> str:
    """What its verdict says, and no more."""
    if holder.verdict == "lost":
        scans = [site.reachability for site in sites_of(holder) if site.reachability]
        lost = sum(scan.direct_bytes + scan.indirect_bytes for scan in scans)
        which = "some of its blocks" if sum(scan.held_bytes for scan in scans) > lost / 4 else "its blocks"
        course = "It rose at this rate and has paused" if _has_paused(holder) else "It keeps rising"
        return f"{course}, and nothing points to {which}: a leak."
    if holder.verdict == "steady":
        return "It is not rising now."
    if holder.verdict == "undecided":
        return "There is too little evidence yet."
    if kind_of(holder) in ("fd", "mmap"):
        return "It keeps rising: a leak, or a pool that is still filling."
    if any(site.reachability and site.reachability.held_bytes for site in sites_of(holder)):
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


def _path(steps: Sequence[str]) -> str:
    """A list or a tree repeats its step."""
    runs = ((without_noise(step), len(list(run))) for step, run in groupby(steps))
    return printable(" -> ".join(step if count == 1 else f"{step} (x{count})" for step, count in runs))


def evidence(holder: Holder) -> list[str]:
    """Sentences on its frees, its reachability and what it has open."""
    sites, sentences = sites_of(holder), []
    if allocated := sum(site.allocated_blocks for site in sites):
        freed = sum(site.freed_blocks for site in sites)
        verb = "freed" if kind_of(holder) == "heap" else "released"
        sentences.append(f"{f'{freed:,}' if freed else 'None'} of {allocated:,} {verb}.")
    if scans := [site.reachability for site in sites if site.reachability]:
        sentences.append(f"At the last scan: {scan_result(scans)}.")
        path = max(scans, key=lambda scan: (bool(scan.holder), scan.held_bytes)).holder
        if path and holder.verdict != "lost":  # a leak's newest block is often still on a stack
            sentences.append(f"Held by: {_path(path)}.")
        if types := list(dict.fromkeys(scan.type for scan in scans if scan.type)):
            sentences.append(f"Type: {printable(', '.join(types[:3]))}.")
    opened: Counter[str] = Counter()
    for site in sites:
        opened.update(dict(site.refers_to))
    if opened:
        listed = ", ".join(f"{printable(name)} ({count:,})" for name, count in opened.most_common(3))
        sentences.append(f"Open on: {listed}{f' and {len(opened) - 3:,} more' if len(opened) > 3 else ''}.")
    if pids := sorted({site.pid for site in sites if site.pid is not None}):
        sentences.append(f"In pid {', '.join(map(str, pids[:5]))}{' and others' if len(pids) > 5 else ''}.")
    return sentences


def suppressions(snapshot: Snapshot | Run) -> list[str]:
    return [
        f"{printable(rule.rule)}: {plural(rule.sites, 'site')}, "
        f"{format_bytes(rule.live_bytes)} in {plural(rule.live_blocks, 'block')}"
        for rule in snapshot.suppressed
    ]


def growth_by_module(snapshot: Snapshot, most: int) -> list[str]:
    by_module = snapshot.growth.by_module[:most] if snapshot.growth else ()
    return [f"{format_rate(rate):>12}  {module_name(path)}" for path, rate in by_module]


def build_ids(found: list[Finding]) -> list[str]:
    """Of the modules on these findings' stacks."""
    frames = (frame for finding in found for site in finding.sites[:8] for frame in site.stack.frames)
    pairs = dict.fromkeys(
        (frame.build_id, frame.module) for frame in frames if frame.build_id and frame.module
    )
    return [printable(f"{build_id}  {module}") for build_id, module in pairs]


def account(finding: Finding) -> str:
    stacks = f", from {len(finding.sites):,} stacks" if len(finding.sites) > 1 else ""
    return " ".join([f"Holds {figures.held_by(finding)}{stacks}.", meaning(finding), *evidence(finding)])


def outlook(snapshot: Snapshot, found: list[Finding]) -> list[str]:
    """What follows the headline."""
    sentences = forecasts(snapshot, found)
    if not found:
        sentences.append(sensitivity(snapshot))
        scans = (site.reachability for site in snapshot.sites)
        if lost := sum(scan.direct_bytes + scan.indirect_bytes for scan in scans if scan):
            sentences.append(
                f"The scan found {format_bytes(lost)} lost at sites that are not seen to keep rising."
            )
    elif snapshot.scanned is None and any(finding.kind in ("heap", "file") for finding in found):
        sentences.append(
            "Reachability was not checked: --scan tells a leak from a cache that is still filling."
        )
    if snapshot.growth and snapshot.growth.advice:
        sentences.append(printable(snapshot.growth.advice))
    return sentences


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
        if group.origin in stacks:
            line = f"{line.rstrip()}, likely from {call_chain(own_frames(stacks[group.origin]), 0)}"
        lines.append(line.rstrip())
    if groups[most:]:
        lines.append(f"and {plural(len(groups) - most, 'smaller group')}")
    return f"{format_bytes(sum(group.bytes for group in groups))} lost before the attach, or untraced", lines


def command_of(target: Target) -> str:
    return shortened(short_command(target.command), 60)


def title(snapshot: Snapshot) -> str:
    target = snapshot.target
    host = f" on {target.host}" if target.host else ""
    how = f"{format_duration(snapshot.seconds)} with the {snapshot.engine} engine"
    return printable(f"{command_of(target)} (pid {target.pid}{host}), {how}")


def state(snapshot: Snapshot) -> list[str]:
    return [
        *([figures.describe_memory(snapshot.memory)] if snapshot.memory else []),
        *([figures.describe_growth(snapshot.growth)] if snapshot.growth else []),
        *([figures.describe_cost(snapshot.cost)] if snapshot.cost else []),
    ]


def run_facts(snapshot: Snapshot) -> list[str]:
    started = time.strftime("started %Y-%m-%d %H:%M:%S UTC", time.gmtime(snapshot.started))
    ended = f"; ended: {snapshot.ended}" if snapshot.ended else "; had not ended"
    versions = ", ".join(" ".join(pair) for pair in snapshot.target.versions)
    return [printable(fact) for fact in (started + ended, *state(snapshot), versions) if fact]
