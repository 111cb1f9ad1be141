"""Sorts one process's resident memory by what it holds. The process is not stopped."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.accounting.arenas import python_arena_bytes, runs_python
from tracer.analysis.heap.glibc import HeapUnreadable, foreign_malloc, other_allocators
from tracer.analysis.heap.mappings import anonymous_ranges, control_blocks, is_anonymous
from tracer.analysis.heap.native import Usage
from tracer.analysis.heap.ranges import Range, merged, without
from tracer.analysis.heap.walk import pages_of, walk_heap
from tracer.blind_spots import BlindSpot, memory
from tracer.blind_spots.scan import from_sentences
from tracer.footprint import Breakdown, Footprint
from tracer.target.maps import Mapping
from tracer.target.memory import sizes
from tracer.target.modules import Modules
from tracer.target.pagemap import Pagemap
from tracer.target.process import Process
from tracer.text import format_bytes

_SHARED_MEMORY = re.compile(r"/dev/zero$|/dev/shm/|/SYSV|/memfd:|\[anon_shmem:")


class _Heap(NamedTuple):
    usage: Usage
    pages: list[Range]
    blind_spots: tuple[BlindSpot, ...]


def _walk(process: Process, swap_in: bool, keep_going: Callable[[], bool]) -> _Heap:
    if not swap_in and (swapped := sizes(process.read_file("status")).get("VmSwap")):
        raise HeapUnreadable(
            f"{format_bytes(swapped)} of the target is in swap, and reading it would bring that back "
            "(--swap-in does so)"
        )
    modules = Modules(process).loaded
    heap = walk_heap(process, modules, lambda _: keep_going(), swap_in)
    if others := other_allocators(modules, heap.malloc):  # glibc's own heap is then a remnant
        raise foreign_malloc(others[0])
    return _Heap(
        heap.native.usage(),
        merged(pages_of(heap.native.runs)),
        from_sentences(heap.blind_spots, checked=True),
    )


def _stacks(pagemap: Pagemap, mappings: Sequence[Mapping]) -> set[Mapping]:
    of_threads = {mapping for mapping, _ in control_blocks(mappings, pagemap.read_resident)}
    return of_threads | {mapping for mapping in mappings if mapping.path == "[stack]"}


def _breakdown(process: Process, heap: _Heap | None, status: dict[str, int]) -> Breakdown:
    mappings = process.maps()
    files: Counter[str] = Counter()
    shared = python = 0
    with Pagemap(process) as pagemap:
        for mapping in mappings:
            if mapping.permissions[3] == "s" and _SHARED_MEMORY.match(mapping.path):
                shared += pagemap.resident_bytes(mapping)
            elif mapping.inode and not is_anonymous(mapping):
                files[mapping.path] += pagemap.resident_bytes(mapping)
        stacks = _stacks(pagemap, mappings)
        in_stacks = sum(map(pagemap.resident_bytes, stacks))
        heap_pages = heap.pages if heap else []
        in_heap = sum(pagemap.anonymous_bytes(start, end) for start, end, _ in heap_pages)
        if runs_python(mappings):
            taken = [*heap_pages, *(Range(stack.start, stack.end) for stack in stacks)]
            python = python_arena_bytes(pagemap, without(anonymous_ranges(mappings), taken))
    # The process runs on between the readings, so each part takes no more than is left.
    left = status["VmRSS"] - sum(files.values()) - shared - in_stacks
    in_heap = max(0, min(in_heap, left))
    python = max(0, min(python, left - in_heap))
    used = min(heap.usage.used_resident_bytes, in_heap) if heap else 0
    free = min(heap.usage.free_resident_bytes, in_heap - used) if heap else 0
    anonymous = max(0, left - in_heap - python)
    by_size = tuple((path, size) for path, size in files.most_common() if size)
    return Breakdown(used, free, in_heap - used - free, python, anonymous, in_stacks, shared, by_size)


def break_down(
    process: Process, footprint: Footprint, swap_in: bool, keep_going: Callable[[], bool]
) -> tuple[Footprint, tuple[BlindSpot, ...]]:
    """The footprint with its heap and its breakdown, and the blind spots."""
    try:
        heap = _walk(process, swap_in, keep_going)
        spots = heap.blind_spots
    except HeapUnreadable as reason:
        heap, spots = None, (memory.HEAP_NOT_MEASURED(reason=reason),)
    status = sizes(process.read_file("status"))
    breakdown = _breakdown(process, heap, status)
    if huge := status.get("HugetlbPages"):
        spots += (memory.HUGETLB_PAGES(size=format_bytes(huge)),)
    return footprint._replace(
        resident_bytes=breakdown.total,
        private_bytes=footprint.private_bytes and min(footprint.private_bytes, breakdown.total),
        heap_in_use_bytes=heap.usage.used_bytes if heap else None,
        heap_free_bytes=heap.usage.free_bytes if heap else None,
        breakdown=breakdown,
    ), spots
