"""Finds which findings of two runs are the same leak.

The surest sign is tried first, and each later one only on what is still alone: the whole stack, its innermost
functions, the owner, a stack that differs by inlining, and last, where a scan found no stack, the blocks'
type and size.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from tracer.analysis.compare.runs import IndexedRun
from tracer.analysis.compare.signatures import Signature
from tracer.model import Finding

_SIMILAR = "The stacks are similar, not the same."
_BY_SIZE = "One run has no stack for it, so it was matched by the type and size of its blocks."
_VAGUE = "Its caller has no name, so it was matched by its function and the size of its blocks."
_STACKS_COMPARED = 16  # are enough to recognise a leak that is spread over thousands
_SAME_SIZE = 0.1  # The mean size of one bug's blocks varies by less than this share.


class Leak(NamedTuple):
    """One leak's findings in each run."""

    old: list[Finding]
    new: list[Finding]
    signatures: frozenset[Signature]
    note: str | None = None

    @property
    def is_paired(self) -> bool:
        return bool(self.old and self.new)


def pair_leaks(old: IndexedRun, new: IndexedRun) -> list[Leak]:
    def signatures(finding: Finding, run: IndexedRun) -> frozenset[Signature]:
        return frozenset(run.signature(site.stack) for site in finding.sites)

    def owners(leak: Leak) -> Iterable[Hashable]:
        """By their paths in OLD."""
        counterparts = (old.owner_like(finding.owner) for finding in leak.new)
        return [
            *filter(None, (each.owner for each in leak.old)),
            *(each.path for each in counterparts if each),
        ]

    leaks = [Leak([finding], [], signatures(finding, old)) for finding in old.snapshot.findings]
    leaks += [Leak([], [finding], signatures(finding, new)) for finding in new.snapshot.findings]
    leaks = _join_by_key(leaks, lambda leak: leak.signatures)
    leaks = _join_by_key(leaks, lambda leak: map(Signature.head, leak.signatures))
    leaks = _join_by_key(leaks, owners, by_stack=False)
    leaks = _join_in_pairs(leaks, _have_similar_stacks, _SIMILAR)
    leaks = _join_in_pairs(leaks, _lose_like_blocks, _BY_SIZE)
    return _join_in_pairs(leaks, lambda *both: all(map(_is_unexplained, both)), None)


def _merged(leaks: Sequence[Leak], note: str | None = None) -> Leak:
    return Leak(
        [finding for leak in leaks for finding in leak.old],
        [finding for leak in leaks for finding in leak.new],
        frozenset().union(*(leak.signatures for leak in leaks)),
        note,
    )


def _join_by_key(
    leaks: list[Leak], keys: Callable[[Leak], Iterable[Hashable]], by_stack: bool = True
) -> list[Leak]:
    """Join the leaks that are still in one run only to those of the other run with a key in common."""
    result = [leak for leak in leaks if leak.is_paired]
    single = [leak for leak in leaks if not leak.is_paired]
    holders: dict[Hashable, set[int]] = defaultdict(set)
    for index, leak in enumerate(single):
        for key in keys(leak):
            holders[key].add(index)
    parts = {index: {index} for index in range(len(single))}
    for indices in holders.values():
        if len({bool(single[index].old) for index in indices}) == 2:
            part = {member for index in indices for member in parts[index]}
            parts.update(dict.fromkeys(part, part))
    for part in {min(part): part for part in parts.values()}.values():
        members = [single[index] for index in sorted(part)]
        joined = _merged(members)
        if not (by_stack and joined.is_paired and all(each.is_vague for each in joined.signatures)):
            result.append(joined)
        elif len(members) == 2 and math.isclose(*map(_block_size, members), rel_tol=_SAME_SIZE):
            result.append(joined._replace(note=_VAGUE))
        else:
            result += members
    return result


def _block_size(leak: Leak) -> float:
    (finding,) = leak.old or leak.new
    return finding.live_bytes / max(finding.live_blocks, 1)


def _join_in_pairs(
    leaks: list[Leak], are_alike: Callable[[Leak, Leak], bool], note: str | None
) -> list[Leak]:
    result = [leak for leak in leaks if leak.is_paired]
    only_old = [leak for leak in leaks if not leak.new]
    for leak in (leak for leak in leaks if not leak.old):
        index = next((index for index, other in enumerate(only_old) if are_alike(other, leak)), None)
        result.append(leak if index is None else _merged([only_old.pop(index), leak], note))
    return result + only_old


def _have_similar_stacks(old: Leak, new: Leak) -> bool:
    ours, theirs = map(_some_signatures, (old.signatures, new.signatures))
    return any(first.resembles(second) for first in ours for second in theirs)


@cache
def _some_signatures(signatures: frozenset[Signature]) -> list[Signature]:
    return sorted(signatures, key=lambda each: each.names)[:_STACKS_COMPARED]


def _lose_like_blocks(old: Leak, new: Leak) -> bool:
    before, after = old.old[0], new.new[0]
    if (before.sites and after.sites) or {before.verdict, after.verdict} != {"lost"}:
        return False
    return before.type == after.type and bool(before.type or set(before.sizes) & set(after.sizes))


def _is_unexplained(leak: Leak) -> bool:
    return all(finding.is_unexplained for finding in leak.old or leak.new)
