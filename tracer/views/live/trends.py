"""The histories behind the sparklines and the chart, read no more often than they change on screen."""

from __future__ import annotations

import heapq
from collections.abc import Hashable

from tracer.model import Series, Site, Source
from tracer.views.figures import Holder, kind_of, sites_of
from tracer.views.history import moments, total_at

_MOST_SITES = 16
_MOST_KEPT = 500


def leading_sites(holder: Holder) -> list[Site]:
    """Those whose histories stand for a large group's: the most suspicious, and the largest."""
    in_descriptors = kind_of(holder) == "fd"
    sites = [site for site in sites_of(holder) if (site.stack.kind == "fd") == in_descriptors]
    half = _MOST_SITES // 2
    return sites[:half] + heapq.nlargest(half, sites[half:], key=lambda site: site.live_bytes)


class Trends:
    def __init__(self, source: Source) -> None:
        self._source = source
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
        key = (sites[0].id, len(sites), count)
        read, values = self._kept.get(key, (0.0, []))
        if not values or self._now - read > self._now / (4 * count):
            if len(self._kept) > _MOST_KEPT:
                self._kept.clear()
            histories = (self._source.history(site.id) for site in leading_sites(holder))
            values = total_at(moments(self._resident, self._now, count), histories).tolist()
            self._kept[key] = (self._now, values)
        return values
