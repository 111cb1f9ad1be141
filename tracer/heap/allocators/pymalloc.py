"""Finds the arenas in which CPython keeps its small objects. It maps them itself, without malloc."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracer.heap.allocators.base import Layout, Walked
from tracer.heap.memory.base import Memory
from tracer.heap.memory.mappings import anonymous_ranges
from tracer.heap.native import Area, NativeScan, words
from tracer.heap.ranges import Range, without

_POOL_SIZES = (16384, 4096)  # the latter up to 3.9, and in later builds that have no radix tree
_POOLS_IN_AN_ARENA = 64
_GRANULE_BITS = 4
_MOST_ARENAS = 1 << 20  # 256 GB at the least


def find_arenas(
    memory: Memory, native: NativeScan, taken: Sequence[Range] = (), stride: int = 1
) -> tuple[list[Range], int]:
    """The part of each arena that has been cut into pools, and the size of those. It suits any version.

    A `stride` above 1 is that much quicker where there are no arenas, and can miss one with fewer pools.
    """
    mappings = [each for each in memory.mappings() if each.path != "[heap]"]
    where = words(each[:2] for each in without(anonymous_ranges(mappings), taken))
    found = np.zeros((_MOST_ARENAS, 2), np.uint64)
    for pool_size in _POOL_SIZES:
        search = words([where.ctypes.data, len(where), found.ctypes.data, len(found), stride, 0])
        native.call("pymalloc_find_arenas", pool_size, search)
        if search[-1]:
            break
    return [Range(start, end) for start, end in found[: search[-1]].tolist()], pool_size


class Pymalloc:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def lay_out(self, native: NativeScan, taken: Sequence[Range]) -> Layout:
        """Its own tables point only to pools' headers, which are no blocks. So none needs to be private."""
        arenas, pool_size = find_arenas(self._memory, native, taken)
        allocator = native.ask("pymalloc_open", 1, pool_size)[0]
        most = _POOLS_IN_AN_ARENA * pool_size
        return Layout(
            [
                Area(start, end, max(end, start + most), _GRANULE_BITS, 0, allocator, 0)
                for start, end, _ in arenas
            ],
            private=(),
        )

    def after_walk(self, native: NativeScan) -> Walked:
        return Walked()
