"""Asks whether a run that has no finding for a leak would have shown it.

That a leak was not seen proves nothing: the run may have been idle, filtered or of another program. It takes
three things. The run was able to see that code. It allocated there, often enough for the leak to have shown.
And it did not keep those blocks. Each function below gives the reason why one of them fails, or None.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from tracer import command_line
from tracer.analysis.compare.pace import leaked_part, leaked_share
from tracer.analysis.compare.runs import IndexedRun, sites_of
from tracer.analysis.compare.signatures import Signature, library_name
from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.analysis.scans import LOST_REPEATEDLY
from tracer.blind_spots import BlindSpot
from tracer.blind_spots.gate import GATE_SET_FULL, GATE_STAYED_OUT, GATE_STAYED_OUT_UNSCANNED
from tracer.blind_spots.tracing import BLOCK_TABLE_FULL
from tracer.model import LEAKING, Finding, Site
from tracer.text import format_duration

_MOST = 0.5  # of a leak, or of its calls: the greater part speaks for the whole
_NOTICEABLE = 0.1  # of what a leak would have piled up; blocks in use seldom come to more
# Other blind spots leave out whole calls or libraries, and cast no doubt on calls that were seen.
_DROPPING_BLOCKS = (GATE_SET_FULL.code, BLOCK_TABLE_FULL.code)
_STAYING_OUT = (GATE_STAYED_OUT.code, GATE_STAYED_OUT_UNSCANNED.code)
_IN_EVERY_PROGRAM = ("main", "<module>")


class _Passage(NamedTuple):
    """Some of a leak's sites, and the sites of the other run that are the same code."""

    leaking: list[Site]
    other: list[Site]

    @property
    def blocks_due(self) -> float:
        """How many the other run would have leaked there."""
        return (leaked_share(self.leaking) or 1.0) * sum(site.allocated_blocks for site in self.other)


def doubt(findings: Sequence[Finding], leaking: IndexedRun, other: IndexedRun) -> str | None:
    """Why `other` may have the leak of these findings too."""
    sites = sites_of(findings)
    if reason := _was_hidden(sites, leaking, other) or _is_unrecognisable(findings, sites, leaking, other):
        return reason
    passages = _passages(sites, leaking, other)
    return (
        _is_another_program(passages, leaking, other)
        or _did_not_run(sites, passages, other)
        or _was_too_little(sites, passages, other)
        or _still_keeps_blocks(findings, passages, other)
    )


def _was_hidden(sites: Sequence[Site], leaking: IndexedRun, other: IndexedRun) -> str | None:
    snapshot = other.snapshot
    for text in snapshot.filters.modules if snapshot.filters and sites else ():
        if not any(site.stack.passes_through(text) for site in sites):
            return f"{other.name} was recorded with --module {text}, which hides it."
    # A recording has only the rules' names. One that the leaking run had too did not hide the leak there.
    harmless = {rule.rule for rule in leaking.snapshot.suppressed}
    functions = {name for site in sites for name in leaking.signature(site.stack).names}
    for rule in snapshot.suppressed:
        if rule.rule not in harmless and functions & set(
            re.findall(r"\w+(?:::~?\w+)*", rule.rule.removeprefix("leak:"))
        ):
            return f"{other.name} suppressed stacks through that code, by {rule.rule}."
    return _blind_spot(other, lambda spot: spot.code in _DROPPING_BLOCKS)


def _blind_spot(run: IndexedRun, matters: Callable[[BlindSpot], bool]) -> str | None:
    spot = next(filter(matters, run.snapshot.blind_spots), None)
    return spot and f"A blind spot of {run.name} could have hidden it: {spot.sentence}"


def _is_unrecognisable(
    findings: Sequence[Finding], sites: Sequence[Site], leaking: IndexedRun, other: IndexedRun
) -> str | None:
    if not sites:
        owner = other.owner_like(findings[0].owner)
        seen = f"Its owner is {owner.verdict} in {other.name}. " if owner else ""
        return (
            f"{seen}{leaking.name} has no stack for it, so nothing shows that {other.name} ran the same code."
        )
    if other.snapshot.engine == "scan":
        return f"{other.name} is a scan, which does not show what code ran."
    if all(leaking.signature(site.stack).is_vague for site in sites):
        return (
            f"Its code has no name, and {other.name} ran another build, where it cannot be recognised. "
            "Give the debug files of both with --debug-dir."
        )
    return None


