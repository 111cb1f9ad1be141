"""Every site's total over time, in a fixed number of slots that widen with age."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracer.analysis.columns import Floats, Indices, widened
from tracer.model import Series

SLOTS = 64
LOW, HIGH, LAST, BLOCKS, FREED = range(5)


class Past(NamedTuple):
    """Some sites' history: a row a slot, oldest first, and a column a site."""

    first: Floats  # the time of each slot's first tick
    last: Floats  # and of its last
    low: Floats
    high: Floats
    blocks: Floats  # the fewest
    freed: Floats  # blocks freed during the slot

    def only(self, columns: Indices) -> Past:
        return Past(self.first, self.last, *(field[:, columns] for field in self[2:]))

    def summed(self, starts: Indices) -> Past:
        """Add up the runs of columns that begin at `starts`."""
        return Past(self.first, self.last, *(np.add.reduceat(field, starts, axis=1) for field in self[2:]))


class History:
    def __init__(self) -> None:
        self._cells = np.zeros((5, SLOTS, 0), np.float32)
        self._rows: list[int] = []  # of _cells, oldest slot first; merging moves no data
        self._first: list[float] = []
        self._last: list[float] = []

    def append(self, seconds: float, value: Floats, blocks: Floats, freed: Floats) -> None:
        count = len(value)
        if count > self._cells.shape[2]:
            self._cells = widened(self._cells, count + count // 8 + 64)
        row = len(self._rows) if len(self._rows) < SLOTS else self._merge_two(seconds)
        self._cells[: LAST + 1, row, :count] = value
        self._cells[BLOCKS, row, :count] = blocks
        self._cells[FREED, row, :count] = freed
        self._rows.append(row)
        self._first.append(seconds)
        self._last.append(seconds)

    def _merge_two(self, now: float) -> int:
        """Join the neighbours that are narrowest for their age, and return the row that this frees."""
        first, last = np.array(self._first), np.array(self._last)
        slot = int(np.argmin((last[1:] - first[:-1]) / (now - last[1:] + 1e-9)))
        older, newer = self._cells[:, self._rows[slot]], self._cells[:, self._rows[slot + 1]]
        np.minimum(older[LOW], newer[LOW], out=older[LOW])
        np.maximum(older[HIGH], newer[HIGH], out=older[HIGH])
        np.minimum(older[BLOCKS], newer[BLOCKS], out=older[BLOCKS])
        older[LAST] = newer[LAST]
        older[FREED] += newer[FREED]
        del self._first[slot + 1], self._last[slot]
        return self._rows.pop(slot + 1)

    def past(self, columns: Indices) -> Past:
        rows = self._rows
        fields = (self._cells[field].take(columns, axis=1)[rows] for field in (LOW, HIGH, BLOCKS, FREED))
        return Past(np.array(self._first), np.array(self._last), *fields)

    def values_since(self, seconds: float, count: int) -> tuple[float, Floats]:
        """The latest tick kept that is no later than `seconds`, or else the oldest: its time and totals."""
        slot = max(int(np.searchsorted(self._last, seconds, "right")) - 1, 0)
        return self._last[slot], self._cells[LAST, self._rows[slot], :count]

    def series(self, column: int | None) -> Series:
        values = [0.0] * len(self._rows) if column is None else self._cells[LAST, self._rows, column].tolist()
        return Series(tuple(self._last), values)
