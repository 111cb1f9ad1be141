"""Finds malloc's private variables by their shape, since production builds have no symbols for them.

The shapes hold from glibc 2.28 on, shared or static. Nothing depends on a version number.
"""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracer.analysis.heap.ranges import Range
from tracer.errors import LeaktopError, MalformedFile
from tracer.symbols.tables import symbol_tables
from tracer.target.elf import Elf
from tracer.target.maps import PAGE
from tracer.target.modules import Module
from tracer.target.process import Process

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

# struct heap_info begins each heap of the other arenas: the arena, the previous heap, the size.
_HEAP_SIZE = 16
_NON_MAIN_ARENA = 4
_HEAP_ALIGNMENTS = (64 << 20, 8 << 20, 4 << 30)  # the last two with glibc.malloc.hugetlb=2
_MOST_ARENAS = 1 << 14

_SAFE_LINKING = b"unaligned tcache chunk detected"  # this message came with the mangled links
_LIBC = re.compile(r"libc(\.so|-\d)")
_LOADER = re.compile(r"ld(-|\.so)")
_FIRST_FILES = ("_IO_2_1_stdin_", "_IO_2_1_stdout_", "_IO_2_1_stderr_")
_FILE_LINKS = (104, 184)


class HeapUnreadable(LeaktopError):
    """Says why, in a clause that can follow a colon."""


def inconsistent(address: int) -> HeapUnreadable:
    return HeapUnreadable(
        f"the heap is inconsistent at {address:#x} (corrupt, or the target is stopped inside malloc)"
    )


def foreign_malloc(owner: str) -> HeapUnreadable:
    return HeapUnreadable(f"the target's malloc is that of {owner}, and only glibc's heap can be read")


class Run(NamedTuple):
    """A run of chunks: the first fields of `struct region` in native/heap/heap.h."""

    start: int
    end: int
    base: int = 0
    size_field: int = 0  # 0 for an mmapped chunk
    arena_flag: int = 0


