"""Names the roots, in ways that stay the same from scan to scan and across a restart."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection
from typing import NamedTuple

from tracer.errors import MalformedFile
from tracer.heap.memory.base import Memory
from tracer.heap.memory.mappings import is_unnamed
from tracer.heap.naming.symbols import readable, symbols_at
from tracer.heap.native import (
    KERNEL_ROOT,
    REGISTERS_ROOT,
    SMALL_VARIABLES_ROOT,
    STRAY_ROOT,
    UNPLACED_ROOT,
    WAITING_ROOT,
)
from tracer.heap.roots import RootFinder, thread_local_bytes
from tracer.heap.stacks import Stack
from tracer.model import UNPLACED
from tracer.symbols.tables import THREAD_LOCAL, covering, symbol_tables
from tracer.target.modules import Module

SMALL_VARIABLES = "small variables of Python code"
_WITHOUT_ADDRESS = {
    UNPLACED_ROOT: UNPLACED[0],
    REGISTERS_ROOT: "the threads' registers",
    KERNEL_ROOT: "the kernel, for epoll or a timer",
    WAITING_ROOT: "cycles that wait for Python's collector",
    STRAY_ROOT: "stray Python objects",
    SMALL_VARIABLES_ROOT: SMALL_VARIABLES,
}


class RootName(NamedTuple):
    name: str  # of the variable, or of the whole region if there is no variable
    # From the variable's or the region's fixed point. None if places there have no meaning.
    offset: int | None = None
    module: Module | None = None
    is_variable: bool = False


def _stack_end(memory: Memory) -> int:
    """Where the main thread's frames begin. Above lie the arguments and environment, of any length."""
    for module in memory.modules:
        with contextlib.suppress(MalformedFile):
            if module.name.startswith("ld") and (
                found := module.elf.dynamic_symbols().defined(["__libc_stack_end"])
            ):
                return memory.word(module.bias + found["__libc_stack_end"].address)
    return 0


class RootNames:
    def __init__(self, memory: Memory, roots: RootFinder) -> None:
        self._memory, self._roots = memory, roots
        self._thread_local_bytes = thread_local_bytes(memory.modules)

    @functools.cached_property
    def _main_frames_end(self) -> int:
        return _stack_end(self._memory)

    def _thread_local(self, offset: int) -> RootName:
        """The program's own variables lie right below the control block. Those of libraries lie anywhere."""
        program = next(
            (
                module
                for module in self._memory.modules
                if module.elf.segment("PT_INTERP") and "libc" not in module.name
            ),
            None,
        )
        if program and (segment := program.elf.segment("PT_TLS")):
            address = offset + -(-segment.memory_size // segment.alignment) * segment.alignment
            for table in symbol_tables(program.elf, lambda _: None):
                if found := covering(table, THREAD_LOCAL, [address]).get(address):
                    return RootName(readable([found[0]])[found[0]], found[1], is_variable=True)
        return RootName("thread-local storage", offset)

    def _on_stack(self, address: int, stack: Stack) -> RootName:
        if stack.control_block:
            return RootName("the stacks of other threads", address - stack.control_block)
        return RootName("the stack of the main thread", address - (self._main_frames_end or stack.end))

    def _outside_modules(self, address: int) -> RootName:
        if address in _WITHOUT_ADDRESS:
            return RootName(_WITHOUT_ADDRESS[address])
        for thread in self._roots.capture.threads:
            if 0 < thread.thread_pointer - address <= self._thread_local_bytes:
                return self._thread_local(address - thread.thread_pointer)
        for stack in self._roots.stacks:
            if stack.start <= address < stack.end:
                return self._on_stack(address, stack)
        for mapping in self._roots.mappings:
            if mapping.start <= address < mapping.end:
                if is_unnamed(mapping):
                    return RootName("generated code" if mapping.executable else "anonymous memory")
                return RootName(f"the mapping of {os.path.basename(mapping.path)}")
        return RootName(UNPLACED[0])  # a thread or a mapping that has gone since

    def of(self, addresses: Collection[int]) -> dict[int, RootName]:
        symbols = symbols_at(self._memory, addresses)
        names = readable([symbol for symbol, _ in symbols.values()])
        found = {}
        for address in addresses:
            module = self._memory.module_at(address)
            if address in symbols:
                found[address] = RootName(names[symbols[address][0]], symbols[address][1], module, True)
            elif module:
                found[address] = RootName(module.name, address - module.bias, module)
            else:
                found[address] = self._outside_modules(address)
        return found
