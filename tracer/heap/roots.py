"""Gathers everything outside the heap that can hold a block."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.heap.caching import per_file
from tracer.heap.memory.base import HiddenRoots, Memory
from tracer.heap.memory.mappings import gate_ranges, is_unnamed, may_hold_pointers
from tracer.heap.native import KERNEL_ROOT, REGISTERS_ROOT, RootFlags, Roots
from tracer.heap.ranges import Range, merged, split_at, within, without
from tracer.heap.stacks import Stack, StackFinder
from tracer.heap.walk import WalkedHeap
from tracer.symbols.tables import symbol_tables
from tracer.target.elf import Elf
from tracer.target.maps import Mapping
from tracer.target.modules import Module
from tracer.target.ptrace import Capture

_CHUNK_HEADER = 16  # inside malloc and free, a register may hold only the address of a block's header
_SMALLEST_ARRAY = 512  # a variable that is smaller cannot have the run of pointers that makes an array
_MOST_THREAD_LOCAL_BYTES = 1 << 30  # whatever a damaged file claims
_OBJECT = 1  # the type of a symbol for a variable


class RootSet(NamedTuple):
    """The first three are searched in this order, which is how well their names tell who holds a block."""

    variables: Roots  # global and thread-local ones
    others: Roots
    stacks: Roots
    ownerless: Roots  # unused stack, and memory that is newer than the walk

    @property
    def all(self) -> Roots:
        """Stacks come first, as they belong with the registers that have just been read."""
        on_stacks = sorted([*self.stacks.ranges, *self.ownerless.ranges])
        return Roots(
            [*on_stacks, *self.variables.ranges, *self.others.ranges],
            [*self.stacks.words, *self.others.words],
        )


@per_file
def _array_bounds(elf: Elf) -> list[int]:
    """Where its large variables begin and end. Two arrays that lie side by side are two owners."""
    bounds: set[int] = set()
    for table in symbol_tables(elf, lambda _: None):
        large = table.entries[
            (table.entries["info"] & 15 == _OBJECT) & (table.entries["size"] >= _SMALLEST_ARRAY)
        ]
        bounds.update(np.concatenate([large["value"], large["value"] + large["size"]]).tolist())
    return sorted(bound for bound in bounds if bound % 8 == 0)


def thread_local_bytes(modules: Iterable[Module]) -> int:
    """The most that the modules' thread-local variables take up below a thread's control block."""
    segments = filter(None, (module.elf.segment("PT_TLS") for module in modules))
    return min(
        sum(each.memory_size + each.alignment + 7 for each in segments) // 8 * 8, _MOST_THREAD_LOCAL_BYTES
    )


def _flags_of(mapping: Mapping) -> int:
    is_private_file = mapping.inode and mapping.permissions[3] == "p" and not is_unnamed(mapping)
    return RootFlags.PRIVATE_FILE if is_private_file else RootFlags.CODE if mapping.executable else 0


def _flagged(ranges: Iterable[Range], flags: int) -> list[Range]:
    return [each._replace(flags=each.flags | flags) for each in ranges]


def _split(ranges: Sequence[Range], bounds: Sequence[Range]) -> tuple[list[Range], list[Range]]:
    return within(ranges, bounds), without(ranges, bounds)


class _Parts(NamedTuple):
    """The memory that may hold roots, before the threads' parts are taken out of it."""

    mappings: Sequence[Mapping]
    all: list[Range]
    in_modules: list[Range]
    old: list[Range]
    newer: list[Range]  # than the walk


