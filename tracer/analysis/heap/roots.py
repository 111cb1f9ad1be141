"""Everything outside the heap that can hold a block."""

from __future__ import annotations

import contextlib
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracer.analysis.heap.mappings import control_blocks, gate_ranges, is_unnamed
from tracer.analysis.heap.native import ROOT_DEAD, ROOT_PRIVATE_FILE, ROOT_STACK, Roots
from tracer.analysis.heap.ranges import Range, within, without
from tracer.analysis.heap.walk import WalkedHeap
from tracer.target.maps import PAGE, Mapping
from tracer.target.modules import Module
from tracer.target.process import Process
from tracer.target.ptrace import Thread

_RED_ZONE = 128
_CHUNK_HEADER = 16
_LARGEST_SEALED = 32 << 20  # a larger mapping that cannot be read is a reservation
_CONTROL_BLOCK_BYTES = 2560  # glibc's struct pthread fits in this
_NOT_MEMORY = re.compile(r"\[v|anon_inode:|socket:|/sys/|/proc/|/dev/(?!zero$|shm/|hugepages/)")
_KEPT_BY_KERNEL = re.compile(rb"(?:\bdata:\s*|^signal: \d+/)([0-9a-f]+)", re.MULTILINE)


class Stack(NamedTuple):
    start: int
    live: int  # below this it is unused
    end: int
    tid: int | None  # None once its thread has exited


class RootSet(NamedTuple):
    globals: Roots
    threads: Roots
    others: Roots
    stacks: list[Stack]
    mappings: list[Mapping]

    @property
    def classes(self) -> list[Roots]:
        """Those that make the most telling holders first."""
        return [self.globals, self.threads, self.others]

    @property
    def all(self) -> Roots:
        classes = (self.threads, self.globals, self.others)  # stacks first: their pointers are freshest
        return Roots(
            [each for roots in classes for each in roots.ranges], [*self.threads.words, *self.others.words]
        )


def _thread_stack(process: Process, control_block: int) -> tuple[int, int, int] | None:
    """The start, end and guard size of the stack, as glibc notes them in the control block at its top."""
    data = process.read(control_block, _CONTROL_BLOCK_BYTES)
    words = np.frombuffer(data, "<u8", len(data) // 8)
    beyond = words[:-2] + words[1:-1] - np.uint64(control_block)
    for index in np.flatnonzero((beyond > 0) & (beyond <= PAGE) & (words[1:-1] >= 4 * PAGE)).tolist():
        start, size, guard = words[index : index + 3].tolist()
        if 0 < start < control_block and size >= 4 * PAGE and guard < size and guard % PAGE == 0:
            return start, start + size, guard
    return None


def _mapped_stacks(process: Process, mappings: Sequence[Mapping]) -> Iterator[tuple[Range, int]]:
    """The stacks that glibc has mapped, of running and of exited threads, each with its control block."""
    for mapping, block in control_blocks(mappings, process.read):
        if (found := _thread_stack(process, block)) and found[2]:
            yield Range(max(found[0], mapping.start), mapping.end), block


def _stacks(process: Process, mappings: Sequence[Mapping], threads: Sequence[Thread]) -> list[Stack]:
    """A thread that runs on a stack of its own making gets none, so all of that stack counts as live."""
    main = [(each.start, each.end) for each in mappings if each.path == "[stack]"]
    stacks = []
    for thread in threads:
        own = _thread_stack(process, thread.thread_pointer)
        for start, end in [own[:2]] if own else main if thread.tid == process.pid else []:
            if start <= thread.stack_pointer < end:
                stacks.append(
                    Stack(start, max(start, thread.stack_pointer - _RED_ZONE) // 8 * 8, end, thread.tid)
                )
    running = {thread.thread_pointer for thread in threads}
    absent = set(process.threads()) - {thread.tid for thread in threads}
    if not any(map(process.thread_alive, absent)):
        idle = [(stack, block) for stack, block in _mapped_stacks(process, mappings) if block not in running]
        pointers = sorted(thread.stack_pointer for thread in threads)
        for (start, end, _), block in idle:
            if bisect_right(pointers, start) == bisect_right(pointers, end):
                stacks.append(Stack(start, block, end, None))
    return stacks


def kept_by_kernel(process: Process) -> list[int]:
    """The user data of epoll registrations and POSIX timers, often the only pointer to an object."""
    texts = []
    with contextlib.suppress(OSError):
        texts.append(process.read_file("timers"))
    with contextlib.suppress(OSError), os.scandir(process.path("fd")) as descriptors:
        information = Path(process.path("fdinfo"))
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                if os.readlink(descriptor.path) == "anon_inode:[eventpoll]":
                    texts.append((information / descriptor.name).read_bytes())
    return [int(word, 16) for text in texts for word in _KEPT_BY_KERNEL.findall(text)]


def _may_hold_pointers(mapping: Mapping) -> bool:
    shared_read_only = mapping.permissions[3] == "s" and mapping.permissions[1] != "w"
    sealed = is_unnamed(mapping) and mapping.end - mapping.start <= _LARGEST_SEALED
    return (
        (mapping.permissions[0] == "r" or sealed)
        and not shared_read_only
        and not _NOT_MEMORY.match(mapping.path)
    )


def gather_roots(
    heap: WalkedHeap, modules: Sequence[Module], threads: Sequence[Thread], in_kernel: Sequence[int]
) -> RootSet:
    process = heap.malloc.process
    mappings = process.maps()
    memory = without(
        (
            Range(each.start, each.end, ROOT_PRIVATE_FILE if each.inode and each.permissions[3] == "p" else 0)
            for each in mappings
            if _may_hold_pointers(each)
        ),
        [
            *heap.malloc.private_state(),
            *(Range(run.start, run.end) for run in heap.native.runs),
            *gate_ranges(mappings),
        ],
    )
    stacks = _stacks(process, mappings, threads)
    live = [Range(stack.live, stack.end) for stack in stacks]
    dead = without((Range(stack.start, stack.live) for stack in stacks), live)
    on_stacks = [each._replace(flags=ROOT_STACK) for each in within(memory, live)]
    on_stacks += [each._replace(flags=ROOT_DEAD) for each in within(memory, dead)]
    memory = without(memory, live + dead)
    in_modules = [Range(*span) for module in modules for span in module.spans]
    # Inside malloc and free, a register may hold only the address of the block's header.
    registers = {
        word + offset for thread in threads for word in thread.registers for offset in (0, _CHUNK_HEADER)
    }
    return RootSet(
        Roots(within(memory, in_modules)),
        Roots(on_stacks, [word % (1 << 64) for word in registers]),
        Roots(without(memory, in_modules), in_kernel),
        stacks,
        mappings,
    )
