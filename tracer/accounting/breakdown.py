"""Sorts one process's resident memory by what it holds. The process is not stopped."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.accounting.arenas import python_arenas, runs_python
from tracer.blind_spots import BlindSpot, memory, scan
from tracer.footprint import Breakdown, Footprint
from tracer.heap import LiveMemory
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.mappings import anonymous_ranges, is_anonymous
from tracer.heap.native import Usage
from tracer.heap.ranges import Range, merged, whole_pages, within, without
from tracer.heap.stacks import find_control_blocks
from tracer.heap.walk import walked
from tracer.target.maps import GATE_PATH, TABLES_PATH, Mapping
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


def _walk(target: LiveMemory, keep_going: Callable[[], bool]) -> _Heap:
    with walked(target, lambda _: keep_going()) as heap:
        if heap.foreign:  # glibc's own heap is then a remnant
            raise HeapUnreadable(scan.FOREIGN_MALLOC(module=heap.foreign[0]))
        return _Heap(heap.native.usage(residence=True), heap.pages, heap.blind_spots)


def _stacks(target: LiveMemory, mappings: Sequence[Mapping], heap: _Heap | None) -> list[Range]:
    """A stack that the program has taken from malloc counts with the heap."""
    blocks = find_control_blocks(target, mappings)
    of_threads = within(
        merged(whole_pages(Range(each.stack_start, each.stack_end)) for each in blocks),
        anonymous_ranges(mappings),
    )
    main = [Range(mapping.start, mapping.end) for mapping in mappings if mapping.path == "[stack]"]
    return without([*main, *of_threads], heap.pages if heap else ())


def _breakdown(process: Process, target: LiveMemory, heap: _Heap | None, status: dict[str, int]) -> Breakdown:
    mappings = process.maps()
    files: Counter[str] = Counter()
    shared = python = gate = 0
    with Pagemap(process) as pagemap:
        for mapping in mappings:
            if mapping.path in (GATE_PATH, TABLES_PATH):
                gate += pagemap.resident_bytes(mapping)
            elif mapping.permissions[3] == "s" and _SHARED_MEMORY.match(mapping.path):
                shared += pagemap.resident_bytes(mapping)
            elif mapping.inode and not is_anonymous(mapping):
                files[mapping.path] += pagemap.resident_bytes(mapping)
        stacks = _stacks(target, mappings, heap)
        in_stacks = sum(pagemap.anonymous_bytes(start, end) for start, end, _ in stacks)
        heap_pages = heap.pages if heap else []
        in_heap = sum(pagemap.anonymous_bytes(start, end) for start, end, _ in heap_pages)
        if runs_python(mappings):
            arenas = python_arenas(target, [*heap_pages, *stacks])
            python = sum(pagemap.anonymous_bytes(start, end) for start, end, _ in arenas)
    # The process runs on between the readings, so each part takes no more than is left.
    left = status["VmRSS"] - sum(files.values()) - shared - gate - in_stacks
    in_heap = max(0, min(in_heap, left))
    python = max(0, min(python, left - in_heap))
    used = min(heap.usage.used_resident_bytes, in_heap) if heap else 0
    free = min(heap.usage.free_resident_bytes, in_heap - used) if heap else 0
    anonymous = max(0, left - in_heap - python)
    by_size = tuple((path, size) for path, size in files.most_common() if size)
    return Breakdown(used, free, in_heap - used - free, python, anonymous, in_stacks, shared, by_size, gate)


def break_down(
    process: Process, footprint: Footprint, swap_in: bool, keep_going: Callable[[], bool]
) -> tuple[Footprint, tuple[BlindSpot, ...]]:
    """The footprint with its heap and its breakdown, and the blind spots."""
    with LiveMemory(process, Modules(process).loaded, most_swap=math.inf if swap_in else 0) as target:
        try:
            heap = _walk(target, keep_going)
            spots = heap.blind_spots
        except HeapUnreadable as error:
            hint = " (--swap-in does so)" if error.spot.code == scan.HEAP_IN_SWAP.code else ""
            heap, spots = None, (memory.HEAP_NOT_MEASURED(reason=error.reason + hint),)
        status = sizes(process.read_file("status"))
        breakdown = _breakdown(process, target, heap, status)
    if huge := status.get("HugetlbPages"):
        spots += (memory.HUGETLB_PAGES(size=format_bytes(huge)),)
    return footprint._replace(
        resident_bytes=breakdown.total,
        private_bytes=footprint.private_bytes and min(footprint.private_bytes, breakdown.total),
        heap_in_use_bytes=heap.usage.used_bytes if heap else None,
        heap_free_bytes=heap.usage.free_bytes if heap else None,
        breakdown=breakdown,
    ), spots
