"""Estimates what `leaktop trim` would return, and for how long it would keep malloc busy."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

from tracer.heap import LiveMemory
from tracer.heap.allocators.glibc_bins import trimmable_pages
from tracer.heap.allocators.glibc_state import find_malloc
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.mappings import anonymous_ranges
from tracer.heap.ranges import merged, within
from tracer.target.modules import Module
from tracer.target.pagemap import Pagemap
from tracer.target.process import Process

_log = logging.getLogger(__name__)

# Rough prices of madvise: the kernel frees a page in under a microsecond, and each call flushes the TLB.
_BYTES_PER_SECOND = 5e9
_SECONDS_PER_CALL = 2e-6


class Returnable(NamedTuple):
    size: int
    seconds: float


def estimate_returnable(process: Process, modules: Sequence[Module]) -> Returnable | None:
    """None unless glibc's malloc can be read. Nothing is brought back from swap."""
    try:
        with LiveMemory(process, modules) as memory, Pagemap(process) as pagemap:
            if not (malloc := find_malloc(memory)):
                return None
            claimed = merged(pages for pages in trimmable_pages(malloc) if pages.start < pages.end)
            ranges = within(claimed, anonymous_ranges(memory.mappings()))
            size = sum(pagemap.anonymous_bytes(start, end) for start, end, _ in ranges)
    except HeapUnreadable as error:
        _log.info("what a trim would return is not known: %s", error)
        return None
    return Returnable(size, size / _BYTES_PER_SECOND + len(ranges) * _SECONDS_PER_CALL)
