"""Compares two runs: which leaks came, went or changed their pace, and which owners changed their size.

`signatures` recognises a stack in another build, and `pairing` a leak. `pace` judges a leak that both runs
have. `absence` asks whether a run that lacks one would have shown it. `owners` compares the last scans.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracer.analysis.compare import absence, pace
from tracer.analysis.compare.owners import compare_losses, compare_owners
from tracer.analysis.compare.pairing import Leak, pair_leaks
from tracer.analysis.compare.runs import IndexedRun, changed_builds, index_runs, sites_of
from tracer.analysis.findings import DESCRIPTOR_BYTES, combined_error, suspicion
from tracer.comparison import CHANGES, Change, Comparison, Difference, Run, Side
from tracer.model import LEAKING, Finding, Snapshot


def compare(old_path: str, old: Snapshot, new_path: str, new: Snapshot) -> Comparison:
    before, after = index_runs(old, new)
    differences = [_difference(leak, before, after) for leak in pair_leaks(before, after)]
    return Comparison(
        _run(old_path, old),
        _run(new_path, new),
        tuple(sorted(differences, key=_order)),
        changed_builds(before, after),
        compare_owners(old.heap, new.heap) if old.heap and new.heap else None,
        compare_losses(old.heap, new.heap) if old.heap and new.heap else None,
    )


def _run(path: str, run: Snapshot) -> Run:
    facts = {name: getattr(run, name) for name in Run._fields if name != "path"}
    return Run(path, **facts)


def _order(difference: Difference) -> tuple[int, float]:
    unit = DESCRIPTOR_BYTES if difference.kind == "fd" else 1
    return CHANGES.index(difference.change), -unit * max(difference.old.rate, difference.new.rate)


def _difference(leak: Leak, old: IndexedRun, new: IndexedRun) -> Difference:
    before = _leaking_side(leak.old) if leak.old else _quiet_side(leak.new, new, old)
    after = _leaking_side(leak.new) if leak.new else _quiet_side(leak.old, old, new)
    change: Change
    if leak.old and leak.new:
        change, note = pace.judge(leak, old, new, before, after)
        note = " ".join(filter(None, (note, leak.note))) or None
    elif leak.new:
        change, note = "new", absence.doubt(leak.new, new, old)
    else:
        note = absence.doubt(leak.old, old, new)
        change = "unconfirmed" if note else "fixed"
    findings = [*leak.new, *leak.old]
    owner = next((finding.owner for finding in findings if finding.owner), None)
    named = next((finding for finding in findings if finding.frames), findings[0])
    return Difference(change, named._replace(owner=owner), before, after, note)


def _leaking_side(findings: Sequence[Finding]) -> Side:
    sites = sorted(sites_of(findings), key=suspicion)
    return Side(
        min((finding.verdict for finding in findings), key=LEAKING.index),
        sum(each.blocks_per_second if each.kind == "fd" else each.bytes_per_second for each in findings),
        sum(finding.rate_error for finding in findings),
        sum(finding.live_bytes for finding in findings),
        sum(finding.live_blocks for finding in findings),
        tuple(site.id for site in sites),
        sum(site.allocated_blocks for site in sites) or None,
        pace.leaked_share(sites),
        sum(each.piled_bytes or 0 for each in findings if each.owner and each.verdict == "growing") or None,
    )


def _quiet_side(findings: Sequence[Finding], leaking: IndexedRun, other: IndexedRun) -> Side:
    """What the same code, or else the same owner, holds in the run that has no such finding."""
    alike = other.sites_like(leaking.signature(site.stack) for site in sites_of(findings))
    quiet = [site for site in alike if site.verdict not in LEAKING]
    calls = sum(site.allocated_blocks for site in quiet) or None
    owner = other.owner_like(findings[0].owner)
    if holding := sorted((site for site in quiet if site.live_blocks), key=suspicion):
        return Side(
            holding[0].verdict,
            sum(
                site.blocks_per_second if site.stack.kind == "fd" else site.bytes_per_second
                for site in holding
            ),
            combined_error(holding),
            sum(site.live_bytes for site in holding),
            sum(site.live_blocks for site in holding),
            tuple(site.id for site in holding),
            calls,
            owner_bytes=owner.bytes if owner else None,
        )
    if owner:
        rate = owner.bytes_per_second or 0.0
        return Side(owner.verdict, rate, owner.rate_error, 0, 0, (), calls, owner_bytes=owner.bytes)
    return Side(None, 0, 0, 0, 0, (), calls)
