"""Tells from a stack which function the program called, and cuts off the frames inside that function."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

import numpy as np

from tracer.engine.exports import ExportsCache
from tracer.engine.image import gate_image
from tracer.errors import MalformedFile
from tracer.model import Frame, Kind
from tracer.target.elf import Elf
from tracer.target.modules import Module

_DEEPEST_WRAPPING = 4  # nothrow new[], nothrow new, new, malloc
_GLIBC_PARTS = ("libpthread", "libdl.", "libdl-", "ld-")
_VARIANT = re.compile(r"_*(.*?)(?:64)?(?:_2|_chk)?$")  # __open64_2 is open
_ENDBR64, _BND = b"\xf3\x0f\x1e\xfa", b"\xf2"  # either may come before the jump of a PLT entry
# Each of these is followed by a distance of four bytes, which counts from the instruction's end.
_DIRECT_CALL, _CALL_THROUGH_SLOT, _JUMP_THROUGH_SLOT = b"\xe8", b"\xff\x15", b"\xff\x25"
_THROUGH_SLOT_BYTES = 6


class Location(NamedTuple):
    module: Module | None
    offset: int  # in the module's file, inside the call instruction


class RawStack(NamedTuple):
    kind: Kind
    allocator: str
    frames: tuple[Location | Frame, ...]  # Python's come named
    complete: bool


NO_STACK = RawStack("heap", "malloc", (), False)  # of site 0


def _readable(function: str) -> str:
    if function.startswith("_Zn"):
        return "operator new[]" if function.startswith("_Zna") else "operator new"
    return "fopen" if function == "fopen64" else function


def call_before(elf: Elf, after: int) -> tuple[int | None, int | None]:
    """Of the call that returns to this address: the function's address, or its GOT slot's, or neither."""
    opcode, distance = struct.unpack("<2si", elf.read(after - _THROUGH_SLOT_BYTES, _THROUGH_SLOT_BYTES))
    target: int = after + distance
    if not opcode.endswith(_DIRECT_CALL):
        return None, target if opcode == _CALL_THROUGH_SLOT else None
    code = elf.read(target, len(_ENDBR64 + _BND) + _THROUGH_SLOT_BYTES)
    jump = code.removeprefix(_ENDBR64).removeprefix(_BND)
    if not jump.startswith(_JUMP_THROUGH_SLOT):  # no PLT entry, but the function itself
        return target, None
    jump_end = target + len(code) - len(jump) + _THROUGH_SLOT_BYTES
    return None, jump_end + struct.unpack_from("<2xi", jump)[0]


def _imports(elf: Elf) -> dict[int, str]:
    """By the address of their slots."""
    table = elf.dynamic_symbols()
    names = {index: table.name(index) for index in np.flatnonzero(table.entries["section"] == 0).tolist()}
    return {relocation.address: relocation.symbol for relocation in elf.relocations(names)}


class Callers:
    """Reads the call instruction, as tail jumps and stripped symbols hide the callee from the stack."""

    def __init__(self, exports: ExportsCache) -> None:
        self._exports = exports
        self._imports: dict[Module, dict[int, str]] = {}
        self._callees: dict[Location, str | None] = {}

    def _decode(self, module: Module, after: int) -> str | None:
        exports = self._exports[module]
        function, slot = call_before(module.elf, after)
        if function:
            defined = exports.dynamic if exports.library else exports.defined
            return next((name for name, symbol in defined.items() if symbol.address == function), None)
        return next((each.symbol for each in exports.relocations if each.address == slot), None)

    def callee(self, frame: Location) -> str | None:
        """The allocating function that this frame calls, if it calls one."""
        if frame not in self._callees:
            try:
                name = self._decode(frame.module, frame.offset + 1) if frame.module else None
            except MalformedFile:
                name = None
            self._callees[frame] = name if gate_image().shapes.get(name or "", "FREE") != "FREE" else None
        return self._callees[frame]

    def in_c_library(self, frame: Location) -> bool:
        if not frame.module:
            return False
        return self._exports[frame.module].is_c_library or frame.module.name.startswith(_GLIBC_PARTS)

    def imported_callee(self, frame: Location) -> str | None:
        """The function of another module that this frame calls, whichever it is."""
        if not (module := frame.module):
            return None
        try:
            if module not in self._imports:
                self._imports[module] = _imports(module.elf)
            name = self._imports[module].get(call_before(module.elf, frame.offset + 1)[1] or 0)
        except MalformedFile:
            return None
        return _VARIANT.sub(r"\1", name, 1) if name and name != "syscall" else None

    def _wrapper_around(self, frame: Location) -> str | None:
        if not frame.module or not (exports := self._exports[frame.module]).library:
            return None
        inside = (name for name, at in exports.dynamic.items() if 0 <= frame.offset - at.address < at.size)
        return next((name for name in inside if name in gate_image().shapes), None)

    def attribute(self, frames: tuple[Location, ...], shape: str, complete: bool) -> RawStack:
        """Starts the stack at the program's own call, and names the function that it called.

        A probe fires in the innermost allocating function, which may have been called by others, as malloc is
        by `operator new`. So this goes outwards for as long as the frames lie in known libraries, and takes
        the last one that calls an allocating function.
        """
        if shape == "OBJECT":
            return RawStack("object", "pymalloc", frames, complete)
        if len(frames) > 1 and self.in_c_library(frames[0]) and self.imported_callee(frames[1]) == "popen":
            return RawStack("file", "popen", frames[1:], complete)
        function, first = shape.lower(), 0
        for index, frame in enumerate(frames[:_DEEPEST_WRAPPING]):
            if callee := self.callee(frame):
                function, first = callee, index
            elif index and (wrapper := self._wrapper_around(frames[index - 1])):  # called through a pointer
                function, first = wrapper, index
            elif not frame.module or not self._exports[frame.module].library:
                break  # the program's own code: whoever called that, it did the allocating
        kind: Kind = "file" if gate_image().shapes[function] == "OPEN" else "heap"
        return RawStack(kind, _readable(function), frames[first:], complete)
