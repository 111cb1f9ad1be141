"""Lists the pages that glibc's malloc_trim would give back, by following the lists that it follows.

It goes through each arena's bins of free chunks, and drops the whole pages inside every chunk. Then it
cuts the main heap's top chunk off. Chunks in a thread's cache or a fastbin are small, and are left out here.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tracer.heap.allocators.glibc_state import Malloc
from tracer.heap.ranges import Range
from tracer.target.maps import PAGE

_HEAD = struct.Struct("<8xQQ")  # of a free chunk: its size, and the next in its bin
_KEPT_BYTES = 48  # at a free chunk's start, for its links
_FLAGS = 7
# The unsorted bin, and those whose chunks are large enough to hold a whole page.
_BINS = (1, *range(99, 128))
_MOST_CHUNKS = 500_000  # a second's work; the lists change while they are read, and may then have no end


def _inner_pages(chunk: int, size: int) -> Range:
    return Range(-(-(chunk + _KEPT_BYTES) // PAGE) * PAGE, (chunk + (size & ~_FLAGS)) // PAGE * PAGE)


def trimmable_pages(malloc: Malloc) -> Iterator[Range]:
    """Resident or not. A range may be empty."""
    memory, seen = malloc.memory, set[int]()
    for arena in malloc.arenas():
        for index in _BINS:
            # A bin is two links that follow `top` and `last_remainder`, and counts as a chunk in its ring.
            head = arena + malloc.top_offset + 16 * (index - 1)
            chunk = memory.word(head + 16)
            while chunk != head and chunk not in seen and len(seen) < _MOST_CHUNKS:
                seen.add(chunk)
                if len(data := memory.read(chunk, _HEAD.size)) < _HEAD.size:
                    break
                size, following = _HEAD.unpack(data)
                yield _inner_pages(chunk, size)
                chunk = following
    if top := memory.word(malloc.main_arena + malloc.top_offset):
        yield _inner_pages(top, memory.word(top + 8))
