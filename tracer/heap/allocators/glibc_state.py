"""Finds malloc's private variables by their shape, since production builds have no symbols for them.

The shapes hold from glibc 2.28 on, shared or static. Nothing depends on a version number.
"""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracer.blind_spots import scan as causes
from tracer.errors import MalformedFile
from tracer.heap.caching import per_file
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.base import Memory
from tracer.heap.ranges import Range
from tracer.symbols.tables import symbol_tables
from tracer.target.elf import Elf, Segment
from tracer.target.maps import PAGE
from tracer.target.modules import Module

# struct malloc_par as the file has it: three thresholds of 128 KiB, arena_test and, some fields later,
# n_mmaps_max. The offsets that follow are from that last field.
_PARAMETERS = re.compile(
    re.escape(struct.pack("<4Q", *[128 << 10] * 3, 8)) + rb"(?s:....){3,12}?(\0\0\x01\0)"
)
_N_MMAPS, _AFTER_COUNTS = -4, 12

# struct malloc_state, from its field `top`. Before that come a lock, flags and, up to 2.42, the fastbins.
_BINS_END = 16 + 254 * 8
_NEXT = _BINS_END + 16
_SYSTEM_MEM = _NEXT + 24
_ARENA_END = _SYSTEM_MEM + 16
_FASTBINS = 10 * 8
_LONGEST_PREFIX = 16 + _FASTBINS
_TOP_OFFSETS = (_LONGEST_PREFIX, 8)
_LAST_BINS_TRIED = 256

# struct heap_info begins each heap of the other arenas: the arena, the previous heap, the size.
_HEAP_SIZE = 16
_NON_MAIN_ARENA = 4
_HEAP_ALIGNMENTS = (64 << 20, 8 << 20, 4 << 30)  # the last two with glibc.malloc.hugetlb=2
_MOST_ARENAS = 1 << 14

_SAFE_LINKING = b"unaligned tcache chunk detected"  # this message came with the mangled links
_LIBC = r"libc(\.so|-\d)"
GLIBC_MODULES = rf"{_LIBC}|libpthread[.-]|ld(-linux|-\d|\.so)"
_FIRST_FILES = ("_IO_2_1_stdin_", "_IO_2_1_stdout_", "_IO_2_1_stderr_")
_FILE_LINKS = (104, 184)  # in a FILE: the pointers to the next open one and to the previous


class Run(NamedTuple):
    """A run of chunks: `struct run` of native/heap/allocators/glibc.h."""

    start: int
    end: int
    base: int = 0
    size_field: int = 0
    top_field: int = 0  # 0 for an mmapped chunk
    arena_flag: int = 0


class _InFile(NamedTuple):
    """What a module's file tells of its malloc. Addresses are the file's."""

    data: Segment
    n_mmaps_max: int


