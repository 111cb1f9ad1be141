"""Reads source lines and inlined calls from DWARF, with libdw."""

from __future__ import annotations

import bisect
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from typing import Any

from tracer.symbols.jobs.elfutils import function
from tracer.symbols.jobs.entries import (
    LONGEST,
    NAME,
    NAMESPACE,
    SPECIFICATION,
    Record,
    children,
    number,
    reference,
    tag,
    text,
    units,
)
from tracer.text import decode

# The numbers of attributes, DW_AT_*, and then those of tags, DW_TAG_*.
_COMP_DIR, _ABSTRACT_ORIGIN = 0x1B, 0x31
_CALL_FILE, _CALL_LINE, _LINKAGE_NAME, _OLD_LINKAGE_NAME = 0x58, 0x59, 0x6E, 0x2007
_COMPILATION_UNIT, _INLINED_CALL, _FUNCTION = 0x11, 0x1D, 0x2E
_BLOCKS = (_INLINED_CALL, 0x0B, 0x25, 0x32)  # also lexical, catch and try blocks
_NAMED_SCOPES = (NAMESPACE, _FUNCTION, 0x02, 0x13, 0x17)  # also classes, structures and unions
_DEEPEST = 200  # blocks within blocks; a damaged file could nest them without end

_P = c_void_p
_Visitor = ctypes.CFUNCTYPE(c_int, POINTER(Record), _P)
_ranges = function("dwarf_ranges", c_ssize_t, _P, c_ssize_t, _P, _P, _P)
_functions = function("dwarf_getfuncs", c_ssize_t, _P, _Visitor, _P, c_ssize_t)
_contains = function("dwarf_haspc", c_int, _P, c_uint64)
_scopes = function("dwarf_getscopes_die", c_int, _P, _P)
_row_at = function("dwarf_getsrc_die", _P, _P, c_uint64)
_row_file = function("dwarf_linesrc", c_char_p, _P, _P, _P)
_row_line = function("dwarf_lineno", c_int, _P, _P)
_files = function("dwarf_getsrcfiles", c_int, _P, _P, _P)
_file_name = function("dwarf_filesrc", c_char_p, _P, c_size_t, _P, _P)


class _Index:
    """Entries by the addresses that they cover."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, bytes]] = []

    def add(self, entry: Record) -> None:
        base, start, end, position = c_uint64(), c_uint64(), c_uint64(), 0
        while (position := _ranges(byref(entry), position, byref(base), byref(start), byref(end))) > 0:
            if 1 < start.value < end.value:  # code that the linker discarded is left at 0 or 1
                bisect.insort(self._spans, (start.value, end.value, bytes(entry)))

    def at(self, address: int) -> bytes | None:
        index = bisect.bisect_left(self._spans, (address + 1,)) - 1
        if index < 0:
            return None
        # Of copies of one inline function, the linker keeps the first.
        start, end, _ = self._spans[index]
        first = self._spans[bisect.bisect_left(self._spans, (start, end))]
        return first[2] if address < end else None


@functools.cache
def _units(descriptor: int, supplement: int | None) -> _Index:
    """From the units themselves, since clang writes no .debug_aranges."""
    index = _Index()
    for unit in units(descriptor, supplement):
        index.add(unit)
    return index


@functools.cache
def _functions_of(unit: bytes) -> _Index:
    index = _Index()

    def visit(entry: Any, _: object) -> int:
        index.add(entry.contents)
        return 0

    # A skeleton unit has only lines: its functions are in a .dwo file.
    is_whole = tag(Record.from_buffer_copy(unit)) == _COMPILATION_UNIT
    if is_whole and _functions(unit, _Visitor(visit), None, 0) < 0:
        raise ValueError("the list of functions is damaged")
    return index


def _inlined_calls(scope: Record, address: int) -> Iterator[Record]:
    """Outermost first."""
    for _ in range(_DEEPEST):
        blocks = (each for each in children(scope) if tag(each) in _BLOCKS)
        if not (entry := next((each for each in blocks if _contains(byref(each), address) > 0), None)):
            return
        if tag(entry) == _INLINED_CALL:
            yield entry
        scope = entry


@functools.cache
def _qualified(declaration: bytes) -> str | None:
    """Its name behind those of the namespaces, classes and functions around it."""
    scopes = POINTER(Record)()
    count = _scopes(declaration, byref(scopes))
    names = [text(Record.from_buffer_copy(declaration), NAME)]
    for scope in scopes[1 : max(count, 1)]:
        if (kind := tag(scope)) in _NAMED_SCOPES:
            names.append(text(scope, NAME) or ("(anonymous namespace)" if kind == NAMESPACE else "{unnamed}"))
    return "::".join(filter(None, reversed(names)))[:LONGEST] if names[0] else None


def _name(entry: Record) -> str | None:
    if mangled := text(entry, _LINKAGE_NAME) or text(entry, _OLD_LINKAGE_NAME):
        return mangled
    # Functions of internal linkage have only a bare name. Their declaration's place gives the rest.
    for link in (_ABSTRACT_ORIGIN, _ABSTRACT_ORIGIN, SPECIFICATION):
        entry = reference(entry, link) or entry
    return _qualified(bytes(entry))


def _path(unit: bytes, raw: bytes | None) -> str | None:
    if not raw:
        return None
    path, directory = decode(raw[:LONGEST]), text(Record.from_buffer_copy(unit), _COMP_DIR) or ""
    return os.path.normpath(os.path.join(directory, path) if directory.startswith("/") else path)


def _call_file(unit: bytes, call: Record) -> str | None:
    files, index = c_void_p(), number(call, _CALL_FILE)
    if index is None or _files(unit, byref(files), None) != 0:
        return None
    return _path(unit, _file_name(files, index, None, None))


def answer(question: tuple[int, int | None, int]) -> list[tuple[str | None, str | None, int | None]]:
    """The name, file and line of each function at an address, innermost first.

    The line table gives the innermost function's line. Each inlined call records where it was called from,
    which is the line of the function around it.
    """
    descriptor, supplement, address = question
    unit = _units(descriptor, supplement).at(address)
    if not unit:
        return []
    if _files(unit, byref(c_void_p()), None) != 0:
        raise ValueError("the line table is damaged")
    row, row_line = _row_at(unit, address), c_int()
    _row_line(row, byref(row_line))
    file, line = _path(unit, _row_file(row, None, None)), row_line.value or None
    if not (found := _functions_of(unit).at(address)):
        return [(None, file, line)]
    outermost = Record.from_buffer_copy(found)
    places = []
    for call in reversed(list(_inlined_calls(outermost, address))):
        places.append((_name(call), file, line))
        file, line = _call_file(unit, call), number(call, _CALL_LINE) or None
    return [*places, (_name(outermost), file, line)]
