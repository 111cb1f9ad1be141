"""Stands in for an allocator that cannot be walked, with some blocks that the trace has recorded.

All other memory is then a root, the allocator's free space and its other blocks included. That misses some
losses, and invents none.
"""

from __future__ import annotations

from collections.abc import Sequence

from tracer.heap.allocators.base import Layout, Walked
from tracer.heap.native import ONE_PIECE, Area, NativeScan
from tracer.heap.ranges import Range

_WORD = 8


class Traced:
    def __init__(self, blocks: Sequence[Range]) -> None:
        self._blocks = blocks

    def lay_out(self, native: NativeScan, taken: Sequence[Range]) -> Layout:
        allocator = native.ask("traced_open", 1)[0]
        # Every allocator rounds a block up to whole words at least.
        spans = ((start, start + -(-max(end - start, 1) // _WORD) * _WORD) for start, end, _ in self._blocks)
        areas = [
            Area(start, end, end, ONE_PIECE, 0, allocator, 0) for start, end in spans if start % _WORD == 0
        ]
        return Layout(areas, private=())

    def after_walk(self, native: NativeScan) -> Walked:
        return Walked()