class Malloc(NamedTuple):
    """One process's glibc malloc. Each method reads the present state."""

    memory: Memory
    module: Module
    n_mmaps_max: int  # the address of that field
    main_arena: int
    top_offset: int

    @property
    def _mmapped_mem(self) -> int:
        return (self.n_mmaps_max + _AFTER_COUNTS + 7) // 8 * 8

    @property
    def safe_linking(self) -> bool:
        return _has_safe_linking(self.module.elf)

    @property
    def file_list(self) -> list[Range]:
        """The words in glibc's data that lead into its list of FILEs."""
        links = (self.module.bias + link for link in _file_links(self.module.elf))
        return [Range(link, link + 8) for link in links]

    def mapped(self) -> tuple[int, int]:
        """The number of mmapped chunks, and their bytes."""
        return self.memory.word(self.n_mmaps_max + _N_MMAPS) & 0xFFFFFFFF, self.memory.word(self._mmapped_mem)

    def arenas(self) -> list[int]:
        return _ring(self.memory, self.main_arena, self.top_offset)

    def arena_bytes(self) -> int:
        return sum(self.memory.word(arena + self.top_offset + _SYSTEM_MEM) for arena in self.arenas())

    def fastbins(self) -> list[int]:
        has_fastbins = self.top_offset > _FASTBINS
        return [arena + self.top_offset - _FASTBINS for arena in self.arenas() if has_fastbins]

    def private_state(self) -> list[Range]:
        """What points into the heap without being the program's."""
        size = self.top_offset + _ARENA_END
        sbrk_base = Range(self._mmapped_mem + 16, self._mmapped_mem + 24)
        return [*(Range(arena, arena + size) for arena in self.arenas()), sbrk_base, *self.file_list]

    def main_run(self) -> Run | None:
        """The main heap, as it is if it lies in one stretch."""
        base, top_field = self.memory.word(self._mmapped_mem + 16), self.main_arena + self.top_offset
        end = base + self.memory.word(top_field + _SYSTEM_MEM)
        return Run(_aligned(base), end, base, top_field + _SYSTEM_MEM, top_field) if base else None

    def other_runs(self) -> Iterator[Run]:
        for arena in self.arenas()[1:]:
            yield from self._heaps(arena)

    def _heaps(self, arena: int) -> Iterator[Run]:
        word, top_field = self.memory.word, arena + self.top_offset
        info_size, top = arena % PAGE, word(top_field)
        candidates = (top // alignment * alignment for alignment in _HEAP_ALIGNMENTS)
        heap = next((address for address in candidates if word(address) == arena), 0)
        seen = set()
        while heap not in seen and word(heap) == arena:
            seen.add(heap)
            start = _aligned(top_field + _ARENA_END) if heap + info_size == arena else heap + info_size
            yield Run(
                start, heap + word(heap + _HEAP_SIZE), heap, heap + _HEAP_SIZE, top_field, _NON_MAIN_ARENA
            )
            heap = word(heap + 8)
        if arena - info_size not in seen:  # the first heap holds the arena
            raise HeapUnreadable(causes.HEAP_INCONSISTENT(address=arena))


def _aligned(address: int) -> int:
    return (address + 15) // 16 * 16


def _ring(memory: Memory, first: int, top_offset: int) -> list[int]:
    """Empty unless the list of arenas comes back to its start."""
    arenas = [first]
    while len(arenas) < _MOST_ARENAS and (following := memory.word(arenas[-1] + top_offset + _NEXT)):
        if following == first:
            return arenas
        arenas.append(following)
    return []


def _main_arena(memory: Memory, address: int, size: int) -> tuple[int, int] | None:
    """The arena in this data, and the offset of its `top`.

    An empty bin is two pointers to itself, and the last bin is never used. An arena that malloc has yet to
    set up is all zeros, but for the pointer that makes it a ring of one.
    """
    data = memory.read(address, size)
    words = np.frombuffer(data, "<u8", len(data) // 8)
    addresses = (address + 8 * np.arange(len(words))).astype(np.uint64)
    as_bin = addresses[:-1] - np.uint64(16)
    empty = np.flatnonzero((words[:-1] == as_bin) & (words[1:] == as_bin))
    for last_bin in reversed(empty[-_LAST_BINS_TRIED:].tolist()):
        top = address + 8 * last_bin + 16 - _BINS_END
        for top_offset in _TOP_OFFSETS:
            if _ring(memory, top - top_offset, top_offset):
                return top - top_offset, top_offset
    for top_offset in _TOP_OFFSETS:
        for index in np.flatnonzero(addresses - words == top_offset + _NEXT).tolist():
            if index >= _NEXT // 8 and not words[index - _NEXT // 8 : index].any():
                return int(words[index]), top_offset
    return None


@per_file
def _find_in_file(elf: Elf) -> _InFile | None:
    with contextlib.suppress(MalformedFile):
        for load in elf.loads:
            if found := load.writable and _PARAMETERS.search(elf.read_at(load.offset, load.file_size)):
                return _InFile(load, load.address + found.start(1))
    return None


@per_file
def _has_safe_linking(elf: Elf) -> bool:
    constants = (elf.read_at(each.offset, each.file_size) for each in elf.loads if not each.writable)
    with contextlib.suppress(MalformedFile):
        return any(_SAFE_LINKING in data for data in constants)
    return False


@per_file
def _file_links(elf: Elf) -> frozenset[int]:
    return frozenset(
        symbol.address + offset
        for table in symbol_tables(elf, lambda _: None)
        for name, symbol in table.defined(("_IO_list_all", *_FIRST_FILES)).items()
        for offset in (_FILE_LINKS if name in _FIRST_FILES else (0,))
    )


def has_malloc(elf: Elf) -> bool:
    """Whether the file has glibc's malloc in it."""
    return _find_in_file(elf) is not None


def find_malloc(memory: Memory) -> Malloc | None:
    """None if the process has no glibc. Of several copies, it is the one that holds the most."""
    shared = [module for module in memory.modules if re.match(_LIBC, module.name)]
    found = []
    for module in shared or memory.modules:
        if in_file := _find_in_file(module.elf):
            start = (module.bias + in_file.data.address) // 8 * 8
            if arena := _main_arena(memory, start, in_file.data.file_size):
                found.append(Malloc(memory, module, module.bias + in_file.n_mmaps_max, *arena))
    return max(found, key=Malloc.arena_bytes, default=None)
