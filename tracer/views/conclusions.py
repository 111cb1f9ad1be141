"""What a snapshot allows one to say, in sentences that every view shares."""

from __future__ import annotations

import re
import time
from itertools import takewhile

from tracer.analysis.forecast import expected
from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.blind_spots import Cause, scan
from tracer.comparison import Run
from tracer.model import LEAKING, ON_HEAP, UNPLACED, Finding, Forecast, LimitName, Site, Snapshot, Target
from tracer.owner_paths import as_written
from tracer.text import format_bytes, format_duration, printable
from tracer.views import figures
from tracer.views.figures import HOUR, format_rate, plural
from tracer.views.filters import describe_filters
from tracer.views.layout import COMMAND_WIDTH, in_job, short_command, shortened
from tracer.views.losses import lost_earlier, lost_once, one_offs
from tracer.views.names import module_name, own_frames

# A rate says little about a time that is more than this many times as long as it was measured for. From a
# minute, that is a day and a half.
_FARTHEST_FORECAST = 2000
_MINOR_SHARE = 0.1  # of the measured growth: a smaller row of the account stays out of the headline
_LARGE_BYTES = 1 << 20  # while this much is undecided, there is no saying that nothing grows
_STACKS_WITH_BUILD_IDS = 8  # of a finding: as many as the HTML report shows
_SCAN_CODES = {cause.code for cause in vars(scan).values() if isinstance(cause, Cause)}
_REACHING: dict[LimitName, str] = {
    "host": "the host's memory runs out",
    "cgroup": "the cgroup's limit is reached",
    "memory.high": "the cgroup's memory.high is reached, and the kernel slows it down,",
    "address space": "its limit on address space (ulimit -v) is reached",
    "data": "its limit on data (ulimit -d) is reached",
    "mappings": "its mappings reach vm.max_map_count",
}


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
    return found


def headline(snapshot: Snapshot, found: list[Finding]) -> str:
    """The result in one sentence.

    It starts from the measured growth, and names the largest part of that first. With nothing found, it says
    so only as firmly as the evidence allows, and lists whatever could have hidden a leak.
    """
    growth, parts = snapshot.growth, _parts(snapshot, found)
    if growth and growth.verdict == "growing" and growth.bytes_per_second:
        opening = "Memory grows" if found else "No leak or hoard is found so far, but memory grows"
        return f"{opening} at {format_rate(growth.bytes_per_second)}{': ' if parts else ''}{parts}."
    if found:
        return f"{parts[0].upper()}{parts[1:]}."
    if snapshot.checked_processes is not None:
        return _clean_check(snapshot, snapshot.checked_processes)
    if growth and growth.advice:
        return "Resident memory has grown, but no traced site is seen to keep rising."
    if doubt := _large_doubt(snapshot):
        return f"No verdict yet: {doubt}."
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


def _parts(snapshot: Snapshot, found: list[Finding]) -> str:
    """The leaks, the hoards and the large rows of the account of growth, the fastest first."""
    lost = [finding for finding in found if finding.verdict == "lost"]
    growing = [finding for finding in found if finding.verdict == "growing" and not finding.is_unexplained]
    named = ((lost, plural(len(lost), "leak")), (growing, f"{len(growing):,} growing, not proven to leak"))
    parts = [
        (sum(finding.bytes_per_second for finding in some), f"{words} ({_total_rate(some)})")
        for some, words in named
        if some
    ]
    growth = snapshot.growth
    rows = dict(growth.account) if growth and growth.verdict == "growing" else {}
    if unexplained := [finding.bytes_per_second for finding in found if finding.is_unexplained]:
        rows["unexplained"] = sum(unexplained)
    least = _MINOR_SHARE * ((growth and growth.bytes_per_second) or 0)
    parts += [
        (rate, f"{what} ({format_rate(rate)})")
        for what, rate in rows.items()
        if what != "findings" and (rate > least or (what == "unexplained" and unexplained))
    ]
    # Without what they take from free space or never touch, the findings would exceed the whole.
    taken = -sum(rate for rate in rows.values() if rate < 0)
    if taken > max(least, _MINOR_SHARE * rows.get("findings", 0)):
        parts.append((-taken, f"less {format_rate(taken).lstrip('+')} that is untouched or was free space"))
    return "; ".join(words for _, words in sorted(parts, key=lambda part: -part[0]))


def _large_doubt(snapshot: Snapshot) -> str | None:
    """What forbids saying that nothing grows."""
    heap = snapshot.heap if snapshot.heap and snapshot.heap.scans > 1 else None
    hides = any(rule.sites for rule in snapshot.suppressed)  # then rising losses may be the known ones
    if heap and not hides:
        rising = [loss.evidence for loss in heap.losses if loss.evidence and loss.verdict != "steady"]
        if sum(each.rises for each in rising) > 1 and (gain := sum(each.gain for each in rising)) > 0:
            return f"scans have seen {format_bytes(gain)} more being lost"
    for owner in heap.owners if heap else ():
        gain = owner.evidence.gain if owner.evidence and owner.path != UNPLACED else 0
        if owner.verdict == "undecided" and gain >= _LARGE_BYTES:
            return (
                f"{printable(as_written(owner.path)[0])} has gained {format_bytes(gain)}, and may be growing"
            )
    for site in takewhile(
        lambda site: site.verdict in LEAKING or site.live_bytes >= _LARGE_BYTES, snapshot.sites
    ):
        if site.verdict == "undecided" and not (heap and site.reachability):
            return f"a site has gained {format_bytes(site.live_bytes)}, and may be growing"
    if snapshot.growth and snapshot.growth.verdict == "undecided" and snapshot.growth.evidence:
        gain = snapshot.growth.evidence.gain
        return (
            f"memory has risen by {format_bytes(gain)}, and may be growing" if gain >= _LARGE_BYTES else None
        )
    return None


