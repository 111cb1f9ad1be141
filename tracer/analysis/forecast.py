"""Says when each limit is reached, from the rate of what really counts toward it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tracer.analysis.account import Counts, Measured
from tracer.model import ON_HEAP, Finding, Forecast, LimitName, Memory, Snapshot

_PAGE = 4096  # the target's, which a recording may have brought from another machine
_COUNTS: dict[LimitName, str] = {
    "host": "own_bytes",
    "cgroup": "own_bytes",
    "memory.high": "own_bytes",
    "address space": "virtual_bytes",
    "data": "data_bytes",
    "mappings": "mappings",
    "descriptors": "descriptors",
}


def forecasts(memory: Memory, measured: Measured | None, findings: Sequence[Finding]) -> tuple[Forecast, ...]:
    """The soonest first. A count that is seen to rise gives its own rate."""
    seen = measured.rising if measured else Counts(0, 0, 0, 0, 0)
    return forecasts_at(memory, Counts._make(rate or least for rate, least in zip(seen, _at_least(findings))))


def forecasts_at(memory: Memory, rates: Counts) -> tuple[Forecast, ...]:
    made = (Forecast(limit, max(room, 0), getattr(rates, _COUNTS[limit])) for limit, room in _rooms(memory))
    return tuple(sorted((each for each in made if each.per_second > 0), key=lambda each: each.seconds))


def expected(snapshot: Snapshot) -> tuple[Forecast, ...]:
    """Its forecasts. A recording of format 1 has none, nor a measured rate, so its findings must do."""
    if snapshot.forecasts or not snapshot.memory or snapshot.memory.rooms:
        return snapshot.forecasts
    return forecasts(snapshot.memory, None, snapshot.findings)


def _rooms(memory: Memory) -> list[tuple[LimitName, int]]:
    rooms = dict(memory.rooms)
    if memory.limited_by and memory.headroom_bytes is not None:
        rooms.setdefault(memory.limited_by, memory.headroom_bytes)
    if memory.descriptors is not None and memory.descriptor_limit:
        rooms["descriptors"] = memory.descriptor_limit - memory.descriptors
    return list(rooms.items())


def _at_least(findings: Sequence[Finding]) -> Counts:
    """What the findings must come to, though the kernel's counts may not show it yet.

    A slow leak first uses up malloc's free space. But malloc writes a header beside each block, so each takes
    its size or a page in the end, even if the program never touches it. Mappings may stay untouched, and may
    merge.
    """
    on_heap = [finding for finding in findings if finding.kind in ON_HEAP]
    touched = sum(min(each.bytes_per_second, each.blocks_per_second * _PAGE or math.inf) for each in on_heap)
    allocated = sum(finding.bytes_per_second for finding in on_heap)
    mapped = sum(
        each.bytes_per_second for each in findings if each.kind == "mmap" and not each.is_unexplained
    )
    sites = (site for finding in findings for site in finding.sites)
    opened = sum(site.blocks_per_second for site in sites if site.stack.kind == "fd" or site.refers_to)
    return Counts(touched, allocated + mapped, allocated, 0, opened)
