"""Compares the leaks of two runs by their rates."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.analysis.findings import DESCRIPTOR_BYTES, combined_error, group, suspicion
from tracer.analysis.matching import UNNAMED, Signature, build_ids, signature
from tracer.analysis.promises import SAMPLES_NEEDED
from tracer.comparison import CHANGES, Change, Comparison, Difference, Run, Side
from tracer.model import Finding, Site, Snapshot
from tracer.text import format_duration

_SIGMAS = 3.0
_FACTOR = 1.3  # two runs never have quite the same load
_SIMILAR = "The stacks are similar, not the same."
_BY_MODULE = "Its function has no name, so it was matched by its library and its callers."


class _Leak(NamedTuple):
    """One leak's findings in each run."""

    old: list[Finding]
    new: list[Finding]
    signatures: set[Signature]
    note: str | None = None


def compare(old_path: str, old: Snapshot, new_path: str, new: Snapshot) -> Comparison:
    common = build_ids(old.sites) & build_ids(new.sites)

    def signatures(finding: Finding) -> set[Signature]:
        return {signature(site.stack, common) for site in finding.sites}

    leaks = [_Leak([finding], [], signatures(finding)) for finding in old.findings or group(old.sites)]
    leaks += [_Leak([], [finding], signatures(finding)) for finding in new.findings or group(new.sites)]
    leaks = _join_similar(_join(_join(leaks, lambda whole: whole), Signature.head))
    quiet_old, quiet_new = _quiet_sites(old, common), _quiet_sites(new, common)
    differences = [
        _difference(leak, _sites(leak.old, leak, quiet_old), _sites(leak.new, leak, quiet_new), old, new)
        for leak in leaks
    ]
    return Comparison(_run(old_path, old), _run(new_path, new), tuple(sorted(differences, key=_order)))


def _run(path: str, run: Snapshot) -> Run:
    return Run(path, run.target, run.started, run.seconds, run.blind_spots, run.smallest_leak, run.suppressed)


def _order(difference: Difference) -> tuple[int, float]:
    unit = DESCRIPTOR_BYTES if difference.kind == "fd" else 1
    return CHANGES.index(difference.change), -unit * max(difference.old.rate, difference.new.rate)


def _merged(leaks: Sequence[_Leak], note: str | None = None) -> _Leak:
    return _Leak(
        [finding for leak in leaks for finding in leak.old],
        [finding for leak in leaks for finding in leak.new],
        {each for leak in leaks for each in leak.signatures},
        note,
    )


def _join(leaks: list[_Leak], key: Callable[[Signature], Signature]) -> list[_Leak]:
    """Join the leaks that are still in one run only to those of the other run with the same key."""
    done = [leak for leak in leaks if leak.old and leak.new]
    single = [leak for leak in leaks if not (leak.old and leak.new)]
    holders: dict[Signature, set[int]] = defaultdict(set)
    for index, leak in enumerate(single):
        for each in leak.signatures:
            holders[key(each)].add(index)
    parts = {index: {index} for index in range(len(single))}
    for indices in holders.values():
        if len({bool(single[index].old) for index in indices}) == 2:
            part = {member for index in indices for member in parts[index]}
            parts.update(dict.fromkeys(part, part))
    distinct = {min(part): part for part in parts.values()}
    return done + [_merged([single[index] for index in sorted(part)]) for part in distinct.values()]


def _join_similar(leaks: list[_Leak]) -> list[_Leak]:
    result = [leak for leak in leaks if leak.old and leak.new]
    only_old = [(leak, _beginnings(leak)) for leak in leaks if not leak.new]
    for leak in (leak for leak in leaks if not leak.old):
        own = _beginnings(leak)
        for index, (other, theirs) in enumerate(only_old):
            if any(first.resembles(second) for first in own for second in theirs):
                result.append(_merged([other, leak], _SIMILAR))
                del only_old[index]
                break
        else:
            result.append(leak)
    return result + [leak for leak, _ in only_old]


def _beginnings(leak: _Leak) -> list[Signature]:
    """A few stacks are enough to recognise a leak that is spread over thousands."""
    return sorted(leak.signatures, key=lambda each: each.names)[:16]


def _quiet_sites(run: Snapshot, common: set[str]) -> dict[Signature, list[Site]]:
    sites = defaultdict(list)
    for site in run.sites:
        if site.verdict in ("steady", "undecided"):
            sites[signature(site.stack, common).head()].append(site)
    return sites


def _sites(findings: list[Finding], leak: _Leak, quiet: dict[Signature, list[Site]]) -> list[Site]:
    if findings:
        return [site for finding in findings for site in finding.sites]
    return [site for head in {each.head() for each in leak.signatures} for site in quiet.get(head, ())]


def _side(sites: list[Site]) -> Side:
    ranked = sorted(sites, key=lambda site: (suspicion(site), site.id))
    return Side(
        ranked[0].verdict if ranked else None,
        sum(site.blocks_per_second if site.stack.kind == "fd" else site.bytes_per_second for site in sites),
        combined_error(sites),
        sum(site.live_bytes for site in sites),
        sum(site.live_blocks for site in sites),
        tuple(site.id for site in ranked),
    )


def _difference(
    leak: _Leak, old_sites: list[Site], new_sites: list[Site], old: Snapshot, new: Snapshot
) -> Difference:
    before, after = _side(old_sites), _side(new_sites)
    finding = (leak.new or leak.old)[0]
    change: Change
    if leak.old and leak.new:
        change = "faster" if _exceeds(after, before) else "slower" if _exceeds(before, after) else "unchanged"
        unnamed = any(each.names and each.names[0].startswith(UNNAMED) for each in leak.signatures)
        note = leak.note or (_BY_MODULE if unnamed else None)
    elif leak.new:
        change, note = "new", _doubt(finding, new, before, old, "OLD")
    else:
        note = _doubt(finding, old, after, new, "NEW")
        change = "unconfirmed" if note else "fixed"
    return Difference(change, finding.kind, finding.frames, before, after, note)


def _exceeds(first: Side, second: Side) -> bool:
    noise = math.hypot(first.rate_error, second.rate_error)
    return first.rate > _FACTOR * second.rate and first.rate - second.rate > _SIGMAS * noise


def _doubt(finding: Finding, leaking: Snapshot, side: Side, other: Snapshot, name: str) -> str | None:
    """Why the other run may have this leak too, although it gave no such verdict."""
    blocks_due = finding.blocks_per_second * other.seconds
    if blocks_due < SAMPLES_NEEDED and other.seconds < 0.8 * leaking.seconds:
        return f"{name} lasted {format_duration(other.seconds)}, too short to show a leak of this rate."
    scale = min(1, other.seconds / leaking.seconds) if leaking.seconds else 1
    held, due = (
        (side.live_blocks, finding.live_blocks)
        if finding.kind == "fd"
        else (side.live_bytes, finding.live_bytes)
    )
    if side.verdict == "undecided" and held > 0.1 * due * scale:
        return f"In {name} it holds memory, and the evidence was too little for a verdict."
    if side.verdict == "steady" and held > 0.5 * due * scale and other.scanned is None:
        return f"In {name} it grew about as much, then stopped; that may only be the end of its load."
    return None
