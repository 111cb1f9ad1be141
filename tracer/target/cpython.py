"""Finds CPython in a module, and knows where each version keeps its frames and objects."""

from __future__ import annotations

import struct
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tracer.errors import MalformedFile
from tracer.target.elf import Elf
from tracer.target.modules import Module
from tracer.target.symbol_table import Symbol

_ = NO_OFFSET = 255  # of a field that a version lacks
VERSIONS = (9, 10, 11, 12, 13, 14)
# The offsets of struct python, for each version. A test compares them with that version's headers.
_OFFSETS = {
    "first_interpreter": (32, 32, 40, 40, 632, 808),
    "next_interpreter": (0, 0, 0, 0, 7264, 7272),
    "first_thread": (8, 8, 16, 72, 7344, 7344),
    "next_thread": (8, 8, 8, 8, 8, 8),
    "pthread": (176, 176, 152, 136, 152, 152),
    "frame": (24, 24, 56, 56, 72, 72),
    "current_frame": (_, _, 8, 0, _, _),
    "caller": (24, 24, 48, 8, 8, 8),
    "code": (32, 32, 32, 0, 0, 0),
    "instruction": (104, 96, 56, 56, 56, 56),
    "entry": (_, _, 68, 70, 70, 74),
    "name": (112, 112, 120, 120, 120, 120),
    "file": (104, 104, 112, 112, 112, 112),
    "lines": (120, 120, 136, 136, 136, 136),
    "first_line": (40, 40, 72, 68, 68, 68),
    "first_traceable": (_, _, 168, 176, 184, 192),
    "bytecode": (128, 128, 184, 192, 200, 208),  # up to 3.10, only how much of a code object is read
    "ascii_text": (48, 48, 48, 40, 40, 40),
    "wide_text": (72, 72, 72, 56, 56, 56),
}
# What only a scan needs. tests/programs/object_offsets.c gets these from the headers.
_OBJECT_OFFSETS = {
    "preheader_flags": (0, 0, 16, 24, 24, 24),  # of a type whose objects have 16 more bytes before them
    "inline_values_flag": (0, 0, 0, 0, 4, 4),
    "shared_keys": (864, 872, 872, 880, 880, 880),
    "values": (0, 0, 0, 0, 8, 8),
    "tuple_items": (24, 24, 24, 24, 24, 32),
    "function_code": (16, 48, 48, 48, 48, 48),
    "function_closure": (48, 72, 72, 72, 72, 72),
    "function_defaults": (32, 56, 56, 56, 56, 56),
    "function_keyword_defaults": (40, 64, 64, 64, 64, 64),
    "generator_code": (32, 24, 16, 72, 72, 72),
    "generator_frame": (_, _, 80, 72, 72, 72),
    "generator_state": (_, _, 75, 67, 67, 67),
    "stack_top": (72, 80, 144, 136, 136, 136),  # in a frame up to 3.10, and then in a generator
    "stack_base": (64, 64, 152, 144, 144, 152),
    "arguments": (16, 16, 56, 52, 52, 52),
    "code_flags": (36, 36, 48, 48, 48, 48),
    "locals": (360, 352, 72, 72, 72, 80),
    "globals": (48, 48, 8, 24, 24, 24),
    "local_names": (72, 72, 96, 96, 96, 96),
    "cell_names": (88, 88, _, _, _, _),
    "free_names": (80, 80, _, _, _, _),
}
# From 3.13, _PyRuntime begins with a table for debuggers. It outranks ours: these structs are private.
_DEBUG_OFFSETS = struct.Struct("<8s32xQ16xQQ")
_LOOP, _RUNTIME, _CODE_TYPE = "_PyEval_EvalFrameDefault", "_PyRuntime", "PyCode_Type"
_NEW_IN = {10: "PyIter_Send", 9: "PyCMethod_New"}  # Py_Version came in 3.11
_OTHER_BUILDS = {"_Py_NegativeRefcount": "a debug build", "_Py_DecRefShared": "a free-threaded build"}
_SYMBOLS = (_LOOP, _RUNTIME, _CODE_TYPE, "Py_Version", "PyEval_EvalCode", *_NEW_IN.values(), *_OTHER_BUILDS)
_RELEASE_CANDIDATE = 0xC  # in Py_Version; alphas and betas are below it, and their structs may yet change
_SEARCH_TABLE = b"\x01\x1b\x03\x3b"  # the one encoding of .eh_frame_hdr that linkers use
_SEARCH_TABLE_AT = 12  # after the encoding, a pointer and a count
_JMP, _TWO_BYTE_OPCODE, _CONDITIONAL_JUMPS = 0xE9, 0x0F, 0x8  # the last is the high half of the second byte
_JUMPS_INTO_A_PART = 8  # places jumped to; a tail call enters another function at just one


class Unsupported(Exception):
    """The module is a Python whose frames cannot be read. Says which, as in "Python 3.15"."""


