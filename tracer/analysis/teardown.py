"""A daemon that exits in order frees its hoard, and the last verdicts would show nothing of it."""

from __future__ import annotations

from collections.abc import Sequence

from tracer.analysis.findings import DESCRIPTOR_BYTES, suspicion
from tracer.model import Finding, Site
from tracer.text import format_duration

_LONGEST_SHUTDOWN = 90.0  # seconds; systemd kills a service that takes longer


class Teardown:
    """Remembers the findings of the moment when they held the most, for as long as a shutdown may take."""

    def __init__(self) -> None:
        self._now = self._peak_time = self._peak = 0.0
        self._at_peak: Sequence[Finding] = ()

    def note(self, seconds: float, findings: Sequence[Finding]) -> None:
        held = sum(_held(finding) for finding in findings)
        self._now = seconds
        if held >= self._peak or seconds - self._peak_time > _LONGEST_SHUTDOWN:
            self._peak_time, self._peak, self._at_peak = seconds, held, findings

    def restore(
        self, sites: Sequence[Site], findings: Sequence[Finding]
    ) -> tuple[Sequence[Site], list[Finding]]:
        """The last sites and findings of a target that has exited, with those freed on its way out."""
        left = {site.id: site for site in sites} if self._at_peak else {}
        before = format_duration(self._now - self._peak_time)
        note = f"These are its figures {before} before the target exited. It was freed on the way out."
        freed = [each._replace(note=note) for each in self._at_peak if _was_freed(each, left, findings)]
        if not freed:
            return sites, list(findings)
        restored = {site.id: site for finding in freed for site in finding.sites}
        others = (each for each in findings if not any(_are_one(each, earlier) for earlier in freed))
        return sorted({**left, **restored}.values(), key=suspicion), sorted([*others, *freed], key=suspicion)


def _held(finding: Finding) -> int:
    return finding.live_blocks * DESCRIPTOR_BYTES if finding.kind == "fd" else finding.live_bytes


def _are_one(first: Finding, second: Finding) -> bool:
    if first.sites and second.sites:
        return not {site.id for site in first.sites}.isdisjoint(site.id for site in second.sites)
    return (first.owner, first.verdict) == (second.owner, second.verdict)


def _was_freed(finding: Finding, left: dict[int, Site], findings: Sequence[Finding]) -> bool:
    """One that merely stopped growing, as a cache does that is full, still holds its blocks."""
    if not finding.sites:
        return not any(_are_one(finding, each) for each in findings)
    return (
        2 * sum(left[site.id].live_blocks for site in finding.sites if site.id in left) < finding.live_blocks
    )
