"""Puts the tap into a process that has just execed, and has the loader bind the allocator's names to it.

The loader maps every library, then sets up thread-local storage, and only then relocates. At that moment the
allocator's entries in its dynamic symbol table are pointed at the tap. Whatever looks such a name up from
then on gets the tap: lazy and eager slots, `dlsym`, and each library that is opened later. So no slot is ever
patched, no pointer to the real `free` exists, and the loader's own rules decide who calls which allocator.
"""

from __future__ import annotations

import functools
import mmap
import re
import struct
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

from tracer.built import built
from tracer.engine import layout
from tracer.engine.exports import Exports
from tracer.engine.image import gate_image
from tracer.engine.x86 import direct_jump
from tracer.errors import EngineUnavailable
from tracer.target.elf import Elf
from tracer.target.maps import PAGE
from tracer.target.process import Process
from tracer.target.symbol_table import SYMBOL
from tracer.target.tracee import Call, Registers, Tracee

_TAP_BYTES = 4 * PAGE  # its code, then the thunks
_ARCH_SET_FS = 0x1002
_SYSTEM_CALL_AND_RETURN = b"\x0f\x05\xc3"
_ENDBR64 = b"\xf3\x0f\x1e\xfa"
# endbr64; movabs rcx, the real function; movabs r8, the plain one; jmp, by this distance, to the tap
_THUNK = struct.Struct("<6sQ2sQci3x")
_LOAD_RCX, _LOAD_R8, _JUMP = b"\x48\xb9", b"\x49\xb8", b"\xe9"
_BYTES_LOOKED_AT = 16  # of a function that is diverted
# A return, and then the no-ops or traps that pad it to the next function.
_EMPTY_FUNCTION = re.compile(rb"\xc3(?:\x66*\x2e?\x0f\x1f[\x40\x44\x80\x84]|\x90{4}|\xcc{4})")
# The function that the tap tries first, in place of an operator new that could throw.
_PLAIN = {"NEW": "malloc", "NEW_ALIGNED": "memalign"}
_VALUE_AT = SYMBOL.fields["value"][1]  # type: ignore[index]
_WORD_MASK = (1 << 64) - 1


class _Image(NamedTuple):
    code: bytes
    offsets: dict[str, int]


@functools.cache
def _image() -> _Image:
    with built("tap.so").open("rb") as file:
        elf = Elf(file, file.name)
        text, table = elf.section(".text"), elf.dynamic_symbols()
        assert text and not any(map(elf.section, (".rodata", ".data", ".got"))), "only .text is mapped"
        code = elf.read_at(text.offset, text.file_size)
    addresses = enumerate(table.entries["value"].tolist())
    return _Image(code, {table.name(index): address - text.address for index, address in addresses})


@functools.lru_cache(8)
def _system_call_in(loader: Elf) -> int:
    for load in loader.loads:
        code = loader.read(load.address, load.file_size) if load.executable else b""
        if (at := code.find(_SYSTEM_CALL_AND_RETURN)) >= 0:
            return load.address + at
    raise EngineUnavailable(f"{loader.name} has no system call that leaktop could borrow.")


def map_tap(process: Process, tracee: Tracee, loader: Exports) -> Generator[None, None, int]:
    """Steps from the stop at an exec, and gives the tap's address.

    The thread makes the call by the loader's own code, which then returns to the entry point. A loader needs
    no register but the stack pointer, so the process starts properly even if leaktop dies halfway.
    """
    borrowed = loader.module.bias + _system_call_in(loader.module.elf)
    yield  # the exec returns
    start = tracee.registers()
    call = Registers.from_buffer_copy(start)
    call.rip, call.rsp = borrowed, start.rsp - 8
    call.rax, call.rdi, call.rsi, call.rdx = Call.MMAP, 0, _TAP_BYTES, mmap.PROT_READ | mmap.PROT_EXEC
    call.r10, call.r8, call.r9 = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0
    process.write(call.rsp, struct.pack("<Q", start.rip))
    tracee.set_registers(call)
    yield  # mmap begins
    yield  # and returns
    address: int = tracee.registers().rax
    tracee.set_registers(start)
    if address < 0:
        raise EngineUnavailable("It may not map executable memory, or has no address space left.")
    return address


