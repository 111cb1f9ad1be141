"""Measures what tracing costs the target, and says how much more it may."""

from __future__ import annotations

import math
import time
from typing import Any

from tracer.model import Cost
from tracer.target.process import Process

DEFAULT_PERCENT = 2.0
QUIET_ALLOWANCE = 0.002  # of one core, whatever the target uses
_SMOOTHING_SECONDS = 4.0
_SHORTEST_SECONDS = 0.1  # over which a rise in the allowance is believed
_SAVED_SECONDS = 5.0  # how much unspent allowance a burst may draw on
_FIRST_TRAP_SECONDS, _FIRST_HIT_SECONDS = 2e-6, 5e-6  # until they have been timed
# A probe is timed with warm caches, and it also evicts the target's own lines. See docs/performance.md.
_COLD_HIT_FACTOR = 2.6
_COLD_HITS, _WARM_HITS = 1000, 100_000  # a CPU second; from the latter, probes keep their own caches warm
# Even if merely passing the gate costs more than the budget, sampling keeps this share of it.
_SAMPLING_SHARE_AT_LEAST = 1 / 3


def _hit_factor(rate: float) -> float:
    """A probe's whole cost against the part that is timed, at so many hits a CPU second."""
    warmth = math.log(min(max(rate, _COLD_HITS), _WARM_HITS) / _COLD_HITS, _WARM_HITS / _COLD_HITS)
    return _COLD_HIT_FACTOR + (1 - _COLD_HIT_FACTOR) * warmth


class Budget:
    """Every figure is in seconds of CPU time."""

    def __init__(self, process: Process, tallies: Any, percent: float | None) -> None:
        self.percent = percent
        self.hit_seconds = _FIRST_HIT_SECONDS
        self.allowance = QUIET_ALLOWANCE  # for probes, a second
        self.credit = QUIET_ALLOWANCE * _SAVED_SECONDS
        self.beside = 0.0  # spent on descriptors, mappings and audits since the last update
        self._process, self._tallies = process, tallies
        self.updated, self._cpu = time.monotonic(), process.cpu_seconds()
        self._hits = self._in_recorder = self._live = 0
        # Sums that fade with time.
        self._elapsed = self._added = self._own = self._earned = self._recent_kept = 0.0
        self._recent_hits, self._recent_probing = 1.0, _FIRST_HIT_SECONDS

    @property
    def most_credit(self) -> float:
        return self.allowance * _SAVED_SECONDS

    @property
    def sample_seconds(self) -> float:
        """A hit for the allocation, and one for the free unless the block is kept."""
        return 2 * self.hit_seconds / (1 + min(max(self._recent_kept / self._recent_hits, 0), 1))

    @property
    def trap_seconds(self) -> float:
        """With warm caches, and without the recorder's work."""
        traps = self._tallies["trap_nanoseconds"]
        timed = sorted(traps[traps > 0].tolist())
        return float(timed[(len(timed) - 1) // 2] / 1e9) if timed else _FIRST_TRAP_SECONDS

    def update(self, passing: float = 0.0, scouting: float = 0.0) -> float:
        """Settle up, given what the gate has cost meanwhile. Gives the time since the last update."""
        passing, self.beside = passing + self.beside, 0.0
        now, cpu = time.monotonic(), self._process.cpu_seconds()
        hits, in_recorder = int(self._tallies["recording"]["hits"]), int(self._tallies["probe_nanoseconds"])
        elapsed, used = max(now - self.updated, 1e-6), cpu - self._cpu
        timed = (hits - self._hits) * self.trap_seconds + (in_recorder - self._in_recorder) / 1e9
        probing = timed * _hit_factor((hits - self._hits) / max(used, 1e-6))
        own = max(used - probing - scouting - passing, 0.0)
        allowed = max(own * (self.percent or 0) / 100, QUIET_ALLOWANCE * elapsed)
        earned = max(allowed - passing, allowed * _SAMPLING_SHARE_AT_LEAST)

        fade = math.exp(-elapsed / _SMOOTHING_SECONDS)
        self._elapsed = self._elapsed * fade + elapsed
        self._added = self._added * fade + probing + scouting + passing
        self._own = self._own * fade + own
        self._earned = self._earned * fade + earned
        if hits > self._hits:
            self._recent_hits = self._recent_hits * fade + hits - self._hits
            self._recent_probing = self._recent_probing * fade + probing
            live = int(self._tallies["live_samples"])
            self._recent_kept, self._live = self._recent_kept * fade + live - self._live, live
        self.hit_seconds = self._recent_probing / self._recent_hits
        self.allowance = max(self._earned / self._elapsed, earned / max(elapsed, _SHORTEST_SECONDS))
        self.credit = min(self.credit + earned - probing - scouting, self.most_credit)
        self.updated, self._cpu, self._hits, self._in_recorder = now, cpu, hits, in_recorder
        return elapsed

    def cost(self) -> Cost | None:
        if not self._elapsed:
            return None
        return Cost(self._added / self._elapsed, self._own / self._elapsed, self.percent)
