"""What a snapshot allows one to say, in sentences that every view shares."""

from __future__ import annotations

import time
from itertools import takewhile

from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.comparison import Run
from tracer.model import LEAKING, Finding, Site, Snapshot, Target
from tracer.text import format_bytes, format_duration, printable
from tracer.views import figures
from tracer.views.figures import HOUR, format_rate, plural
from tracer.views.filters import describe_filters
from tracer.views.layout import short_command, shortened
from tracer.views.losses import lost_earlier, lost_once, one_offs
from tracer.views.names import module_name, own_frames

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
    if snapshot.checked_processes is not None:
        return _clean_check(snapshot, snapshot.checked_processes)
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
    if once := lost_once(snapshot, found):
        doubts.append(one_offs(once, 0)[0])
    if snapshot.suppressed and (hidden := sum(rule.sites for rule in snapshot.suppressed)):
        doubts.append(f"{plural(hidden, 'site')} suppressed")
    if doubts:
        return f"No growth found so far, but: {', '.join(doubts)}."
    if not snapshot.sites:
        return "No growth found: no recorded block is still held."
    return f"No growth found in {plural(len(snapshot.sites), 'site')}."


def _clean_check(snapshot: Snapshot, count: int) -> str:
    checked = "the 1 process that was" if count == 1 else f"the {count:,} processes that were"
    doubts = [plural(len(snapshot.blind_spots), "blind spot")] if snapshot.blind_spots else []
    if hidden := sum(rule.sites for rule in snapshot.suppressed):
        doubts.append(f"{plural(hidden, 'site')} suppressed")
    return f"No leak in {checked} checked{', but: ' if doubts else ''}{', '.join(doubts)}."


def _total_rate(found: list[Finding]) -> str:
    once = sum(figures.lost_bytes_of(finding) for finding in found if figures.has_no_rate(finding))
    found = [finding for finding in found if not (once and figures.has_no_rate(finding))]
    in_bytes = [finding.bytes_per_second for finding in found if finding.kind != "fd"]
    descriptors = [finding.blocks_per_second for finding in found if finding.kind == "fd"]
    parts = [format_rate(sum(in_bytes))] if in_bytes else []
    if descriptors:
        parts.append(f"{sum(descriptors) * HOUR:+,.0f} descriptors/h")
    return ", ".join([*parts, f"{format_bytes(once)} lost"] if once else parts)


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
        site.refers_to or (site.stack.kind == "file" and site.stack.allocator.startswith("fopen"))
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


def outlook(snapshot: Snapshot, found: list[Finding]) -> list[str]:
    """What follows the headline."""
    sentences = forecasts(snapshot, found)
    if snapshot.checked_processes is not None:
        return sentences
    if not found:
        sentences.append(sensitivity(snapshot))
    elif snapshot.scanned is None and any(finding.kind in ("heap", "file") for finding in found):
        sentences.append(
            "Reachability was not checked: --scan tells a leak from a cache that is still filling."
        )
    if snapshot.growth and snapshot.growth.advice:
        sentences.append(printable(snapshot.growth.advice))
    return sentences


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
    return [
        printable(fact)
        for fact in (started + ended, *describe_filters(snapshot.filters), *state(snapshot), versions)
        if fact
    ]
