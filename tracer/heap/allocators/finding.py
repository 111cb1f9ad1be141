"""Finds the allocators that a process uses."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.errors import MalformedFile
from tracer.heap.allocators.base import Allocator
from tracer.heap.allocators.glibc import Glibc
from tracer.heap.allocators.glibc_state import GLIBC_MODULES, find_malloc, has_malloc
from tracer.heap.allocators.jemalloc import Jemalloc
from tracer.heap.allocators.jemalloc_state import has_jemalloc
from tracer.heap.allocators.pymalloc import Pymalloc
from tracer.heap.caching import per_file
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.base import Memory
from tracer.heap.python.runtime import Runtime, find_runtime
from tracer.target.elf import Elf


class Allocators(NamedTuple):
    readable: list[Allocator]
    foreign: list[str]  # the modules that have a malloc which cannot be read
    python: Runtime | None = None
    unread_pythons: Sequence[BlindSpot] = ()

    @property
    def blind_spots(self) -> list[BlindSpot]:
        second = [causes.SECOND_MALLOC(module=" and ".join(self.foreign))] if self.foreign else []
        return [*second, *self.unread_pythons]


@per_file
def _exports_malloc(elf: Elf) -> bool:
    with contextlib.suppress(MalformedFile):
        return bool(elf.dynamic_symbols().defined(["malloc"]))
    return False


def find_allocators(memory: Memory, only_malloc: bool) -> Allocators:
    """Raises HeapUnreadable unless the heap that matters can be read. A program may have no heap at all."""
    malloc = find_malloc(memory)
    with_jemalloc = [module for module in memory.modules if has_jemalloc(module.elf)]
    foreign = [
        module.name
        for module in memory.modules
        if not (re.match(GLIBC_MODULES, module.name) or has_malloc(module.elf) or module in with_jemalloc)
        and _exports_malloc(module.elf)
    ]
    # jemalloc's areas are known exactly, so it comes before those that must search for theirs.
    mallocs: list[Allocator] = [Jemalloc(memory, with_jemalloc)] if with_jemalloc else []
    # Even an unused glibc has its list of FILEs, which must not hold them.
    if malloc and (mallocs or malloc.arena_bytes() or malloc.mapped()[0]):
        mallocs.append(Glibc(malloc))
    if mallocs:
        python, unread = (None, []) if only_malloc else find_runtime(memory)
        return Allocators([*mallocs, *([Pymalloc(memory)] if python else [])], foreign, python, unread)
    if foreign:
        raise HeapUnreadable(causes.FOREIGN_MALLOC(module=" and ".join(foreign)))
    if not malloc:
        raise HeapUnreadable(causes.HEAP_IN_SWAP() if memory.has_swap() else causes.NO_KNOWN_HEAP())
    return Allocators([], [])
