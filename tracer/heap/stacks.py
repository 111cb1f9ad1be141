"""Finds the threads' stacks, and how much of each is in use.

glibc puts a control block at the top of each thread's stack, and keeps all of them on lists: those of running
threads, and those that it has kept for reuse. The lists are the only sure way to the latter, since from glibc
2.42 on a guard page is no mapping of its own, and stacks merge with their neighbours.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracer.heap.allocators.glibc_state import GLIBC_MODULES, has_malloc
from tracer.heap.memory.base import Memory
from tracer.heap.memory.mappings import is_unnamed
from tracer.target.maps import PAGE, Mapping
from tracer.target.ptrace import Thread

_RED_ZONE = 128  # below the stack pointer, which a function may use without moving it
# In glibc's struct pthread. A header that the ABI fixes comes first, then the links, then the thread's id.
_LINKS, _THREAD_ID = 704, 720
_CONTROL_BLOCK_BYTES = 2560
_CONTROL_BLOCK_ALIGNMENT = 64
_SMALLEST_STACK = 4 * PAGE
_MOST_THREADS = 1 << 17
_MOST_DATA = 16 << 20  # that is searched for the lists' heads; only a static program has more


class ControlBlock(NamedTuple):
    address: int
    stack_start: int  # above the guard
    stack_end: int
    is_guarded: bool  # if not, the program may have supplied the memory, and may use it again for anything
    has_exited: bool


class Stack(NamedTuple):
    start: int
    live: int  # below this it is unused
    end: int
    thread: Thread | None  # None if it has exited, or is not known
    control_block: int  # 0 for the main thread, whose control block lies elsewhere


def _read_control_block(memory: Memory, address: int) -> tuple[ControlBlock | None, int]:
    """Also gives the next link of its list, or 0 if it is no control block."""
    data = memory.read_touched(address, min(_CONTROL_BLOCK_BYTES, PAGE - address % PAGE + PAGE))
    words = np.frombuffer(data, "<u8", len(data) // 8)
    if len(data) < _THREAD_ID + 8 or not words[0] == words[2] == address:
        return None, 0
    link, (thread_id,) = int(words[_LINKS // 8]), struct.unpack_from("<i", data, _THREAD_ID)
    # The start and the size of the stack lie side by side, and add up to just beyond the block itself.
    beyond = words[:-2] + words[1:-1] - np.uint64(address)
    for index in np.flatnonzero(
        (beyond > 0) & (beyond <= 2 * PAGE) & (words[1:-1] >= _SMALLEST_STACK)
    ).tolist():
        start, size, guard = words[index : index + 3].tolist()
        if 0 < start < address and guard < size and guard % PAGE == 0:
            return ControlBlock(address, start + guard, start + size, guard > 0, thread_id <= 0), link
    return None, link


def _list_heads(memory: Memory, mappings: Sequence[Mapping]) -> Iterator[int]:
    """The words in glibc's data that could lead to a control block's links."""
    anonymous = [each for each in mappings if is_unnamed(each) and each.permissions[1] == "w"]
    starts, ends = (np.array([each[field] for each in anonymous], np.uint64) for field in (0, 1))
    shared = [module for module in memory.modules if re.match(GLIBC_MODULES, module.name)]
    for module in shared or [module for module in memory.modules if has_malloc(module.elf)]:
        for load in module.elf.loads:
            if load.writable:
                data = memory.read_touched(
                    (module.bias + load.address) // 8 * 8, min(load.memory_size, _MOST_DATA)
                )
                words = np.frombuffer(data, "<u8", len(data) // 8)
                words = words[words % _CONTROL_BLOCK_ALIGNMENT == _LINKS % _CONTROL_BLOCK_ALIGNMENT]
                inside = starts.searchsorted(words, "right") > ends.searchsorted(words, "right")
                yield from set(words[inside].tolist())


def find_control_blocks(memory: Memory, mappings: Sequence[Mapping]) -> list[ControlBlock]:
    blocks: list[ControlBlock] = []
    seen: set[int] = set()
    for link in _list_heads(memory, mappings):
        while link and link not in seen and len(seen) < _MOST_THREADS:
            seen.add(link)
            block, link = _read_control_block(memory, link - _LINKS)
            blocks += [block] if block else []
    return blocks


class StackFinder:
    """For the passes of one scan, which each ask again."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._blocks: dict[int, ControlBlock] = {}

    def _running(self, threads: Sequence[Thread], main: Sequence[Mapping]) -> Iterator[Stack]:
        """A thread on a stack of the program's making gets none, so all of that counts as in use."""
        for thread in threads:
            pointer = thread.thread_pointer
            if (
                pointer
                and pointer not in self._blocks
                and (new := _read_control_block(self._memory, pointer)[0])
            ):
                self._blocks[pointer] = new
            block = self._blocks.get(pointer)
            own = [(block.stack_start, block.stack_end, pointer)] if block else []
            for start, end, control_block in own or [(each.start, each.end, 0) for each in main]:
                if start <= thread.stack_pointer < end:
                    live = max(start, thread.stack_pointer - _RED_ZONE) // 8 * 8
                    yield Stack(start, live, end, thread, control_block)

    def find(self, mappings: Sequence[Mapping], threads: Sequence[Thread], thorough: bool) -> list[Stack]:
        """Unless `thorough`, the lists are taken to be as they were."""
        if thorough:
            self._blocks = {block.address: block for block in find_control_blocks(self._memory, mappings)}
        main = [each for each in mappings if each.path == "[stack]"]
        stacks = {stack.start: stack for stack in self._running(threads, main)}
        running = {thread.thread_pointer for thread in threads}
        for each in main:
            stacks.setdefault(each.start, Stack(each.start, each.start, each.end, None, 0))
        for block in self._blocks.values():
            if block.is_guarded:
                is_dead = block.has_exited and block.address not in running
                live = block.address if is_dead else block.stack_start
                stacks.setdefault(
                    block.stack_start, Stack(block.stack_start, live, block.stack_end, None, block.address)
                )
        return sorted(stacks.values(), key=lambda stack: (stack.control_block != 0, stack.start))
