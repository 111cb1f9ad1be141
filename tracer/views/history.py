"""Puts the histories of sites and owners on one time axis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tracer.model import Finding, Heap, OwnerPath, Series, Source
from tracer.views import owners

Values = NDArray[np.float64]


def moments(series: Series, end: float, count: int) -> Values:
    """Evenly spaced, from the series' start: a report on part of a run does not start at zero."""
    start = min(series.seconds[0], end) if len(series.seconds) else 0
    return np.linspace(start, end, count + 1, dtype=np.float64)[1:]


def total_at(seconds: Values, histories: Iterable[Series]) -> Values:
    total = np.zeros(len(seconds))
    for series in histories:
        if len(series.seconds):
            total += np.interp(seconds, series.seconds, series.values, left=0)
    return total


class Levels:
    """The histories of findings that have no site, and of owners. Scans or the kernel measured them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._totals: dict[float, Counter[OwnerPath]] = {}  # of each scan, by every start of a path

    def at(self, seconds: Values, finding: Finding) -> Values:
        """These were there before the attach, so before the first measure they are level, and not zero."""
        if finding.is_unexplained:
            series = self._source.resident_history()
        else:
            scans = self._source.scans()
            self._totals = {heap.seconds: self._totals.get(heap.seconds) or _totals(heap) for heap in scans}
            series = Series([heap.seconds for heap in scans], [self._level(heap, finding) for heap in scans])
        return np.interp(seconds, *series) if len(series.seconds) else np.zeros(len(seconds))

    def _level(self, heap: Heap, finding: Finding) -> int:
        if finding.owner:
            return self._totals[heap.seconds][finding.owner]
        return sum(loss.bytes for loss in heap.losses if not finding.sizes or loss.size in finding.sizes)


def _totals(heap: Heap) -> Counter[OwnerPath]:
    totals: Counter[OwnerPath] = Counter()
    for owner in owners.with_losses(heap):
        totals[(*owner.path, owners.ITSELF)] += owner.bytes
        for length in range(1, len(owner.path) + 1):
            totals[owner.path[:length]] += owner.bytes
    return totals
