"""What the scan needs of an allocator. docs/internals/heap.md has the checklist for adding one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tracer.blind_spots import BlindSpot
from tracer.heap.native import Area, NativeScan
from tracer.heap.ranges import Range


class Layout(NamedTuple):
    areas: Sequence[Area]
    private: Sequence[Range]  # its own variables: they point into its areas without holding anything
    blind_spots: Sequence[BlindSpot] = ()
    bookkeeping: Sequence[Range] = ()  # the whole pages that it has for itself, outside its areas


class Walked(NamedTuple):
    """What an allocator has learnt from the walk."""

    must_repeat: bool = False  # the heap is then laid out and walked again
    reserved_bytes: int = 0  # of its areas: mere addresses, which are neither free space nor overhead


class Allocator(Protocol):
    def lay_out(self, native: NativeScan, taken: Sequence[Range]) -> Layout:
        """Where its blocks lie now. `taken` are the areas of the allocators before it.

        It opens its part of native/heap/allocators, and puts that into its areas. Raises HeapUnreadable.
        """

    def after_walk(self, native: NativeScan) -> Walked: ...
