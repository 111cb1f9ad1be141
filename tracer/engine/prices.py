"""Turns counts of calls and probe hits into the target's CPU time. See docs/internals/sampling.md."""

from __future__ import annotations

import math
from typing import NamedTuple

from tracer.engine.budget import Period
from tracer.engine.recording.shared import Counts

_FIRST_TRAP_SECONDS, _FIRST_HIT_SECONDS = 2e-6, 5e-6  # typical figures, until they have been timed here
_FADING_SECONDS = 4.0
# A probe is timed with warm caches, but it also evicts the target's own lines. That was measured to make it
# this much dearer at few hits a CPU second, and no dearer at many, where probes keep their own caches warm.
_COLD_HIT_FACTOR = 2.6
_COLD_HITS, _WARM_HITS = 1000, 100_000

# The gate slows the target by this much of its share of the ticks. The rest overlaps with the target's work.
_ADDED_SHARE = 0.5
_VISIT_IN_CALLS = 30  # a visit to the slow path, with a scout, against an allocation and its free
_USUAL_CALL_SECONDS = 4e-9  # with warm caches
_USUAL_WEIGHT = 50  # the usual price counts as so many ticks, a fifth of a CPU second's
_FADING_CPU_SECONDS = 3.0
_TICK_SECONDS = 0.004  # the scheduler's, as most kernels are built
_CHEAPEST_VISIT, _DEAREST_VISIT = 40e-9, 1e-6  # with warm caches, and with every load a miss


def _hit_factor(hits_a_cpu_second: float) -> float:
    """A probe's whole cost against the part that is timed."""
    rate = min(max(hits_a_cpu_second, _COLD_HITS), _WARM_HITS)
    warmth = math.log(rate / _COLD_HITS, _WARM_HITS / _COLD_HITS)
    return _COLD_HIT_FACTOR + (1 - _COLD_HIT_FACTOR) * warmth


class ProbePrices:
    """The recorder times its own work, and now and then a whole trap."""

    def __init__(self) -> None:
        self.trap_seconds = _FIRST_TRAP_SECONDS  # with warm caches, and without the recorder's work
        self._before = Counts()
        # Sums that fade with time.
        self._hits, self._seconds, self._samples_kept = 1.0, _FIRST_HIT_SECONDS, 0.0

    @property
    def hit_seconds(self) -> float:
        return self._seconds / self._hits

    @property
    def sample_seconds(self) -> float:
        """A hit for the allocation, and one for the free unless the block is kept."""
        return 2 * self.hit_seconds / (1 + min(max(self._samples_kept / self._hits, 0), 1))

    def cost(self, period: Period, counts: Counts) -> float:
        """Of the hits since the last call."""
        before, self._before = self._before, counts
        self.trap_seconds = counts.trap_seconds or _FIRST_TRAP_SECONDS
        hits = counts.hits - before.hits
        timed = hits * self.trap_seconds + counts.recorder_seconds - before.recorder_seconds
        seconds = timed * _hit_factor(hits / max(period.cpu_seconds, 1e-6))
        if hits:
            fade = math.exp(-period.seconds / _FADING_SECONDS)
            self._hits = self._hits * fade + hits
            self._seconds = self._seconds * fade + seconds
            self._samples_kept = self._samples_kept * fade + counts.live_samples - before.live_samples
        return seconds


class GateCosts(NamedTuple):
    """Of one period, in seconds."""

    passing: float  # that all calls paid
    visiting: float  # that the visits to the slow path paid besides
    doubt: float  # that they may have paid on top of both


class GatePrices:
    """The gate's own code is too short to time. How often a timer finds the target there tells its cost.

    Time beyond the usual price of the calls is spent waiting for memory. In a schedd half of that overlaps
    with the target's own waits, but in some programs none does. No count tells which, so that half is in
    doubt.
    """

    def __init__(self) -> None:
        self.visit_seconds = _VISIT_IN_CALLS * _USUAL_CALL_SECONDS
        self._before = Counts()
        self._ticks = self._in_gate = 0.0  # sums that fade as the target runs

    def start_afresh(self) -> None:
        """The gate has come or left, so earlier ticks say nothing of the next."""
        self._ticks = self._in_gate = 0.0

    def unbilled(self, ticks_in_gate: int) -> float:
        """The most that the gate has cost since the last call of `costs`."""
        return (ticks_in_gate - self._before.ticks_in_gate) * _TICK_SECONDS

    def costs(self, period: Period, counts: Counts, calls: int, visits: int) -> GateCosts:
        before, self._before = self._before, counts
        used, work = period.cpu_seconds, calls + _VISIT_IN_CALLS * visits
        fade = math.exp(-used / _FADING_CPU_SECONDS)
        self._ticks = self._ticks * fade + counts.ticks - before.ticks
        self._in_gate = self._in_gate * fade + counts.ticks_in_gate - before.ticks_in_gate

        added = _ADDED_SHARE * self._in_gate / max(self._ticks, 1)
        seen, assumed = used * added, min(work * _USUAL_CALL_SECONDS, used * _ADDED_SHARE)
        seconds = (seen * self._ticks + assumed * _USUAL_WEIGHT) / (self._ticks + _USUAL_WEIGHT)
        if work:
            self.visit_seconds = min(max(_VISIT_IN_CALLS * seconds / work, _CHEAPEST_VISIT), _DEAREST_VISIT)
        visiting = min(visits * self.visit_seconds, seconds)
        most = assumed + (seen - assumed) / _ADDED_SHARE
        return GateCosts(seconds - visiting, visiting, doubt=max(most - seconds, 0) if seen > assumed else 0)
