"""Decides whether the memory that a scan could not judge leaves a check in doubt.

A process whose memory lies mostly outside its heap may have a pool there, or a runtime's own heap, whose
losses no scan sees. It then counts as not checked. Global variables are the exception. Tests often have large
static tables, and those cannot grow, so the check only mentions them.
"""

from __future__ import annotations

from tracer.blind_spots import BlindSpot
from tracer.blind_spots.scan import MOSTLY_UNJUDGED
from tracer.heap.coverage import if_mostly_unjudged
from tracer.scan_result import Scan

_GLOBALS = "global variables"  # as `judged.rest` of the JSON names them


def is_about_unjudged(spot: BlindSpot) -> bool:
    return spot.code == MOSTLY_UNJUDGED.code


def unjudged_spots(scan: Scan) -> list[BlindSpot]:
    """The scan's blind spot about such memory, if it has one."""
    spots = list(filter(is_about_unjudged, scan.blind_spots))
    if not scan.coverage:
        return spots
    others = tuple((what, size) for what, size in scan.coverage.rest if what != _GLOBALS)
    is_doubtful = bool(if_mostly_unjudged(scan.coverage._replace(rest=others)))
    return [spot._replace(could_hide_leak=is_doubtful) for spot in spots]
