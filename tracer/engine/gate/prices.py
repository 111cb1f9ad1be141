"""What the gate's own code costs the target, by how often a timer finds it there. See docs/performance.md."""

from __future__ import annotations

import math

# The gate slows the target by this much of its share of the ticks. The rest overlaps with the target's work.
_ADDED_SHARE = 0.5
_VISIT_IN_CALLS = 30  # a visit to the slow path, with a scout, against an allocation and its free
_USUAL_CALL_SECONDS, _USUAL_WEIGHT = 4e-9, 50  # what is assumed at first counts as so many ticks
_FADING_CPU_SECONDS = 3.0
_CHEAPEST_VISIT, _DEAREST_VISIT = 40e-9, 1e-6


class Prices:
    def __init__(self, cpu_seconds: float) -> None:
        self.visit = _VISIT_IN_CALLS * _USUAL_CALL_SECONDS
        self._totals = cpu_seconds, 0, 0
        self._ticks = self._in_gate = 0.0  # sums that fade as the target runs

    def bill(
        self, calls: int, visits: int, cpu_seconds: float, ticks: int, ticks_in_gate: int
    ) -> tuple[float, float]:
        """The seconds for the new calls, and for the new visits. The other arguments are running totals."""
        cpu_before, ticks_before, in_gate_before = self._totals
        self._totals = cpu_seconds, ticks, ticks_in_gate
        used, work = cpu_seconds - cpu_before, calls + _VISIT_IN_CALLS * visits
        fade = math.exp(-used / _FADING_CPU_SECONDS)
        self._ticks = self._ticks * fade + ticks - ticks_before
        self._in_gate = self._in_gate * fade + ticks_in_gate - in_gate_before

        added = _ADDED_SHARE * self._in_gate / max(self._ticks, 1)
        seen, assumed = used * added / (1 + added), min(work * _USUAL_CALL_SECONDS, used * _ADDED_SHARE)
        seconds = (seen * self._ticks + assumed * _USUAL_WEIGHT) / (self._ticks + _USUAL_WEIGHT)
        if work:
            self.visit = min(max(_VISIT_IN_CALLS * seconds / work, _CHEAPEST_VISIT), _DEAREST_VISIT)
        scouting = min(visits * self.visit, seconds)
        return seconds - scouting, scouting
