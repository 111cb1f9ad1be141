"""What passes between the witnesses of a run and the code that makes findings of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tracer.model import Finding, Heap, Series, Site


class Witnesses(NamedTuple):
    """All that is known at one moment, live or in a replay."""

    start: float  # of the time that is judged, in seconds since the attach
    seconds: float  # and its end
    # With the verdicts of the trace alone. Those that can be in no finding may be left out.
    sites: Sequence[Site]
    history: Callable[[int], Series]  # of a site, by its id
    by_code: Callable[[Sequence[Site]], list[list[Site]]]  # sorts sites into bugs
    heap: Heap | None = None  # the last scan, judged
    scan_is_near: bool = False  # another will be done within moments
    # By usable size, where known: all the sites that make such blocks.
    makers: Mapping[int, Sequence[Site]] = {}


class Claim(NamedTuple):
    """A finding whose sites have yet to take its verdict."""

    finding: Finding
    shares: Mapping[int, float]  # of its rate, by site id