def _passages(sites: Sequence[Site], leaking: IndexedRun, other: IndexedRun) -> list[_Passage]:
    by_head: dict[Signature, list[Site]] = defaultdict(list)
    for site in sites:
        by_head[leaking.signature(site.stack).head()].append(site)
    passages = []
    for head, own in by_head.items():
        if not head.is_vague and (alike := _same_code(head, own, leaking, other)):
            passages.append(_Passage(own, alike))
    return passages


def _same_code(head: Signature, own: Sequence[Site], leaking: IndexedRun, other: IndexedRun) -> list[Site]:
    """Calls that did not leak in the first place are no evidence.

    They may come by another route, whose caller frees the block, or from another line of the same function.
    """
    alike = other.sites_like([leaking.signature(own[0].stack)])
    if not alike and head.kind in ("fd", "mmap"):
        alike = _sites_through(head, other)
    own_routes = {leaking.signature(site.stack) for site in own}
    innocent_routes = {
        leaking.signature(site.stack) for site in leaking.sites_from_any_script(head)
    } - own_routes
    alike = [site for site in alike if other.signature(site.stack) not in innocent_routes]

    own_places, places = set(map(_place, own)), set(map(_place, alike))
    on_these_routes = (site for site in leaking.by_head[head] if leaking.signature(site.stack) in own_routes)
    innocent_places = set(map(_place, on_these_routes)) - own_places
    if _is_same_build(own[0], other):
        return [site for site in alike if _place(site) not in innocent_places]
    # Lines move from one version to the next, so all of them must have run.
    return alike if len(places) > len(innocent_places) else []


def _sites_through(head: Signature, run: IndexedRun) -> list[Site]:
    """Descriptors and mappings are traced only while they grow. The heap may show that their function ran."""
    function, caller = (*head.names, "")[:2]
    heads = (each for each in run.by_head if (function, caller) in zip(each.names, each.names[1:]))
    return [site._replace(live_bytes=0, live_blocks=0) for each in heads for site in run.by_head[each]]


def _place(site: Site) -> Hashable:
    """Of the call, and of the call to its function, which may be a wrapper. A compiler may copy a line."""
    frames = site.stack.frames[site.stack.lead :][:2]
    return tuple((frame.file, frame.line) if frame.line else frame.offset for frame in frames)


def _is_same_build(site: Site, other: IndexedRun) -> bool:
    return site.stack.frames[site.stack.lead].build_id in other.builds.common


def _program(run: IndexedRun) -> str:
    return " ".join(
        map(os.path.basename, command_line.without_arguments(run.snapshot.target.command).split(" "))
    )


def _is_another_program(passages: Sequence[_Passage], leaking: IndexedRun, other: IndexedRun) -> str | None:
    """Another name alone is no reason: a mended build is often given one, and programs share libraries."""
    functions = {leaking.signature(passage.leaking[0].stack).names[0] for passage in passages}
    shorter, longer = sorted(map(_program, (leaking, other)), key=len)
    if shorter not in longer and functions <= set(_IN_EVERY_PROGRAM):
        return f"{other.name} traced another program, {_program(other)}, which was not seen to run that code."
    return None


def _did_not_run(sites: Sequence[Site], passages: Sequence[_Passage], other: IndexedRun) -> str | None:
    def amount(some: Sequence[Site]) -> float:
        return sum((site.live_bytes or site.live_blocks) * leaked_part(site) for site in some)

    name, snapshot = other.name, other.snapshot
    if passages and sum(amount(passage.leaking) for passage in passages) >= _MOST * amount(sites):
        return None
    if snapshot.emptied is None:
        return f"{name} does not say what code ran: it was cut short, or recorded by leaktop 0.1.0."
    if passages:
        return f"{name} ran only a small part of the code that leaked."
    if any(rule.sites for rule in snapshot.suppressed):
        return f"{name} shows no allocation there, but it suppressed some stacks."
    if sites[0].stack.kind in ("fd", "mmap"):
        return f"Nothing shows that {name} ran that code: such calls are traced only while they pile up."
    if reason := _blind_spot(other, lambda spot: spot.could_hide_leak or spot.code in _STAYING_OUT):
        return f"{name} shows no allocation there. {reason}"
    if not other.by_head:
        return f"{name} was idle: it allocated nothing in {format_duration(snapshot.seconds)}."
    if _is_unnamed_in(other, sites):
        return f"{name} ran another build, whose code has no names. Give its debug file with --debug-dir."
    return f"{name} made no allocation there. Either that code did not run, or it no longer allocates."


