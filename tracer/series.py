"""Keeps levels over time in bounded space, by dropping readings as they age."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Floats = NDArray[np.floating[Any]]

# Enough for every second of the first two minutes, and for several readings in each window of any span.
MOST_READINGS = 128
# Spacing grows with age up to this share of the run, and is even before it, so that the start stays visible.
_RECENT_SHARE = 1 / 8


def least_missed(seconds: ArrayLike) -> int:
    """The index of the reading to drop: the one that leaves the smallest gap for its age. Both ends stay."""
    times = np.asarray(seconds, float)
    gap_left_behind = times[2:] - times[:-2]
    age = np.minimum(times[-1] - times[1:-1], (times[-1] - times[0]) * _RECENT_SHARE)
    return 1 + int(np.argmin(gap_left_behind / age))


def surplus(sizes: Mapping[float, int], most: int, most_bytes: float, fewest: int) -> Sequence[float]:
    """The times of the readings to drop, given each one's size in order of time.

    At most `most` stay, and they fit in `most_bytes` unless that would leave fewer than `fewest`.
    """
    seconds, total, dropped = list(sizes), sum(sizes.values()), []
    while len(seconds) > most or (total > most_bytes and len(seconds) > fewest):
        dropped.append(seconds.pop(least_missed(seconds)))
        total -= sizes[dropped[-1]]
    return dropped


class History:
    """A row for each reading, oldest first, and a column for each series. A new one was at 0 before."""

    def __init__(self, dtype: DTypeLike = np.float64) -> None:
        self._seconds: list[float] = []
        self._cells: Floats = np.zeros((0, 0), dtype)
        self._width = 0

    @property
    def seconds(self) -> Floats:
        return np.array(self._seconds)

    @property
    def levels(self) -> Floats:
        """A view, which the next `append` changes."""
        return self._cells[: len(self._seconds), : self._width]

    def append(self, seconds: float, levels: Floats | Sequence[float]) -> None:
        """A reading that is no later than the last one replaces it."""
        if self._seconds and seconds <= self._seconds[-1]:
            seconds = self._seconds.pop()
        self._make_room(len(self._seconds) + 1, len(levels))
        self._cells[len(self._seconds), : len(levels)] = levels
        self._seconds.append(seconds)
        if len(self._seconds) > MOST_READINGS:
            row = least_missed(self._seconds)
            del self._seconds[row]
            self._cells[row:-1] = self._cells[row + 1 :]

    def _make_room(self, rows: int, columns: int) -> None:
        """With some to spare, since series appear one by one and each move copies everything."""
        height, width = self._cells.shape
        if rows > height or columns > width:
            taller = min(2 * rows, MOST_READINGS + 1) if rows > height else height
            wider = columns + columns // 8 if columns > width else width
            self._cells = np.pad(self._cells, ((0, taller - height), (0, wider - width)))
        self._width = max(self._width, columns)
