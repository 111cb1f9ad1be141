"""Decides whether a process's memory keeps rising, from a history that stays small however long it runs.

A site's verdict rests on counts of blocks and frees, and takes 16 s. This has only sizes, and five readings.
"""

from __future__ import annotations

from bisect import bisect_left
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from tracer.footprint import Trend

SMALLEST_GROWTH = 64 << 10  # a daemon that only answers a request touches a few new pages
_FEWEST_SLOTS = 5
_MOST_SLOTS = 48


class _Slot(NamedTuple):
    seconds: float  # of its first sample
    low: int
    high: int
    fall: int  # the largest drop from one of its samples to a later one


class Course:
    __slots__ = ("_first", "_last", "_now", "_slots", "_width")

    def __init__(self, seconds: float, size: int) -> None:
        self._first = self._last = size
        self._now = seconds
        self._slots = [_Slot(seconds, size, size, 0)]
        self._width = 0.0

    def add(self, seconds: float, size: int) -> None:
        slot = _Slot(seconds, size, size, 0)
        self._now, self._last = seconds, size
        if seconds - self._slots[-1].seconds < self._width:
            self._slots[-1] = _joined(self._slots[-1], slot)
        else:
            self._slots.append(slot)
        if len(self._slots) == _MOST_SLOTS:
            self._width = 2 * (seconds - self._slots[0].seconds) / _MOST_SLOTS
            self._slots = list(map(_joined, self._slots[::2], self._slots[1::2]))

    def trend(self) -> Trend:
        slots = self._slots
        seconds, change = self._now - slots[0].seconds, self._last - self._first
        mean = change / seconds if seconds else 0.0
        if len(slots) < _FEWEST_SLOTS:
            return Trend("undecided", mean, change, seconds)
        if self._last - min(slot.low for slot in slots) < SMALLEST_GROWTH:
            return Trend("steady", mean, change, seconds)
        for count in (len(slots), len(slots) // 2, len(slots) // 4):  # it may have begun late
            if count >= (_FEWEST_SLOTS if count == len(slots) else 2 * _FEWEST_SLOTS):
                _, rate = _thirds(slots[-count:])
                if rate:
                    return Trend("growing", rate, change, seconds)
        rates, _ = _thirds(slots)
        if change < 1.5 * reduce(_joined, slots).fall:  # where it ended is chance
            return Trend("steady", sorted(rates)[1], change, seconds)
        return Trend("undecided" if change >= SMALLEST_GROWTH else "steady", mean, change, seconds)


def _joined(earlier: _Slot, later: _Slot) -> _Slot:
    low, high = min(earlier.low, later.low), max(earlier.high, later.high)
    return _Slot(earlier.seconds, low, high, max(earlier.fall, later.fall, earlier.high - later.low))


def _thirds(slots: list[_Slot]) -> tuple[list[float], float | None]:
    """How fast what it never gave back rose in each third; and overall, if it rose in them all."""
    kept = list(accumulate((slot.low for slot in reversed(slots)), min))[::-1]
    times = [slot.seconds for slot in slots]
    last, length = len(slots) - 1, times[-1] - times[0]
    first_edge = min(max(bisect_left(times, times[0] + length / 3), 1), last - 2)
    second_edge = min(max(bisect_left(times, times[0] + 2 * length / 3), first_edge + 1), last - 1)
    edges = [(0, first_edge), (first_edge, second_edge), (second_edge, last)]
    rates = [(kept[end] - kept[start]) / (times[end] - times[start]) for start, end in edges]
    gain = kept[-1] - kept[0]
    notable = gain >= max(SMALLEST_GROWTH, 2 * reduce(_joined, slots).fall)
    return rates, gain / length if notable and min(rates) >= 0.2 * gain / length else None
