"""What the scan needs of an allocator. docs/heap.md has the checklist for adding one."""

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


class Allocator(Protocol):
    def lay_out(self, native: NativeScan, taken: Sequence[Range]) -> Layout:
        """Where its blocks lie now. `taken` are the areas of the allocators before it.

        It opens its part of native/heap/allocators, and puts that into its areas. Raises HeapUnreadable.
        """

    def was_laid_out_well(self, native: NativeScan) -> bool:
        """After the walk. If not, the heap is laid out and walked again, with what has been learnt."""
