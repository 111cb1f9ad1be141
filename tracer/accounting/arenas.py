"""Measures the arenas of CPython's small objects, for the commands that do not scan."""

from __future__ import annotations

from collections.abc import Sequence

from tracer.heap.allocators.pymalloc import find_arenas
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.base import Memory
from tracer.heap.native import NativeScan
from tracer.heap.ranges import Range, merged
from tracer.target.maps import Mapping

# Beyond this much memory, the search for arenas takes longer strides, so that it stays at some milliseconds.
_BYTES_FOR_EACH_STRIDE = 64 << 20
_LONGEST_STRIDE = 63  # pools; a longer one could pass over a full arena


def runs_python(mappings: Sequence[Mapping]) -> bool:
    return any("python" in mapping.path.rpartition("/")[2] for mapping in mappings if mapping.executable)


def python_arenas(memory: Memory, taken: Sequence[Range] = ()) -> list[Range]:
    """The parts of the arenas that have been used. None are found in memory that cannot be read."""
    stride = 1 + memory.private_bytes // _BYTES_FOR_EACH_STRIDE
    try:
        with NativeScan(memory, lambda _: True) as native:
            return merged(find_arenas(memory, native, taken, min(stride, _LONGEST_STRIDE))[0])
    except HeapUnreadable:
        return []
