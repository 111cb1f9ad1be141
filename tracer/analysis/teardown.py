"""A daemon that exits in order frees its hoard, and the last verdicts would show nothing of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracer.analysis.findings import DESCRIPTOR_BYTES, suspicion
from tracer.model import Finding, Forecast, Growth, Heap, Site
from tracer.text import format_duration

_LONGEST_SHUTDOWN = 90.0  # seconds; systemd kills a service that takes longer


class Verdicts(NamedTuple):
    """What a run concludes at one moment."""

    sites: Sequence[Site]  # that hold something, the most suspicious first
    findings: Sequence[Finding]  # likewise
    heap: Heap | None = None
    growth: Growth | None = None
    forecasts: tuple[Forecast, ...] = ()


class Teardown:
    """Remembers the moment when the findings held the most, for as long as a shutdown may take."""

    def __init__(self) -> None:
        self._now = self._peak_time = 0.0
        self._peak = (0, 0)
        self._at_peak = Verdicts((), ())

    def note(self, seconds: float, verdicts: Verdicts) -> None:
        # malloc keeps what the shutdown frees, so that then looks unexplained. What is explained goes first.
        explained = sum(_held(finding) for finding in verdicts.findings if not finding.is_unexplained)
        held = explained, sum(map(_held, verdicts.findings))
        self._now = seconds
        # A scan that overlaps the shutdown still counts the hoard, but can no longer tie it to its stacks.
        had_stacks = {finding.owner for finding in self._at_peak.findings if finding.owner and finding.sites}
        is_whole = all(finding.sites or finding.owner not in had_stacks for finding in verdicts.findings)
        if (is_whole and held >= self._peak) or seconds - self._peak_time > _LONGEST_SHUTDOWN:
            self._peak_time, self._peak, self._at_peak = seconds, held, verdicts._replace(sites=())

    def restore(self, last: Verdicts) -> Verdicts:
        """For a target that has exited. What it freed on the way out comes back, with its owners."""
        left = {site.id: site for site in last.sites} if self._at_peak.findings else {}
        before = format_duration(self._now - self._peak_time)
        note = f"These are its figures {before} before the target exited. It was freed on the way out."
        gone = (each for each in self._at_peak.findings if _was_freed(each, left, last.findings))
        if not (freed := [finding._replace(note=note) for finding in gone]):
            return last
        restored = {site.id: site for finding in freed for site in finding.sites}
        others = (
            each
            for each in last.findings
            if not each.is_unexplained and not any(_are_one(each, earlier) for earlier in freed)
        )
        return self._at_peak._replace(
            sites=sorted({**left, **restored}.values(), key=suspicion),
            findings=sorted([*others, *freed], key=suspicion),
            forecasts=(),
        )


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
