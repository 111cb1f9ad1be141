"""Shares out the entries of a kernel array that many processes use."""

from __future__ import annotations

import bisect


class Spans:
    """First fit. There are some hundreds at most, so a sorted list will do."""

    def __init__(self, capacity: int) -> None:
        self._taken = [(capacity, capacity)]  # the start and end of each; this one closes the last gap

    def take(self, count: int) -> int | None:
        """The first of so many entries in a row, or None if no gap is that large."""
        free_from = 0
        for index, (start, end) in enumerate(self._taken):
            if start - free_from >= max(count, 1):
                self._taken.insert(index, (free_from, free_from + max(count, 1)))
                return free_from
            free_from = end
        return None

    def give_back(self, first: int) -> None:
        del self._taken[bisect.bisect_left(self._taken, (first, first))]