def _is_unnamed_in(run: IndexedRun, sites: Sequence[Site]) -> bool:
    """Whether that run allocated in these sites' modules, in code that cannot be recognised."""

    def modules(some: Iterable[Site]) -> set[str]:
        leads = (site.stack.frames[site.stack.lead :][:1] for site in some)
        return {library_name(frame.module) for lead in leads for frame in lead if frame.module}

    unnamed = (site for head, alike in run.by_head.items() if head.is_vague for site in alike)
    return not modules(sites).isdisjoint(modules(unnamed))


def _was_too_little(sites: Sequence[Site], passages: Sequence[_Passage], other: IndexedRun) -> str | None:
    name, snapshot = other.name, other.snapshot
    due = sum(passage.blocks_due for passage in passages)
    # A test that leaked only a few blocks may be repeated just as it was.
    if due < min(SAMPLES_NEEDED, sum(site.live_blocks * leaked_part(site) for site in sites)):
        if spot := next((each for each in snapshot.blind_spots if each.code in _STAYING_OUT), None):
            return f"{name} saw too few of that code's calls. {spot.text}"
        lasted = format_duration(snapshot.seconds)
        return f"{name} ran that code too seldom: in {lasted} it would have leaked {due:.0f} blocks."
    # Where most calls leak, the first samples show it. A rare leak can hide among a sampled site's churn.
    block_bytes = sum(site.live_bytes for site in sites) / max(sum(site.live_blocks for site in sites), 1)
    is_rare = (leaked_share(sites) or 1.0) < _MOST
    is_sampled = not all(site.exact for passage in passages for site in passage.other)
    is_below = snapshot.smallest_leak is None or due * block_bytes < snapshot.smallest_leak * snapshot.seconds
    if is_rare and is_sampled and is_below and not _scans_saw_no_rise(sites, other):
        return f"{name} sampled that code too thinly to see so rare a leak."
    return None


def _scans_saw_no_rise(sites: Sequence[Site], other: IndexedRun) -> bool:
    heap = other.snapshot.heap
    if not heap or heap.scans < 2:
        return False
    if all(site.verdict == "lost" for site in sites):
        return all(loss.verdict == "steady" for loss in heap.losses)
    return heap.verdict == "steady"


def _still_keeps_blocks(
    findings: Sequence[Finding], passages: Sequence[_Passage], other: IndexedRun
) -> str | None:
    name = other.name
    alike = list({site.id: site for passage in passages for site in passage.other}.values())
    if any(site.verdict in LEAKING and site.live_blocks for site in alike):
        return f"In {name} the same code leaks as part of another finding."
    lost = sum(site.reachability.lost_blocks for site in alike if site.reachability)
    if lost >= LOST_REPEATEDLY:
        return f"In {name} it has lost {lost:,} blocks too, though they were not seen to keep rising."
    due = sum(passage.blocks_due for passage in passages)
    undecided = sum(site.live_blocks for site in alike if site.verdict == "undecided")
    owner = other.owner_like(findings[0].owner)
    is_owner_rising = (
        owner
        and owner.verdict != "steady"
        and (owner.bytes_per_second or 0) > _NOTICEABLE * findings[0].bytes_per_second
    )
    if undecided > _NOTICEABLE * due or is_owner_rising:
        return f"In {name} it holds memory, and the evidence was too little for a verdict."
    if sum(site.live_blocks for site in alike) > _MOST * due:
        return f"In {name} it grew about as much, then stopped; that may only be the end of its load."
    unit = 1 if findings[0].kind == "fd" else findings[0].live_bytes / max(findings[0].live_blocks, 1)
    if findings[0].verdict == "growing" and sum(site.peak or 0 for site in alike) > _MOST * due * unit:
        return f"In {name} it grew about as much, and was then freed; that may only be the target's exit."
    return None
