"""When each site set a new high, and whether it did so by doubling a buffer."""

from __future__ import annotations

import numpy as np

from tracer.analysis.columns import Flags, Floats, ratio, widened
from tracer.analysis.promises import SHORTEST_SPAN

_QUIET = 8.0  # seconds without a new high after which a site is at rest
_STRAY_SAMPLES = 4


class Records:
    """A high counts only if it beats the last by more than the site has ever fallen."""

    def __init__(self) -> None:
        self._state = np.zeros((12, 0))
        self._name_rows()

    def _name_rows(self) -> None:
        self.count, self.first_time, self.last_time, self.gap, self.high, self._dip = self._state[:6]
        self.began, self._blocks, self._factor, self._doublings, self._run_time, self._paced = self._state[6:]

    def update(self, previous: float, now: float, value: Floats, blocks: Floats, grain: Floats) -> None:
        """`grain` is what a sample stands for beyond its own block."""
        if len(value) > len(self.count):
            self._state = widened(self._state, len(value))
            self._name_rows()
        np.maximum(self._dip, self.high - value, out=self._dip)
        self._doublings[value < self.high] = 0
        # Heavier samples make a total that comes and goes wander further than it has so far.
        new = np.flatnonzero(value > self.high + self._dip + _STRAY_SAMPLES * grain * (self._dip > 0))
        if not len(new):
            return
        factor, gap = ratio(value[new], self.high[new]), now - self.last_time[new]
        usual = (np.abs(factor - 2) < 0.06) | (np.abs(factor - 1.5) < 0.03)
        repeated = (factor > 1.1) & (np.abs(factor - self._factor[new]) < 0.01 * factor)
        doubled = (usual | repeated) & (blocks[new] <= self._blocks[new])
        self._doublings[new] = np.where(doubled, self._doublings[new] + 1, 0)
        self._run_time[new] = np.where(doubled, self._run_time[new] + gap, 0)
        # A buffer that is filled at an even pace lasts longer each time, by the factor that it grew by.
        self._paced[new] = np.abs(ratio(gap, self.gap[new]) - factor) < 0.2 * factor
        opening = new[self.count[new] == 0]
        self.began[opening], self.first_time[opening] = previous, now
        self.count[new] += 1
        self.gap[new], self.last_time[new], self._factor[new] = gap, now, factor
        self.high[new], self._blocks[new] = value[new], blocks[new]

    def doubling(self, now: float) -> Flags:
        """The same few blocks, larger by the same factor again and again, and not overdue for the next."""
        flags: Flags = (
            (self._doublings + self._paced * (self._dip == 0) >= 3)
            & (self._run_time >= SHORTEST_SPAN / 2)
            & (now >= SHORTEST_SPAN)
            & (now - self.last_time <= 1.3 * self._factor * self.gap + 2)
        )
        return flags

    def doubling_rate(self) -> Floats:
        """What filled the buffer between its last two moves: the room that the earlier one added."""
        before = ratio(self.high, self._factor)
        return ratio(before - ratio(before, self._factor), self.gap)

    def at_rest(self, now: float) -> Flags:
        usual_gap = ratio(self.last_time - self.first_time, self.count - 1)
        flags: Flags = now - self.last_time >= np.maximum(_QUIET, 3 * usual_gap)
        return flags