class Interpreter(NamedTuple):
    module: Module
    version: int  # the minor one
    offsets: dict[str, int]
    runtime: int  # this and the next are addresses in the process
    code_type: int
    loop: tuple[range, ...]  # the evaluation loop's code, by address in the file


def offsets_of(version: int) -> dict[str, int]:
    return {name: column[VERSIONS.index(version)] for name, column in _OFFSETS.items()}


def object_offsets_of(version: int) -> dict[str, int]:
    return {name: column[VERSIONS.index(version)] for name, column in _OBJECT_OFFSETS.items()}


def find_symbols(elf: Elf, names: Collection[str]) -> dict[str, Symbol]:
    """Of an interpreter; none if the file holds none. Raises Unsupported and MalformedFile."""
    table = elf.dynamic_symbols()
    # A program can link Python in and export none of it.
    if b"PyEval_EvalCode\0" not in table.strings:
        if not elf.entry or (len(table.entries) and not elf.section(".PyRuntime")):
            return {}
        table = elf.static_symbols()
        if not table.strings and elf.section(".PyRuntime"):
            raise Unsupported("a Python without any symbols")
    return table.defined(names)


def _version(elf: Elf, symbols: dict[str, Symbol]) -> int:
    if "Py_Version" in symbols:
        release, _micro, minor, major = elf.read(symbols["Py_Version"].address, 4)
        if major != 3 or minor not in VERSIONS:
            raise Unsupported(f"Python {major}.{minor}")
        if release >> 4 < _RELEASE_CANDIDATE:
            raise Unsupported(f"a preview of Python 3.{minor}")
    elif not (minor := next((version for version, name in _NEW_IN.items() if name in symbols), 0)):
        raise Unsupported("a Python older than 3.9")
    for name, build in _OTHER_BUILDS.items():
        if name in symbols:
            raise Unsupported(f"{build} of Python 3.{minor}")
    if not symbols.keys() >= {_LOOP, _RUNTIME, _CODE_TYPE}:
        raise Unsupported(f"a Python 3.{minor} that hides its symbols")
    return minor


def _split_off_parts(elf: Elf, function: Symbol) -> list[range]:
    """The cold code that the compiler has moved out of a function. Stripped, it has no name to go by.

    The search table of .eh_frame_hdr has the start of every function and of every such part. Each byte of the
    function that could be the opcode of a long jump is taken for one, without decoding. False ones scatter,
    so a part is whatever is jumped into at many different places.
    """
    index = elf.segment("PT_GNU_EH_FRAME")
    if not index or elf.read(index.address, 4) != _SEARCH_TABLE:
        return []
    size = (index.file_size - _SEARCH_TABLE_AT) // 8 * 8  # an entry is two 32-bit offsets
    table = np.frombuffer(elf.read(index.address + _SEARCH_TABLE_AT, size), "<i4")
    starts = table[::2].astype(np.int64) + index.address
    code = np.frombuffer(elf.read(function.address, function.size), np.uint8)
    before, opcode = code[:-5], code[1:-4]  # four bytes of distance follow the opcode
    is_jump = (opcode == _JMP) | ((before == _TWO_BYTE_OPCODE) & (opcode >> 4 == _CONDITIONAL_JUMPS))
    operands = np.flatnonzero(is_jump) + 2
    distances = code[operands[:, None] + np.arange(4)].view("<i4")[:, 0]
    targets = np.unique(function.address + operands + 4 + distances)
    parts, jumps = np.unique(np.searchsorted(starts, targets, "right"), return_counts=True)
    chosen = parts[(jumps >= _JUMPS_INTO_A_PART) & (parts > 0) & (parts < len(starts))]
    return [range(starts[part - 1], starts[part]) for part in chosen.tolist()]


def address_of(name: str, module: Module, symbol: Symbol, program: Module | None) -> int:
    """A program that uses a library's variable has its own copy, which is then the real one."""
    if program and program is not module and (copy := program.elf.dynamic_symbols().defined([name])):
        return program.bias + copy[name].address
    return module.bias + symbol.address


def find_interpreter(module: Module, program: Module | None) -> Interpreter | None:
    """Raises Unsupported."""
    try:
        elf = module.elf
        if "PyEval_EvalCode" not in (symbols := find_symbols(elf, _SYMBOLS)):
            return None
        offsets = offsets_of(version := _version(elf, symbols))
        if version >= 13:
            cookie, *own = _DEBUG_OFFSETS.unpack(elf.read(symbols[_RUNTIME].address, _DEBUG_OFFSETS.size))
            if cookie == b"xdebugpy":
                offsets.update(zip(("first_interpreter", "next_interpreter", "first_thread"), own))
        runtime, code_type = (
            address_of(name, module, symbols[name], program) for name in (_RUNTIME, _CODE_TYPE)
        )
        loop = symbols[_LOOP]
        parts = _split_off_parts(elf, loop)
    except MalformedFile:  # which its exports report
        return None
    return Interpreter(
        module, version, offsets, runtime, code_type, (range(loop.address, loop.address + loop.size), *parts)
    )