def await_libraries(tracee: Tracee) -> Iterator[None]:
    """Steps until the libraries are mapped, and none is relocated."""
    while ((registers := tracee.registers()).orig_rax, registers.rdi) != (Call.ARCH_PRCTL, _ARCH_SET_FS):
        yield


def _set(process: Process, tap: int, field: str, value: int) -> None:
    at = _image().offsets["config"] + layout.offset_of(layout.TAP_CONFIG, field)
    process.write(tap + at, struct.pack("<Q", value))


def configure(process: Process, tap: int, token: int, unsampled: int) -> None:
    """A token of 0 turns it off."""
    _set(process, tap, "unsampled", unsampled)
    _set(process, tap, "token", token)


def _hooked_shapes(allocator: Exports) -> dict[int, str]:
    """By the function's address. An operator new without its plain function is left to itself."""
    shapes = gate_image().shapes
    return {
        symbol.address: shape
        for name, symbol in allocator.dynamic.items()
        if (shape := shapes.get(name, "OPEN")) != "OPEN" and allocator.can_trace(name)
        if _PLAIN.get(shape, name) in allocator.dynamic
    }


@functools.lru_cache(16)
def _entries_at(elf: Elf, addresses: frozenset[int]) -> list[tuple[int, int]]:
    """Where the symbol table has each of these values. A function has one for each alias and version."""
    values = elf.dynamic_symbols().entries["value"].tolist()
    return [
        (elf.dynamic_symbol_at(entry) + _VALUE_AT, value)
        for entry, value in enumerate(values)
        if value in addresses
    ]


def bind(process: Process, tap: int, allocators: Iterable[Exports]) -> None:
    """Makes a thunk for each allocating function, and points that function's symbols at it.

    The code goes in first, so the process is sound at every step.
    """
    code, offsets = bytearray(_image().code), _image().offsets
    values = {}
    for allocator in allocators:
        bias, thunks = allocator.module.bias, {}
        for address, shape in _hooked_shapes(allocator).items():
            code += bytes(-len(code) % _THUNK.size)
            thunks[address] = tap + len(code)
            plain = allocator.span(_PLAIN[shape])[0] if shape in _PLAIN else 0
            distance = offsets[f"tap_{shape}"] - len(code) - struct.calcsize(_THUNK.format.removesuffix("3x"))
            code += _THUNK.pack(_ENDBR64 + _LOAD_RCX, bias + address, _LOAD_R8, plain, _JUMP, distance)
        for at, address in _entries_at(allocator.module.elf, frozenset(thunks)):
            values[bias + at] = (thunks[address] - bias) & _WORD_MASK  # the loader adds the bias again
    if len(code) > _TAP_BYTES:
        raise EngineUnavailable("It has too many allocators.")
    process.write(tap, bytes(code))
    for at, value in values.items():
        process.write(at, struct.pack("<Q", value))


class Diversion(NamedTuple):
    """A jump to the tap at the start of a function."""

    address: int
    original: bytes

    def undo(self, process: Process) -> None:
        process.write(self.address, self.original)


def _start_of(exports: Exports, function: str) -> tuple[int, bytes]:
    """The address and the first bytes of its code, past the mark that indirect jumps need."""
    address = exports.dynamic[function].address
    code = exports.module.elf.read(address, _BYTES_LOOKED_AT)
    skipped = len(_ENDBR64) if code.startswith(_ENDBR64) else 0
    return exports.module.bias + address + skipped, code[skipped:]


def _divert(process: Process, address: int, code: bytes, to: int) -> Diversion | None:
    if not (jump := direct_jump(address, to)):
        return None
    process.write(address, jump)
    return Diversion(address, code[: len(jump)])


def hook_loader(process: Process, tap: int, loader: Exports) -> bool:
    """Makes the function that the loader calls for debuggers, at each dlopen, lead to the tap."""
    address, code = _start_of(loader, "_dl_debug_state")
    return bool(
        _EMPTY_FUNCTION.match(code) and _divert(process, address, code, tap + _image().offsets["tap_loader"])
    )


def hook_exit(process: Process, tap: int, c_library: Exports) -> Diversion | None:
    """Gives leaktop a moment before the process ends, while its other threads can still run."""
    address, code = _start_of(c_library, "_exit")
    _set(process, tap, "exit", address)
    return _divert(process, address, code, tap + _image().offsets["tap_exit"])