def _total_rate(found: list[Finding]) -> str:
    once = sum(figures.lost_bytes_of(finding) for finding in found if figures.has_no_rate(finding))
    found = [finding for finding in found if not (once and figures.has_no_rate(finding))]
    in_bytes = [finding.bytes_per_second for finding in found if finding.kind != "fd"]
    descriptors = [finding.blocks_per_second for finding in found if finding.kind == "fd"]
    parts = [format_rate(sum(in_bytes))] if in_bytes else []
    if descriptors:
        parts.append(f"{sum(descriptors) * HOUR:+,.0f} descriptors/h")
    return ", ".join([*parts, f"{format_bytes(once)} lost"] if once else parts)


def _has_scan_blind_spot(snapshot: Snapshot | Run) -> bool:
    return any(spot.code in _SCAN_CODES for spot in snapshot.blind_spots)


def sensitivity(snapshot: Snapshot | Run) -> str:
    if snapshot.smallest_leak is None or not snapshot.smallest_leak < float("inf"):
        return "How small a leak this run could have seen is not known."
    where = ", in what it traced" if snapshot.blind_spots else ""
    sentences = [f"This run could have seen a steady leak of {SAMPLES_NEEDED} blocks or more{where}."]
    if snapshot.smallest_leak:
        hourly = format_bytes(snapshot.smallest_leak * HOUR)
        is_scanned = snapshot.heap and snapshot.heap.scans > 1  # scans count every lost block
        if is_scanned and not _has_scan_blind_spot(snapshot):
            sentences.append(
                f"Amid its churn, a hoard was sure to show only from {hourly} an hour. Scans often do better."
            )
        else:
            sentences.append(f"One amid this program's heavy churn needed {hourly} an hour.")
    return " ".join([*sentences, "A slower one, or one in code that did not run, may remain."])


def forecasts(snapshot: Snapshot, found: list[Finding]) -> list[str]:
    """When the first limit is reached, if the rates hold. Descriptors get a sentence of their own."""
    grows = snapshot.growth and snapshot.growth.verdict == "growing"
    # A collector that only fills its own space will stop when that is full.
    if not found and (not grows or (snapshot.memory and snapshot.memory.has_collector)):
        return []
    near = [
        each
        for each in expected(snapshot._replace(findings=found))
        if each.seconds <= _FARTHEST_FORECAST * snapshot.seconds
    ]
    of_memory = [each for each in near if each.limit != "descriptors"]
    told = (each for each in near if each.limit == "descriptors" or each is of_memory[0])
    return [_forecast(each, snapshot) for each in told]


def _forecast(forecast: Forecast, snapshot: Snapshot) -> str:
    when, memory = f"in about {format_duration(forecast.seconds)}", snapshot.memory
    if forecast.limit == "descriptors":
        limit = f" of {memory.descriptor_limit:,}" if memory and memory.descriptor_limit else ""
        return f"At this rate descriptors reach their limit{limit} {when} ({forecast.room:,} left)."
    left = f"{forecast.room:,}" if forecast.limit == "mappings" else format_bytes(forecast.room)
    return f"At this rate {_REACHING[forecast.limit]} {when} ({left} left)."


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
    frames = (
        frame
        for finding in found
        for site in finding.sites[:_STACKS_WITH_BUILD_IDS]
        for frame in site.stack.frames
    )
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
    elif snapshot.scanned is None and any(finding.kind in ON_HEAP for finding in found):
        has_failed = _has_scan_blind_spot(snapshot)
        remedy = (
            "the blind spots say why" if has_failed else "--scan tells a leak from a cache that is filling"
        )
        sentences.append(f"Reachability was not checked: {remedy}.")
    if snapshot.growth and snapshot.growth.advice:
        sentences.append(printable(snapshot.growth.advice))
    return sentences


def command_of(target: Target) -> str:
    command = short_command(target.command)
    if len(command) > COMMAND_WIDTH:  # a script's name says more than its folder
        command = re.sub(r" /\S+/", " .../", command)
    return shortened(command, COMMAND_WIDTH)


def title(snapshot: Snapshot) -> str:
    target = snapshot.target
    host = f" on {target.host}" if target.host else ""
    how = f"{format_duration(snapshot.seconds)} with the {snapshot.engine} engine"
    return printable(f"{command_of(target)} (pid {target.pid}{host}{in_job(target.job)}), {how}")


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