class Malloc(NamedTuple):
    """One process's glibc malloc. Each method reads the present state."""

    process: Process
    module: Module
    n_mmaps_max: int  # the address of that field
    main_arena: int
    top_offset: int
    safe_linking: bool
    file_list: tuple[Range, ...]  # the words in glibc's data that lead into its list of FILEs

    def _word(self, address: int) -> int:
        return self.process.read_word(address) or 0

    @property
    def _mmapped_mem(self) -> int:
        return (self.n_mmaps_max + _AFTER_COUNTS + 7) // 8 * 8

    def mapped(self) -> tuple[int, int]:
        """The number of mmapped chunks, and their bytes."""
        return self._word(self.n_mmaps_max + _N_MMAPS) & 0xFFFFFFFF, self._word(self._mmapped_mem)

    def arenas(self) -> list[int]:
        return _ring(self.process, self.main_arena, self.top_offset)

    def arena_bytes(self) -> int:
        return sum(self._word(arena + self.top_offset + _SYSTEM_MEM) for arena in self.arenas())

    def fastbins(self) -> list[int]:
        has_fastbins = self.top_offset > _FASTBINS
        return [arena + self.top_offset - _FASTBINS for arena in self.arenas() if has_fastbins]

    def private_state(self) -> list[Range]:
        """What points into the heap without being the program's."""
        size = self.top_offset + _ARENA_END
        return [*(Range(arena, arena + size) for arena in self.arenas()), *self.file_list]

    def runs(self) -> list[Run]:
        main, *others = self.arenas() or [self.main_arena]
        base, size_field = self._word(self._mmapped_mem + 16), main + self.top_offset + _SYSTEM_MEM
        runs = [Run(_aligned(base), base + self._word(size_field), base, size_field)] if base else []
        for arena in others:
            runs += self._heaps(arena)
        return runs

    def _heaps(self, arena: int) -> Iterator[Run]:
        info_size, top = arena % PAGE, self._word(arena + self.top_offset)
        candidates = (top // alignment * alignment for alignment in _HEAP_ALIGNMENTS)
        heap = next((address for address in candidates if self._word(address) == arena), 0)
        seen = set()
        while heap not in seen and self._word(heap) == arena:
            seen.add(heap)
            start = heap + info_size
            if start == arena:
                start = _aligned(arena + self.top_offset + _ARENA_END)
            yield Run(start, heap + self._word(heap + _HEAP_SIZE), heap, heap + _HEAP_SIZE, _NON_MAIN_ARENA)
            heap = self._word(heap + 8)
        if arena - info_size not in seen:  # the first heap holds the arena
            raise inconsistent(arena)


def _aligned(address: int) -> int:
    return (address + 15) // 16 * 16


def _ring(process: Process, first: int, top_offset: int) -> list[int]:
    """Empty unless the list of arenas comes back to its start."""
    arenas = [first]
    while len(arenas) < _MOST_ARENAS and (following := process.read_word(arenas[-1] + top_offset + _NEXT)):
        if following == first:
            return arenas
        arenas.append(following)
    return []


def _main_arena(process: Process, address: int, size: int) -> tuple[int, int] | None:
    """The arena in this data, and the offset of its `top`. An empty bin is two pointers to itself."""
    data = process.read(address, size)
    words = np.frombuffer(data, "<u8", len(data) // 8)
    as_bin = (address - 16 + 8 * np.arange(len(words))).astype(np.uint64)
    empty = np.flatnonzero((words[:-1] == as_bin[:-1]) & (words[1:] == as_bin[:-1]))
    for last_bin in reversed(empty[-256:].tolist()):  # the last bin is never used
        top = address + 8 * last_bin + 16 - _BINS_END
        for top_offset in (_LONGEST_PREFIX, 8):
            if _ring(process, top - top_offset, top_offset):
                return top - top_offset, top_offset
    return None


def _file_list(module: Module, elf: Elf) -> tuple[Range, ...]:
    links = set()
    for table in symbol_tables(elf, lambda _: None):
        for name, symbol in table.defined(("_IO_list_all", *_FIRST_FILES)).items():
            offsets = _FILE_LINKS if name in _FIRST_FILES else (0,)
            links |= {module.bias + symbol.address + offset for offset in offsets}
    return tuple(Range(link, link + 8) for link in links)


def _malloc_in(process: Process, module: Module, elf: Elf) -> Malloc | None:
    for load in elf.loads:
        found = load.writable and _PARAMETERS.search(elf.read_at(load.offset, load.file_size))
        start = module.bias + load.address
        if found and (arena := _main_arena(process, start // 8 * 8, load.file_size)):
            constants = (elf.read_at(each.offset, each.file_size) for each in elf.loads if not each.writable)
            safe_linking = any(_SAFE_LINKING in data for data in constants)
            return Malloc(
                process, module, start + found.start(1), *arena, safe_linking, _file_list(module, elf)
            )
    return None


def other_allocators(modules: Sequence[Module], malloc: Malloc | None = None) -> list[str]:
    """The modules that export a malloc of their own."""
    names = []
    for module in modules:
        if not (
            _LIBC.match(module.name) or _LOADER.match(module.name) or (malloc and malloc.module is module)
        ):
            with contextlib.suppress(MalformedFile):
                names += [module.name] * len(module.elf.dynamic_symbols().defined(["malloc"]))
    return names


def find_malloc(process: Process, modules: Sequence[Module]) -> Malloc | None:
    """None if the process has no glibc, or has never used its malloc."""
    shared = [module for module in modules if _LIBC.match(module.name)]
    found = []
    for module in shared or modules:
        with contextlib.suppress(MalformedFile):
            if malloc := _malloc_in(process, module, module.elf):
                found.append(malloc)
    return max(found, key=Malloc.arena_bytes, default=None)
