"""Decides, from a figure that is cheap to poll, whether system calls are worth watching.

It asks the one test of growth, but does not wait for proof: a stack can be taken only of a leak that is yet
to come. Any level that the test does not find steady is watched, once it has risen twice.
"""

from __future__ import annotations

import math

from tracer.growth import STEADY, is_time_to_judge, judge
from tracer.series import History

LINGER_SECONDS = 12.0  # after the last rise, at least; a slow leak is awaited for longer
_READING_SECONDS = 1.0  # a reading is the lowest poll of so long, so that brief churn does not show
# An earlier peak counts for so long. Watching in vain costs little, so a leak below it is soon watched too.
_PEAK_MEMORY_SPANS = 16


class Trigger:
    def __init__(self, now: float, value: float) -> None:
        self.watch_until = -math.inf
        self._history = History()
        self._history.append(now, [value])
        self._began = self._read_at = self._judged_at = now
        self._highest = self._last = self._judged_level = value
        self._least, self._fell_at = math.inf, -math.inf

    def update(self, now: float, value: float) -> None:
        """Takes in one poll.

        Polls are gathered into readings, and the readings are judged from time to time. They are judged at
        once at a new high, so that the next leak gets a stack, and when a watched level falls back.
        """
        is_watched = now < self.watch_until
        if value < self._last:
            self._fell_at = now
        # A new high with no churn about it cannot wait for the end of the second.
        is_news = value > self._highest and not is_watched and now > self._fell_at + _READING_SECONDS
        self._last, self._least, self._highest = value, min(self._least, value), max(self._highest, value)
        if not is_news and now < self._read_at + _READING_SECONDS:
            return
        level = value if is_news else self._least
        self._history.append(now, [level])
        self._read_at, self._least = now, math.inf
        is_taken_back = is_watched and level < self._judged_level
        if is_news or is_taken_back or is_time_to_judge(now - self._began, now - self._judged_at):
            self._judged_at, self._judged_level, history = now, level, self._history
            judged = judge(
                history.seconds, history.levels, shortest=2 * LINGER_SECONDS, memory=_PEAK_MEMORY_SPANS
            )
            is_rising = judged.verdict[0] != STEADY and judged.rises[0] >= 2
            self.watch_until = now + LINGER_SECONDS if is_rising else -math.inf  # it is asked again by then
