"""The histories behind the sparklines and the chart, read no more often than they change on screen."""

from __future__ import annotations

import heapq
from collections.abc import Hashable

from tracer.model import LEAKING, Finding, Series, Site, Source
from tracer.views.figures import Holder, kind_of, sites_of
from tracer.views.history import Levels, Values, moments, total_at
from tracer.views.live.rows import identity

_MOST_SITES = 16  # whose histories are read for one row
_MOST_KEPT = 500  # rows: several screens
_READINGS_A_CELL = 4  # a trend is read again once it has moved on by this part of a cell
_FLAT_ABOVE = 0.95  # of its peak: a chart spans at least the last 5%, so that a smaller wobble looks small


def leading_sites(holder: Holder) -> list[Site]:
    """Those whose histories stand for a large group's: the most suspicious, and the largest."""
    in_descriptors = kind_of(holder) == "fd"
    sites = [site for site in sites_of(holder) if (site.stack.kind == "fd") == in_descriptors]
    half = _MOST_SITES // 2
    return sites[:half] + heapq.nlargest(half, sites[half:], key=lambda site: site.live_bytes)


class Trends:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._levels = Levels(source)
        self._kept: dict[Hashable, tuple[float, list[float]]] = {}
        self._now = 0.0
        self._resident = Series((), ())

    def advance(self, seconds: float) -> None:
        self._now = seconds
        self._resident = self._source.resident_history()

    def span(self) -> float:
        return self._now - (self._resident.seconds[0] if len(self._resident.seconds) else 0)

    def resident(self, count: int) -> list[float]:
        return list(total_at(moments(self._resident, self._now, count), [self._resident]))

    def of(self, holder: Holder, count: int) -> list[float]:
        sites = sites_of(holder)
        key = (sites[0].id, len(sites), count) if sites else (identity(holder), count)
        read, values = self._kept.get(key, (0.0, []))
        if not values or self._now - read > self._now / (_READINGS_A_CELL * count):
            if len(self._kept) > _MOST_KEPT:
                self._kept.clear()
            values = self._read(holder, moments(self._resident, self._now, count)).tolist()
            self._kept[key] = (self._now, values)
        return values

    def _read(self, holder: Holder, seconds: Values) -> Values:
        if isinstance(holder, Finding) and not holder.sites:
            return self._levels.at(seconds, holder)
        return total_at(seconds, (self._source.history(site.id) for site in leading_sites(holder)))


def floor_of(levels: list[float], holder: Holder | None = None) -> float:
    """Where a chart starts. Sites start at zero, but an owner or the process was large before the attach.

    A slight change in those should look flat, unless it was judged to be growth.
    """
    if holder and sites_of(holder):
        return 0
    return min(levels) if holder and holder.verdict in LEAKING else min(*levels, _FLAT_ABOVE * max(levels))
