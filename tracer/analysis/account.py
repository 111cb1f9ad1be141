"""What the kernel's counts say of a process: whether it grows, and where that growth goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracer.footprint import Trend
from tracer.growth import FALSE_ALARMS, GROWING, SHORTEST_SPAN, STEADY, VERDICTS, Judgement, judge
from tracer.model import Evidence, Finding, Heap, Memory, Share, Verdict
from tracer.series import Floats, History

SMALLEST_GROWTH = 64 << 10  # a daemon that only answers a request touches a few new pages


class Counts(NamedTuple):
    """One figure for each thing that the kernel counts, and may limit."""

    own_bytes: float  # resident or swapped, and backed by no file
    virtual_bytes: float
    data_bytes: float
    mappings: float
    descriptors: float


_LEAST_GAINS = Counts(SMALLEST_GROWTH, SMALLEST_GROWTH, SMALLEST_GROWTH, 0, 0)


class Measured(NamedTuple):
    """The growth of a process's own memory. Rates are in bytes a second."""

    verdict: Verdict
    rate: float
    error: float
    evidence: Evidence
    free_rate: float  # of what the allocator keeps free; 0 without scans
    overhead_rate: float  # of its headers and padding; likewise
    rising: Counts  # the rate of each count that keeps rising, and 0 for the others


class Gauges:
    """The kernel's counts of one process over time."""

    def __init__(self) -> None:
        self._history = History()

    def add(self, seconds: float, memory: Memory) -> None:
        own = memory.anonymous_bytes + memory.swap_bytes
        others = (memory.data_bytes, memory.mappings, memory.descriptors)
        self._history.append(seconds, [own, memory.virtual_bytes, *(count or 0 for count in others)])

    def measure(self, heaps: Sequence[Heap]) -> Measured | None:
        if len(seconds := self._history.seconds) < 2:
            return None
        judged = judge(seconds, self._history.levels, least=_LEAST_GAINS)
        evidence = judged.evidence(0, "kernel")
        return Measured(
            VERDICTS[judged.verdict[0]],
            float(judged.rate[0]),
            float(judged.error[0]),
            evidence,
            *_allocator_rates(heaps, evidence.seconds),
            Counts._make(_rising_rates(judged)),
        )


def _rising_rates(judged: Judgement) -> list[float]:
    rates: list[float] = np.where(judged.verdict == GROWING, judged.rate, 0).tolist()
    return rates


def _allocator_rates(heaps: Sequence[Heap], span: float) -> tuple[float, float]:
    """Of its free space and its overhead, over about the last `span` seconds."""
    if len(heaps) < 2:
        return 0.0, 0.0
    start = heaps[-1].seconds - span
    recent = heaps[min(range(len(heaps) - 1), key=lambda index: abs(heaps[index].seconds - start)) :]
    seconds = np.array([heap.seconds for heap in recent])
    free, overhead = np.array([(heap.free_bytes or 0, heap.overhead_bytes or 0) for heap in recent], float).T
    return _slope_of_the_lows(seconds, free), _slope_of_the_lows(seconds, overhead)


def _slope_of_the_lows(seconds: Floats, levels: Floats) -> float:
    """From the lowest of the first third to that of the last: free space swings with every burst of frees."""
    third = max(len(levels) // 3, 1)
    first, last = int(levels[:third].argmin()), len(levels) - third + int(levels[-third:].argmin())
    return float((levels[last] - levels[first]) / (seconds[last] - seconds[first]))


def shares_of(measured: Measured, findings: Sequence[Finding]) -> tuple[Share, ...]:
    """Rows that add up to the measured growth, the largest first."""
    found = sum(finding.bytes_per_second for finding in findings if not finding.is_unexplained)
    overhead = measured.overhead_rate + sum(map(_rounding_rate, findings))
    left = measured.rate - found - overhead - measured.free_rate
    not_resident = max(min(left, 0), -found)
    return largest_first(
        [
            Share("findings", found),
            Share("allocator overhead", overhead),
            Share("free space", measured.free_rate),
            Share("not resident", not_resident),
            Share("unexplained", left - not_resident),
        ]
    )


def largest_first(rows: Sequence[Share]) -> tuple[Share, ...]:
    return tuple(sorted((row for row in rows if row.bytes_per_second), key=lambda row: -row.bytes_per_second))


def _rounding_rate(finding: Finding) -> float:
    """A lost site counts the bytes that were asked for, and the allocator rounds them up."""
    found = [site.reachability for site in finding.sites if site.reachability and finding.verdict == "lost"]
    asked = sum(each.direct_bytes + each.indirect_bytes + each.held_bytes for each in found)
    usable = sum(each.usable_bytes for each in found)
    return finding.bytes_per_second * (usable - asked) / asked if usable > asked > 0 else 0.0


def trend_of(seconds: Floats, sizes: Floats, rivals: int) -> Trend:
    """For `mem`, whose user chooses how long is long enough. `rivals` processes might be growing."""
    length = float(seconds[-1] - seconds[0])
    judged = judge(
        seconds,
        sizes[:, None],
        least=SMALLEST_GROWTH,
        shortest=min(length, SHORTEST_SPAN),
        false_alarms=FALSE_ALARMS / max(rivals, 1),
    )
    verdict = int(judged.verdict[0])
    return Trend(
        "growing" if verdict == GROWING else "steady" if verdict == STEADY else "undecided",
        float(judged.rate[0]),
        round(sizes[-1] - sizes[0]),
        length,
    )
