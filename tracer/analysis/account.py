"""What the kernel's counts say of a process: whether it grows, and where that growth goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracer.footprint import Trend
from tracer.growth import FALSE_ALARMS, GROWING, SHORTEST_SPAN, STEADY, VERDICTS, Judgement, drift, judge
from tracer.model import Evidence, Finding, Heap, Memory, Share, Verdict
from tracer.series import Floats, History

SMALLEST_GROWTH = 64 << 10  # a daemon that only answers a request touches a few new pages
# Growth that nothing explains may be only code and buffers that are being used for the first time. Runtimes
# touch less than the first figure as they warm up, and less than the second at an even pace.
WARM_UP_BYTES, EVEN_WARM_UP_BYTES = 4 << 20, 1 << 20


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
    warm_up_bytes: float  # of the gain in its evidence, so much may be harmless though nothing explains it

    @property
    def is_large(self) -> bool:
        """Whether it has gained more than a warm-up does, though perhaps too unevenly for a verdict."""
        seen = self.evidence
        return self.verdict != "steady" and seen.gain >= WARM_UP_BYTES and seen.seconds >= SHORTEST_SPAN


def is_beyond_chance(kernels: Evidence) -> bool:
    """When an owner wanders up by chance, the process's memory goes with it, and is no second witness.

    So where nothing else has evidence of its own, the kernel's count must have enough for two.
    """
    return kernels.chance <= FALSE_ALARMS**2


class Gauges:
    """The kernel's counts of one process over time."""

    def __init__(self) -> None:
        self._history = History()
        self._has_collector = False

    def add(self, seconds: float, memory: Memory) -> None:
        self._has_collector = memory.has_collector
        own = memory.anonymous_bytes + memory.swap_bytes
        others = (memory.data_bytes, memory.mappings, memory.descriptors)
        self._history.append(seconds, [own, memory.virtual_bytes, *(count or 0 for count in others)])

    def measure(self, heaps: Sequence[Heap]) -> Measured | None:
        if len(seconds := self._history.seconds) < 2:
            return None
        # malloc keeps most of what it once had, so a heap that only wanders makes these counts rise and rise.
        judged = judge(seconds, self._history.levels, least=_LEAST_GAINS, is_ratchet=True)
        evidence = judged.evidence(0, "kernel")
        return Measured(
            VERDICTS[judged.verdict[0]],
            float(judged.rate[0]),
            float(judged.error[0]),
            evidence,
            *_allocator_rates(heaps, evidence.seconds),
            Counts._make(_rising_rates(judged)),
            self._warm_up_bytes(evidence),
        )

    def _warm_up_bytes(self, evidence: Evidence) -> float:
        """A collector fills the space that it has whether or not anything leaks. A leak makes it map more."""
        if not self._has_collector:
            return EVEN_WARM_UP_BYTES if is_beyond_chance(evidence) else WARM_UP_BYTES
        seconds, mapped = self._history.seconds, Counts._make(self._history.levels.T).data_bytes
        then, now = np.interp([seconds[-1] - evidence.seconds, seconds[-1]], seconds, np.asarray(mapped))
        return WARM_UP_BYTES + max(evidence.gain - float(now - then), 0)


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
    levels = np.array([(heap.free_bytes or 0, heap.overhead_bytes or 0) for heap in recent], float)
    free, overhead = drift(seconds, levels).tolist()  # free space swings with every burst of frees
    return free, overhead


def shares_of(measured: Measured, findings: Sequence[Finding]) -> tuple[Share, ...]:
    """Rows that add up to the measured growth, the largest first."""
    found = sum(finding.bytes_per_second for finding in findings if not finding.is_unexplained)
    overhead = measured.overhead_rate + sum(map(_rounding_rate, findings))
    left = measured.rate - found - overhead
    # Free space is measured roughly, and need not be resident. So it explains no more than is left.
    free = float(np.clip(measured.free_rate, min(left, 0), max(left, 0)))
    left -= free
    not_resident = max(min(left, 0), -found)
    return largest_first(
        [
            Share("findings", found),
            Share("allocator overhead", overhead),
            Share("free space", free),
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
