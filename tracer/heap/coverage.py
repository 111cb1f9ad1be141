"""Measures what share of a process's private memory a scan has judged, and what the rest is."""

from __future__ import annotations

from collections.abc import Sequence

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.heap.memory.base import Memory
from tracer.heap.memory.mappings import gate_ranges, may_hold_pointers
from tracer.heap.ranges import Range, merged, whole_pages, within, without
from tracer.heap.stacks import Stack
from tracer.heap.walk import WalkedHeap
from tracer.model import Coverage
from tracer.text import format_bytes

_NOTABLE_BYTES = 4 << 20  # a runtime has less than this outside its heap

_ANONYMOUS, _GLOBALS = "anonymous memory outside the heap", "global variables"
# A program cannot keep a pool of blocks in these, so however large they are, they hide no leak.
_STACKS, _CONSTANTS = "thread stacks", "relocated constants"


def measure_coverage(memory: Memory, heap: WalkedHeap, stacks: Sequence[Stack]) -> Coverage:
    """An allocator's free space and its own tables count as judged: they are known to hold no block."""
    private = [each for each in heap.mappings if each.permissions[3] == "p" and may_hold_pointers(each)]
    left = without((Range(each.start, each.end) for each in private), gate_ranges(heap.mappings))
    writable = [Range(each.start, each.end) for each in private if each.permissions[1] == "w"]
    in_modules = [whole_pages(Range(*span)) for module in memory.modules for span in module.spans]

    def take(ranges: Sequence[Range]) -> int:
        nonlocal left
        taken, left = merged(within(left, ranges)), without(left, ranges)
        return heap.native.ask("residence_measure", 1, *heap.native.lend(each[:2] for each in taken))[0]

    judged = take(heap.pages)
    rest = {
        _STACKS: take([whole_pages(Range(stack.start, stack.end)) for stack in stacks]),
        _GLOBALS: take(within(in_modules, writable)),
        _CONSTANTS: take(in_modules),
    }
    # Pages that were only read look like the target's own here, but not in the kernel's total.
    rest[_ANONYMOUS] = min(take(left), max(memory.private_bytes - judged - sum(rest.values()), 0))
    return Coverage(
        judged, tuple(sorted(((what, size) for what, size in rest.items() if size), key=lambda row: -row[1]))
    )


def if_mostly_unjudged(coverage: Coverage) -> list[BlindSpot]:
    doubtful = [(what, size) for what, size in coverage.rest if what in (_ANONYMOUS, _GLOBALS)]
    if sum(size for _, size in doubtful) <= max(coverage.judged_bytes, _NOTABLE_BYTES):
        return []
    what, size = doubtful[0]
    return [
        causes.MOSTLY_UNJUDGED(
            share=f"{coverage.share:.0%}" if coverage.share >= 0.01 else "under 1%",
            total=format_bytes(coverage.private_bytes),
            size=format_bytes(size),
            what=what,
        )
    ]
