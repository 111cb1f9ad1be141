"""A daemon that exits in order frees its hoard, and the last verdicts would show nothing of it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from tracer.blind_spots import BlindSpot, session
from tracer.model import LEAKING, Finding, Site
from tracer.text import format_bytes, format_duration

_LONGEST = 30.0  # seconds
_MOST_TOLD = 3


class Teardown:
    def __init__(self) -> None:
        self._now = self._peak_time = self._peak = 0.0
        self._sites: Sequence[Site] = ()
        self._at_peak: Sequence[Finding] = ()

    def note(self, seconds: float, held: float, sites: Sequence[Site], findings: Sequence[Finding]) -> None:
        """`held` is the findings' total."""
        self._now, self._sites = seconds, sites
        if held >= self._peak or seconds - self._peak_time > _LONGEST:
            self._peak_time, self._peak, self._at_peak = seconds, held, findings

    def blind_spots(self) -> list[BlindSpot]:
        """For a target that has exited."""
        left = {site.id: site for site in self._sites} if self._at_peak else {}
        freed = (finding for finding in self._at_peak if _was_freed(finding, left))
        before = format_duration(self._now - self._peak_time)
        return [
            session.FREED_AT_EXIT(name=_name(finding), time=before, amount=_amount(finding))
            for finding in islice(freed, _MOST_TOLD)
        ]


def _was_freed(finding: Finding, left: dict[int, Site]) -> bool:
    sites = [left[site.id] for site in finding.sites if site.id in left]
    is_listed = any(site.verdict in LEAKING for site in sites)
    return not is_listed and 2 * sum(site.live_blocks for site in sites) < finding.live_blocks


def _name(finding: Finding) -> str:
    return next((frame.function for frame in finding.frames if frame.function), "Unnamed code")


def _amount(finding: Finding) -> str:
    return (
        f"{finding.live_blocks:,} descriptors" if finding.kind == "fd" else format_bytes(finding.live_bytes)
    )