class RootFinder:
    """For the passes of one scan. It also keeps what the last pass saw, and what the stops cost."""

    def __init__(self, memory: Memory, heap: WalkedHeap, split_variables: bool) -> None:
        self._memory, self._stack_finder = memory, StackFinder(memory)
        self._not_roots = merged([*heap.private, *(Range(area.start, area.end) for area in heap.areas)])
        self._in_modules = merged(Range(*span) for module in memory.modules for span in module.spans)
        # What an allocator has added since the walk holds blocks, but whose it is has yet to be seen.
        self._old = without(
            (Range(each.start, each.end) for each in heap.mappings),
            (Range(area.end, area.reach) for area in heap.areas if self._may_grow(area.end, heap.mappings)),
        )
        self._bounds = sorted(
            module.bias + bound
            for module in memory.modules
            if split_variables
            for bound in _array_bounds(module.elf)
        )
        self._hidden = HiddenRoots((), ())
        self._parts: _Parts | None = None
        self._obstacle: str | None = None
        self.capture = Capture((), 0.0)
        self.stacks: list[Stack] = []
        self.mappings: Sequence[Mapping] = heap.mappings
        self.pauses: list[float] = []

    @staticmethod
    def _may_grow(end: int, mappings: Sequence[Mapping]) -> bool:
        return any(
            each.start <= end <= each.end and (each.path == "[heap]" or each.permissions == "---p")
            for each in mappings
        )

    @property
    def unread(self) -> list[BlindSpot]:
        """Why there may be roots beyond those that were gathered."""
        registers = [causes.REGISTERS_UNREAD(reason=self._obstacle)] if self._obstacle else []
        return [*registers, *self._hidden.unread]

    def _capture(self) -> None:
        self.capture = capture = self._memory.threads()
        self.pauses.append(capture.pause_seconds)
        # A thread that one pass could not read is read by another, so only the lasting obstacles count.
        is_whole = all(thread.registers_known for thread in capture.threads)
        if is_whole or len(self.pauses) == 1:
            self._obstacle = None if is_whole else capture.obstacle or ""

    def _divide(self, mappings: Sequence[Mapping]) -> _Parts:
        """A large program has a thousand mappings, and they seldom change from one pass to the next."""
        if not self._parts or self._parts.mappings != mappings:
            whole = without(
                (
                    Range(each.start, each.end, _flags_of(each))
                    for each in mappings
                    if may_hold_pointers(each)
                ),
                [*self._not_roots, *gate_ranges(mappings)],
            )
            in_modules, rest = _split(whole, self._in_modules)
            old, newer = _split(rest, self._old)
            self._parts = _Parts(
                mappings,
                whole,
                split_at(in_modules, self._bounds),
                _flagged(old, RootFlags.AS_ONE),
                _flagged(newer, RootFlags.UNPLACED),
            )
        return self._parts

    def gather(self, thorough: bool) -> RootSet:
        """Unless `thorough`, what rarely changes and is slow to find is taken to be as it was."""
        memory = self._memory
        if thorough:
            self._hidden = memory.hidden_roots()
        self._capture()
        self.mappings = mappings = memory.mappings()
        self.stacks = stacks = self._stack_finder.find(mappings, self.capture.threads, thorough)
        parts = self._divide(mappings)
        size = thread_local_bytes(memory.modules)
        pointers = sorted(
            thread.thread_pointer for thread in self.capture.threads if thread.thread_pointer > size
        )
        of_threads = (
            [Range(pointer - size, pointer) for pointer in pointers],
            [Range(stack.live, stack.end) for stack in stacks],
            [Range(stack.start, stack.live) for stack in stacks],
        )
        taken = merged(each for ranges in of_threads for each in ranges)
        thread_locals, rest = _split(within(parts.all, taken), of_threads[0])
        on_stacks, dead = _split(rest, of_threads[1])
        in_modules, others, newer = (
            without(each, taken) for each in (parts.in_modules, parts.old, parts.newer)
        )
        registers = {
            word + offset
            for thread in self.capture.threads
            for word in thread.registers
            for offset in (0, _CHUNK_HEADER)
        }
        return RootSet(
            Roots([*in_modules, *thread_locals]),
            Roots(others, [(word % 2**64, KERNEL_ROOT) for word in self._hidden.words]),
            Roots(
                sorted(_flagged(on_stacks, RootFlags.STACK), reverse=True),
                [(word % 2**64, REGISTERS_ROOT) for word in sorted(registers)],
            ),
            Roots([*_flagged(dead, RootFlags.DEAD), *newer]),
        )
