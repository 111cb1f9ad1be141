"""Finds the entries for pymalloc in CPython's table of allocators.

The table has no exported name, and up to 3.11 no name at all in a stripped file. But `PyMem_Free` and its kin
are exported, and the first thing each does is to load its entry. So their first instructions say where it is.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import iced_x86 as iced

from tracer.errors import MalformedFile
from tracer.target.cpython import Interpreter, find_symbols
from tracer.target.process import Process

_ALLOCATOR = struct.Struct("<5Q")  # PyMemAllocatorEx
FIRST_FUNCTION_AT, _FREE_AT = 8, 32
_FREE_OF_RAW, _FREE_OF_SMALL = "PyMem_RawFree", ("PyMem_Free", "PyObject_Free")
_CURRENT_THREAD = ("PyThreadState_GetUnchecked", "_PyThreadState_UncheckedGet")  # renamed in 3.13
_PROLOGUE_BYTES = 96  # even an unoptimised build has loaded the entry by then


class UnknownAllocator(Exception):
    """Says why the gate cannot stand in for pymalloc."""


class Allocator(NamedTuple):
    """An entry of the table, or the copy of one that tracemalloc passes its calls on to."""

    address: int
    context: int
    functions: tuple[int, int, int]  # malloc, calloc and realloc
    free: int


def _loaded_addresses(process: Process, code: bytes, start: int) -> Iterator[int]:
    """What the code reads before its first branch. The address of a global may go by way of a register."""
    known: dict[int, int] = {}
    for step in iced.Decoder(64, code, ip=start):
        address = None
        if step.is_ip_rel_memory_operand:
            address = step.ip_rel_memory_address
        elif step.memory_base in known and step.memory_index == iced.Register.NONE:
            address = (known[step.memory_base] + step.memory_displacement) % 2**64
        if step.op_count and step.op0_kind == iced.OpKind.REGISTER:
            known.pop(iced.RegisterExt.full_register(step.op0_register), None)
            if address is not None and step.mnemonic == iced.Mnemonic.LEA:
                known[step.op0_register] = address
            elif address is not None and step.mnemonic == iced.Mnemonic.MOV:
                known[step.op0_register] = process.read_word(address) or 0
        if address is not None and step.mnemonic != iced.Mnemonic.LEA:
            yield address
        if step.flow_control != iced.FlowControl.NEXT:
            return


class AllocatorTable:
    def __init__(self, process: Process, interpreter: Interpreter, hooks: range) -> None:
        """`hooks` is the gate's code, which the table may point into already. Raises UnknownAllocator."""
        self._process, self._module, self._hooks = process, interpreter.module, hooks
        module, entries = interpreter.module, []
        try:
            symbols = find_symbols(module.elf, (_FREE_OF_RAW, *_FREE_OF_SMALL, *_CURRENT_THREAD))
            for name in (_FREE_OF_RAW, *_FREE_OF_SMALL):
                code = module.elf.read(symbols[name].address, _PROLOGUE_BYTES)
                entries.append(self._entry_read_by(code, module.bias + symbols[name].address))
            getter = symbols.get(_CURRENT_THREAD[0]) or symbols[_CURRENT_THREAD[1]]
        except KeyError as name:
            raise UnknownAllocator(f"{module.name} has no symbol {name}.") from None
        except MalformedFile as error:
            raise UnknownAllocator(str(error)) from None
        self._raw, *self.entries = entries  # the addresses of the two for small blocks
        self.current_thread = module.bias + getter.address  # a function that gives its state, or NULL

    def _is_function(self, address: int) -> bool:
        return address in self._hooks or any(start <= address < end for start, end in self._module.code_spans)

    def _read(self, address: int) -> Allocator | None:
        """Only one that lies in the interpreter, and has the interpreter's own functions."""
        data = self._process.read(address, _ALLOCATOR.size) if self._module.holds(address) else b""
        if len(data) < _ALLOCATOR.size or address % 8:
            return None
        context, malloc, calloc, realloc, free = _ALLOCATOR.unpack(data)
        is_own = all(map(self._is_function, (malloc, calloc, realloc, free)))
        return Allocator(address, context, (malloc, calloc, realloc), free) if is_own else None

    def _entry_read_by(self, code: bytes, start: int) -> int:
        for address in _loaded_addresses(self._process, code, start):
            # Of an entry's words, only `free` is both loaded here and a function.
            if self._is_function(self._process.read_word(address) or 0) and self._read(address - _FREE_AT):
                return address - _FREE_AT
        raise UnknownAllocator("Another profiler or allocator has taken the place of Python's.")

    def _innermost(self, address: int) -> Allocator:
        allocator = self._read(address)
        if allocator and allocator.context:  # tracemalloc's is the allocator that it wraps
            allocator = self._read(allocator.context)
        if not allocator or allocator.context:
            raise UnknownAllocator("Python's debug hooks, or another profiler, wrap its allocator.")
        return allocator

    def pymalloc(self) -> list[Allocator]:
        """Where its functions stand now. Empty if objects come from malloc. Raises UnknownAllocator."""
        raw = self._innermost(self._raw)
        return [each for each in map(self._innermost, self.entries) if each.free != raw.free]
