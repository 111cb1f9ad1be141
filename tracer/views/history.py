"""Puts the histories of sites on one time axis."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tracer.model import Series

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
