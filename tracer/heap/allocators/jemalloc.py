"""Gathers the areas of every copy of jemalloc 5. native/heap/allocators/jemalloc.h has the layout."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Sequence

import numpy as np

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.heap.allocators.base import Layout, Walked
from tracer.heap.allocators.jemalloc_state import Classes, Globals, lie_within, read_globals
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.base import Memory
from tracer.heap.memory.mappings import anonymous_ranges, is_unnamed
from tracer.heap.native import ONE_PIECE, Area, NativeScan, Words, words
from tracer.heap.ranges import Range, merged, without
from tracer.target.modules import Module

_GRANULE_BITS = 3
_LARGEST_ROOT = 2 << 20  # of a radix tree
_MOST_BASES = 1 << 16  # each arena has some, and each is larger than the last
_MOST_NEIGHBOURS = 4096  # globals around the table of size classes that are tried as the list of threads
PATIENCE_MICROSECONDS = 1000  # the first wait for a thread that is in the middle of malloc


class _Stretch(enum.IntEnum):
    MANY_PIECES = 0
    SINGLE_PIECE = 1
    PADDING = 2  # around a block that is an area of its own


def _find_bases(native: NativeScan, where: Sequence[Range]) -> list[Range]:
    found = np.zeros((_MOST_BASES, 2), np.uint64)
    search = words([*native.lend(each[:2] for each in where), found.ctypes.data, len(found), 0])
    native.call("jemalloc_find_bases", search)
    return [Range(start, end) for start, end in found[: search[-1]].tolist()]


def _variables(found: Globals, table: Classes, bases: Sequence[Range], roots: Sequence[int]) -> Words:
    """The globals that may be this copy's, the nearest first. The linker mostly keeps them together."""
    order = np.argsort(np.abs(found.addresses.astype(np.int64) - table.address), kind="stable")
    addresses, into_bases = found.addresses[order], lie_within(found.values[order], bases)
    is_near = np.cumsum(~into_bases) <= _MOST_NEIGHBOURS
    is_taken = lie_within(addresses, merged(Range(root, root + _LARGEST_ROOT) for root in roots))
    return addresses[(into_bases | is_near) & ~(is_taken & into_bases)]


def _survey(native: NativeScan, allocator: int, where: Sequence[Range]) -> list[list[int]]:
    survey = words([*native.lend(each[:2] for each in where), 0, 0, 0])
    native.call("jemalloc_survey", allocator, survey)
    address, count, broken_at = survey[2:].tolist()
    if broken_at:
        raise HeapUnreadable(causes.HEAP_INCONSISTENT(address=broken_at))
    rows: list[list[int]] = (
        np.frombuffer(ctypes.string_at(address, 24 * count), "<u8").reshape(-1, 3).tolist()
    )
    return rows


class Jemalloc:
    def __init__(self, memory: Memory, modules: Sequence[Module]) -> None:
        self._memory, self._modules = memory, modules
        self._opened: list[int] = []

    def _open(self, native: NativeScan, found: Globals, bases: Sequence[Range]) -> list[int]:
        """An allocator for each copy in one module."""
        opened: dict[int, int] = {}  # by the address of its root
        for table in found.tables:
            variables = _variables(found, table, bases, list(opened))
            setup = [
                *native.lend(table.rows),
                *native.lend(each[:2] for each in bases),
                *native.lend(variables),
            ]
            allocator, root = native.ask(
                "jemalloc_open", 2, words([*setup, *found.span[:2], PATIENCE_MICROSECONDS])
            )
            if allocator:
                opened[root] = allocator
        return list(opened.values())

    def lay_out(self, native: NativeScan, taken: Sequence[Range]) -> Layout:
        memory = self._memory
        anonymous = anonymous_ranges(memory.mappings())
        bases = _find_bases(native, anonymous)
        spots: list[BlindSpot] = []
        self._opened = []
        for module in self._modules:
            found = read_globals(memory, module, anonymous)
            opened = self._open(native, found, bases)
            self._opened += opened
            if len(opened) < max(len(found.tables), 1):
                spots.append(causes.JEMALLOC_UNREAD(module=module.name))
        # Without overcommit, jemalloc takes away the access to what it retains.
        mapped = merged(Range(each.start, each.end) for each in memory.mappings() if is_unnamed(each))
        areas, padding = [], []
        for allocator in self._opened:
            for start, end, kind in _survey(native, allocator, without(mapped, [*taken, *bases])):
                if kind == _Stretch.PADDING:
                    padding.append(Range(start, end))
                else:
                    granule_bits = _GRANULE_BITS if kind == _Stretch.MANY_PIECES else ONE_PIECE
                    areas.append(Area(start, end, end, granule_bits, 0, allocator, 0))
        return Layout(areas, [*bases, *padding], spots, bookkeeping=bases)

    def after_walk(self, native: NativeScan) -> Walked:
        retained = sum(native.ask("jemalloc_retained", 1, allocator)[0] for allocator in self._opened)
        return Walked(reserved_bytes=retained)
