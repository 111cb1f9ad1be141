"""One investigation of one process: what the service asks of a worker, and what it gets back."""

from __future__ import annotations

import json
import time
from typing import NamedTuple

from tracer.model import Finding, Heap, Loss, Owner, Snapshot
from tracer.store import codec
from tracer.target.process import Identity
from tracer.views.conclusions import suspects
from tracer.views.figures import growth_of
from tracer.views.names import finding_name
from tracer.views.owners import rank

# The service keeps a result for each process, so that must be small. The recording has the rest.
_MOST_FINDINGS, _MOST_OWNERS, _MOST_FRAMES = 10, 10, 8
_NAME_WIDTH = 80  # of a finding in a headline, which may become the subject of a mail
MINOR_SHARE = 0.1  # of a process's growth: a smaller finding is not why it grows
# A leak of a megabyte an hour is worth an alert in any case, and so is a hoard that has grown for an hour.
# The example alert for Prometheus has the same figures.
_NOTABLE_RATE, _LASTING_SECONDS = 1e6 / 3600, 3600


def boot_seconds() -> float:
    """The clock of all that the service keeps: it is never set, and goes on across the service's restarts."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Case(NamedTuple):
    name: str  # with which its files begin
    boot: str  # the kernel's id for it; pids and times mean nothing in another
    pid: int
    start_ticks: int
    image: int  # changes with an exec
    command: str
    reason: str
    began: float
    measured_rate: float  # of the process's own memory, at that time
    is_urgent: bool = False  # a limit was near
    repeats: int = 0  # investigations in a row, up to this one, that found nothing new
    known_since: float = 0.0  # when the last investigation that found something new began
    updated: float = 0.0
    is_finished: bool = False  # the worker has left the process
    is_cut_short: bool = False
    recording: str | None = None  # its file's name
    result: Snapshot | None = None
    stacks_in: str | None = None  # the name of the earlier case that traced the same findings
    failure: str | None = None

    @property
    def identity(self) -> Identity:
        return Identity(self.pid, self.start_ticks)

    @property
    def findings(self) -> list[Finding]:
        return list(self.result.findings) if self.result else []


def read_case(text: str | bytes) -> Case:
    """Raises ValueError, TypeError or AttributeError if it is none."""
    types = codec.annotations_of(Case)
    return Case(**{key: codec.reader(types[key])(value) for key, value in json.loads(text).items()})


def event_of(case: Case) -> str | None:
    """The alert that a finished case calls for, if any.

    A cache may only be filling, so a hoard is news once it has gone on for an hour, or a limit is near. A
    leak is news at once, unless it is a trickle beside what made the process grow.
    """
    lost = [finding.bytes_per_second for finding in case.findings if finding.verdict == "lost"]
    if lost and (sum(lost) >= _NOTABLE_RATE or sum(lost) >= MINOR_SHARE * case.measured_rate):
        return "leak"
    if case.is_urgent or case.updated - case.known_since >= _LASTING_SECONDS:
        if len(lost) < len(case.findings):
            return "hoard"
        return "grows" if case.measured_rate else None
    return "grows" if case.failure and not case.is_cut_short else None


def headline_of(case: Case) -> str:
    """Its result in one line."""
    if case.findings:
        first, others = case.findings[0], len(case.findings) - 1
        words = f"{first.verdict} {growth_of(first)} in {finding_name(first, _NAME_WIDTH)}"
        return f"{words}, and {others} more." if others else f"{words}."
    if case.failure or case.is_cut_short or not case.result:
        return f"not known. {case.failure or 'The investigation was cut short.'}"
    return "no leak or hoard was found" + ", but there are blind spots" * bool(case.result.blind_spots) + "."


def strength(result: Snapshot | None) -> tuple[bool, bool, bool]:
    """Of two results, the one that proves more is the greater."""
    found = suspects(result) if result else []
    return any(each.verdict == "lost" for each in found), bool(found), bool(result and result.heap)


def is_alike(one: Finding, other: Finding) -> bool:
    """Whether two investigations of a process have found the same thing."""
    if one.verdict != other.verdict:
        return False
    if one.verdict == "lost":
        return one.type == other.type and not set(one.sizes).isdisjoint(other.sizes)
    return (one.kind, one.owner) == (other.kind, other.owner)


def brief(snapshot: Snapshot) -> Snapshot:
    """What the metrics and the ads need. Their sums stay the same."""
    found = suspects(snapshot)
    kept, rest = [_brief_finding(each) for each in found[:_MOST_FINDINGS]], found[_MOST_FINDINGS:]
    for kind, verdict in dict.fromkeys((each.kind, each.verdict) for each in rest):
        alike = [each for each in rest if (each.kind, each.verdict) == (kind, verdict)]
        rate, blocks = (sum(each.bytes_per_second for each in alike), sum(e.blocks_per_second for e in alike))
        kept.append(Finding((), (), kind, verdict, 0, 0, rate, 0.0, blocks, owner=("other",)))
    heap = snapshot.heap and _brief_heap(snapshot.heap)
    return snapshot._replace(
        sites=(), findings=tuple(kept), heap=heap, lost_earlier=(), emptied=None, cost=None
    )


def _brief_finding(finding: Finding) -> Finding:
    sites = tuple(
        site._replace(stack=site.stack._replace(frames=(), lead=0), reachability=None, refers_to=())
        for site in finding.sites[:1]
    )
    return finding._replace(frames=finding.frames[:_MOST_FRAMES], sites=sites)


def _brief_heap(heap: Heap) -> Heap:
    ranked = sorted(heap.owners, key=rank)
    owners = [owner._replace(types=(), evidence=None) for owner in ranked[:_MOST_OWNERS]]
    if rest := ranked[_MOST_OWNERS:]:
        owners.append(Owner(("[other]",), sum(each.bytes for each in rest), sum(e.blocks for e in rest)))
    all_losses = Loss(None, 1, heap.lost_bytes)  # as blocks of one byte, so that the sum is exact
    return Heap(
        heap.seconds,
        heap.live_bytes,
        heap.live_blocks,
        tuple(owners),
        (all_losses,),
        heap.free_bytes,
        scans=heap.scans,
    )
