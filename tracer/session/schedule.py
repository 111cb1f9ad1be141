"""Decides when a run scans by itself: often at first, and then more and more rarely.

A verdict takes a handful of scans, so they come quickly after the attach, and again when something new begins
to rise. Their CPU time is rationed throughout: at first they may take a third of a core, and after some
minutes half a percent, or a tenth of one while nothing grows. One schedule serves all the processes of a run,
and only one of them is scanned at a time.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from tracer.growth import SHORTEST_SPAN
from tracer.pace import Pace
from tracer.scan_result import Effort

_FIRST_SECONDS = 1.0  # the attach's own work is done by then, and a short test is over
_SHORTEST_GAP = 1.5  # seconds; this fills the windows of the shortest span
_GAP_SHARE = 1 / 12  # of the time since things last stirred, which fills those of the longest
_LONGEST_GAP = 600.0  # seconds
_FIRST_SHARE, _LASTING_SHARE = 0.5, 0.005  # CPU seconds for each second of rest
_STEADY_SHARE = 0.001
_EAGER_SECONDS = 45.0  # after these the share falls with the square of the time, so that its sum is bounded
_STIR_SECONDS = 3600.0  # a long run is stirred up no more often than this
_STOP_SECONDS = 0.003  # of CPU time, for the helper that each stop takes


class ScanSchedule:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = self._stirred_at = self._ended_at = clock()
        self._cpu = Pace(1, clock=clock)
        self._last: Effort | None = None
        self._has_failed = self._wants_stir = False

    def stir(self) -> None:
        """Something has begun to rise, and scans must say what it is."""
        self._wants_stir = True

    def is_due(self, processes: int) -> bool:
        now = self._clock()
        # Each stir is at least twice as late as the last, or else a busy daemon would be scanned without end.
        if self._wants_stir and now - self._stirred_at >= min(
            max(self._stirred_at - self._began, _EAGER_SECONDS), _STIR_SECONDS
        ):
            self._stirred_at, self._wants_stir = now, False
            self._cpu.hurry(within=(self._last.cpu_seconds if self._last else 0) / _FIRST_SHARE)
        return self._seconds_until_due(processes) <= 0

    def is_near(self, processes: int) -> bool:
        """Whether every process will have had another scan so soon that a verdict can wait for it."""
        if not self._last or self._has_failed:
            return False
        rest = 0 if self._wants_stir else self._seconds_until_due(processes)
        return processes * (rest + self._last.seconds) <= SHORTEST_SPAN

    def spend(self, effort: Effort, has_failed: bool, is_steady: bool = False) -> None:
        """After each scan, whoever asked for it."""
        self._ended_at, self._last, self._has_failed = self._clock(), effort, has_failed
        eagerness = (_EAGER_SECONDS / max(self._ended_at - self._stirred_at, _EAGER_SECONDS)) ** 2
        share = _STEADY_SHARE if is_steady else max(_FIRST_SHARE * eagerness, _LASTING_SHARE)
        self._cpu.spend((effort.cpu_seconds + effort.stops * _STOP_SECONDS) / share)

    def _seconds_until_due(self, processes: int) -> float:
        if not self._last:
            return self._began + _FIRST_SECONDS - self._clock()
        # What makes a scan fail seldom goes away, so the gaps then double.
        gap = max(self._ended_at - self._stirred_at, 0) * (1 if self._has_failed else _GAP_SHARE)
        gap = min(max(gap, _SHORTEST_GAP), _LONGEST_GAP) / processes
        began_at = self._ended_at - self._last.seconds
        return max(began_at + gap - self._clock(), self._cpu.seconds_until_due)
