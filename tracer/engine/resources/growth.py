"""Decides, from a figure that is cheap to poll, for how long system calls are worth watching."""

from __future__ import annotations

import math
from collections import deque

_SHORT_WINDOWS = (0.0, 1.0)  # seconds; in the first, each poll stands alone
_LONG_WINDOWS = (8.0, 64.0, 512.0)
_GLANCE_SECONDS = 2.5  # enough for the next window to tell whether a rise lasts
LINGER_SECONDS = 12.0
_LONGEST_LINGER = 1800.0
_GAPS_AWAITED = 3
_SHORTEST_MEMORY, _LONGEST_MEMORY = 4.0, 1200.0


class _Floor:
    """The least value in each window of one length. It rises when it passes all that it remembers."""

    def __init__(self, window: float, now: float, value: float) -> None:
        self.window = window
        self.standing = -math.inf  # the level of the last rise, unless it has been taken back
        self.watch_until = -math.inf
        self._risen_at, self.rises = now, 0  # with no fall between them
        self._rises_needed = 2
        self._began, self._least = now, value
        self._memory = max(_SHORTEST_MEMORY, 4 * window)
        self._highs = deque([(now, value)])  # falling

    def _is_a_high(self, now: float, floor: float) -> bool:
        highs = self._highs
        while len(highs) > 1 and highs[0][0] < now - self._memory:
            highs.popleft()
        highest = highs[0][1]
        while highs and highs[-1][1] <= floor:
            highs.pop()
        highs.append((now, floor))
        return floor > highest

    def update(self, now: float, value: float) -> None:
        self._least = min(self._least, value)
        if value < self.standing:  # it was churn; the more of that, the longer its peaks count
            self.standing = self.watch_until = -math.inf
            self.rises, self._memory = 0, max(min(4 * self._memory, _LONGEST_MEMORY), self._memory)
        if now - self._began < self.window:
            return
        floor = self._least if self.window else value
        self._began, self._least = now, value
        if floor < self._highs[-1][1]:  # it wanders, so two rises in a row are no surprise
            self._rises_needed = 3
        if not self._is_a_high(now, floor):
            return
        self.rises += 1
        gap = now - self._risen_at if self.rises >= self._rises_needed else 0.0
        self.standing, self._risen_at = floor, now
        if self.rises < (2 if self.window else self._rises_needed):
            return
        linger = min(max(_GAPS_AWAITED * gap, LINGER_SECONDS), _LONGEST_LINGER)
        self.watch_until = max(self.watch_until, now + (linger if self.window else _GLANCE_SECONDS))

    def explains(self, longer: _Floor) -> bool:
        """A longer window only learns late of what this one has seen in full."""
        return (
            0 < self.window < longer.window
            and self.standing >= longer.standing
            and self.rises >= longer.rises
        )


class Growth:
    """Two rises with no fall between them earn a watch. If they last, it is long enough to see the next."""

    def __init__(self, now: float, value: float) -> None:
        self.watch_until = -math.inf
        self._short = [_Floor(window, now, value) for window in _SHORT_WINDOWS]
        self._long = [_Floor(window, now, value) for window in _LONG_WINDOWS]
        self._least, self._long_updated_at = value, now

    def update(self, now: float, value: float) -> None:
        self._least = min(self._least, value)
        for floor in self._short:
            floor.update(now, value)
        if now >= self._long_updated_at + _SHORT_WINDOWS[-1]:
            for floor in self._long:
                floor.update(now, self._least)
            self._least, self._long_updated_at = math.inf, now
        floors, self.watch_until = self._short + self._long, -math.inf
        for floor in floors:
            if floor.watch_until > max(now, self.watch_until) and not any(
                other.explains(floor) for other in floors
            ):
                self.watch_until = floor.watch_until
