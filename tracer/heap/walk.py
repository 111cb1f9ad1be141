"""Has every allocator list its blocks. The target is not paused."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.heap.allocators.finding import Allocators, find_allocators
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.base import Memory
from tracer.heap.native import Area, NativeScan
from tracer.heap.python.heap import PythonHeap
from tracer.heap.ranges import HIGHEST_ADDRESS, Range, merged, whole_pages
from tracer.target.maps import Mapping

_ATTEMPTS = 3  # an arena may give a heap back, or the target may be inside malloc, just as it is read


class WalkedHeap(NamedTuple):
    native: NativeScan
    areas: Sequence[Area]
    private: Sequence[Range]  # the allocators' own variables
    mappings: Sequence[Mapping]  # from just before the walk
    foreign: Sequence[str]  # modules with a malloc that cannot be read
    blind_spots: tuple[BlindSpot, ...]
    python: PythonHeap | None
    bookkeeping: Sequence[Range]  # the allocators' own pages
    reserved_bytes: int  # of the areas: mere addresses

    @property
    def pages(self) -> list[Range]:
        return merged([*(whole_pages(Range(area.start, area.end)) for area in self.areas), *self.bookkeeping])

    @property
    def bytes(self) -> int:
        """Blocks, free space and overhead."""
        return sum(area.end - area.start for area in self.areas) - self.reserved_bytes


def _kept_apart(areas: Sequence[Area]) -> list[Area]:
    """Sorted, and cut so that none reaches into the next, whatever a damaged allocator claims."""
    ordered = sorted(areas)
    limits = [area.start for area in ordered[1:]] + [HIGHEST_ADDRESS]
    cut = (
        area._replace(end=min(area.end, limit), reach=min(area.reach, limit))
        for area, limit in zip(ordered, limits)
    )
    return [area for area in cut if area.start < area.end]


def _walk_once(
    memory: Memory, allocators: Allocators, native: NativeScan, allowance: int
) -> WalkedHeap | None:
    mappings = memory.mappings()
    areas: list[Area] = []
    private: list[Range] = []
    bookkeeping: list[Range] = []
    spots = allocators.blind_spots
    for allocator in allocators.readable:
        layout = allocator.lay_out(native, [whole_pages(Range(area.start, area.end)) for area in areas])
        areas += layout.areas
        private += layout.private
        bookkeeping += layout.bookkeeping
        spots += layout.blind_spots
    if not areas and (unread := next((spot for spot in spots if spot.could_hide_leak), None)):
        raise HeapUnreadable(unread)
    areas = _kept_apart(areas)
    modules = merged(Range(*span) for module in memory.modules for span in module.spans)
    runtime = allocators.python
    if broken_at := native.take_picture(areas, modules, allowance, runtime.setup if runtime else ()):
        raise HeapUnreadable(causes.HEAP_INCONSISTENT(address=broken_at))
    learnt = [allocator.after_walk(native) for allocator in allocators.readable]
    if any(each.must_repeat for each in learnt):
        return None
    python = PythonHeap(memory, runtime, native) if runtime else None
    spots += python.blind_spots if python else ()
    reserved = sum(each.reserved_bytes for each in learnt)
    return WalkedHeap(
        native, areas, private, mappings, allocators.foreign, tuple(spots), python, bookkeeping, reserved
    )


@contextlib.contextmanager
def walked(
    memory: Memory,
    keep_going: Callable[[int], bool] = lambda _: True,
    pointer_allowance: int = 0,
    allocators: Allocators | None = None,
) -> Iterator[WalkedHeap]:
    """With no allowance of bytes for pointers, only malloc's blocks are listed. Raises HeapUnreadable.

    `allocators` take the place of those that the target has.
    """
    memory.source()  # its complaint is the more telling one
    allocators = allocators or find_allocators(memory, only_malloc=not pointer_allowance)
    failures = 0
    while True:
        with NativeScan(memory, keep_going) as native:
            try:
                heap = _walk_once(memory, allocators, native, pointer_allowance)
            except HeapUnreadable as error:
                failures += 1
                if error.spot.code != causes.HEAP_INCONSISTENT.code:
                    raise
                if memory.has_swap():
                    raise HeapUnreadable(causes.HEAP_IN_SWAP()) from None
                if failures == _ATTEMPTS or memory.is_still:
                    raise
                continue
            if heap:
                yield heap
                return
