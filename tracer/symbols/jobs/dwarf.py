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
from tracer.text import decode

_NAME, _COMP_DIR, _ABSTRACT_ORIGIN, _SPECIFICATION = 0x03, 0x1B, 0x31, 0x47
_CALL_FILE, _CALL_LINE, _LINKAGE_NAME, _OLD_LINKAGE_NAME = 0x58, 0x59, 0x6E, 0x2007
_COMPILATION_UNIT, _INLINED_CALL, _FUNCTION, _NAMESPACE = 0x11, 0x1D, 0x2E, 0x39
_BLOCKS = (_INLINED_CALL, 0x0B, 0x25, 0x32)  # also lexical, catch and try blocks
_NAMED_SCOPES = (_NAMESPACE, _FUNCTION, 0x02, 0x13, 0x17)  # also classes, structures and unions
_DEEPEST = 200
_LONGEST = 4096


class _Record(ctypes.Structure):
    """Room for a Dwarf_Die or a Dwarf_Attribute."""

    _fields_ = [("opaque", c_void_p * 4)]


_P = c_void_p
_Visitor = ctypes.CFUNCTYPE(c_int, POINTER(_Record), _P)
_begin = function("dwarf_begin", _P, c_int, c_int)
_set_supplement = function("dwarf_setalt", None, _P, _P)
_next_unit = function("dwarf_nextcu", c_int, _P, c_uint64, _P, _P, _P, _P, _P)
_at_offset = function("dwarf_offdie", _P, _P, c_uint64, _P)
_ranges = function("dwarf_ranges", c_ssize_t, _P, c_ssize_t, _P, _P, _P)
_functions = function("dwarf_getfuncs", c_ssize_t, _P, _Visitor, _P, c_ssize_t)
_child = function("dwarf_child", c_int, _P, _P)
_sibling = function("dwarf_siblingof", c_int, _P, _P)
_tag = function("dwarf_tag", c_int, _P)
_contains = function("dwarf_haspc", c_int, _P, c_uint64)
_attribute = function("dwarf_attr_integrate", _P, _P, c_int, _P)
_as_text = function("dwarf_formstring", c_char_p, _P)
_as_number = function("dwarf_formudata", c_int, _P, _P)
_as_entry = function("dwarf_formref_die", _P, _P, _P)
_scopes = function("dwarf_getscopes_die", c_int, _P, _P)
_row_at = function("dwarf_getsrc_die", _P, _P, c_uint64)
_row_file = function("dwarf_linesrc", c_char_p, _P, _P, _P)
_row_line = function("dwarf_lineno", c_int, _P, _P)
_files = function("dwarf_getsrcfiles", c_int, _P, _P, _P)
_file_name = function("dwarf_filesrc", c_char_p, _P, c_size_t, _P, _P)


def _text(entry: _Record, name: int) -> str | None:
    attribute = _Record()
    raw = _as_text(_attribute(byref(entry), name, byref(attribute)))
    return decode(raw[:_LONGEST]) if raw else None


def _number(entry: _Record, name: int) -> int | None:
    attribute, value = _Record(), c_uint64()
    found = _as_number(_attribute(byref(entry), name, byref(attribute)), byref(value)) == 0
    return value.value if found else None


class _Index:
    """Entries by the addresses that they cover."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, bytes]] = []

    def add(self, entry: _Record) -> None:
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
    dwarf = _begin(descriptor, 0)
    if supplement is not None:
        _set_supplement(dwarf, _begin(supplement, 0))
    index, offset, following, header = _Index(), 0, c_uint64(), c_size_t()
    while (status := _next_unit(dwarf, offset, byref(following), byref(header), None, None, None)) == 0:
        if not _at_offset(dwarf, offset + header.value, byref(unit := _Record())) or _tag(byref(unit)) <= 0:
            raise ValueError("a unit is damaged")
        index.add(unit)
        offset = following.value
    if status < 0 or not offset:
        raise ValueError("the list of units is damaged")
    return index


@functools.cache
def _functions_of(unit: bytes) -> _Index:
    index = _Index()

    def visit(entry: Any, _: object) -> int:
        index.add(entry.contents)
        return 0

    # A skeleton unit has only lines: its functions are in a .dwo file.
    if _tag(unit) == _COMPILATION_UNIT and _functions(unit, _Visitor(visit), None, 0) < 0:
        raise ValueError("the list of functions is damaged")
    return index


def _inlined_calls(scope: _Record, address: int) -> Iterator[_Record]:
    """Outermost first."""
    for _ in range(_DEEPEST):
        entry = _Record()
        status = _child(byref(scope), byref(entry))
        while status == 0 and not (_tag(byref(entry)) in _BLOCKS and _contains(byref(entry), address) > 0):
            status = _sibling(byref(entry), byref(entry))
        if status != 0:
            return
        if _tag(byref(entry)) == _INLINED_CALL:
            yield entry
        scope = entry


@functools.cache
def _qualified(declaration: bytes) -> str | None:
    scopes = POINTER(_Record)()
    count = _scopes(declaration, byref(scopes))
    names = [_text(_Record.from_buffer_copy(declaration), _NAME)]
    for scope in scopes[1 : max(count, 1)]:
        if (tag := _tag(byref(scope))) in _NAMED_SCOPES:
            names.append(
                _text(scope, _NAME) or ("(anonymous namespace)" if tag == _NAMESPACE else "{unnamed}")
            )
    return "::".join(filter(None, reversed(names)))[:_LONGEST] if names[0] else None


def _name(entry: _Record) -> str | None:
    if mangled := _text(entry, _LINKAGE_NAME) or _text(entry, _OLD_LINKAGE_NAME):
        return mangled
    # Functions of internal linkage have only a bare name. Their declaration's place gives the rest.
    for link in (_ABSTRACT_ORIGIN, _ABSTRACT_ORIGIN, _SPECIFICATION):
        attribute, target = _Record(), _Record()
        if _as_entry(_attribute(byref(entry), link, byref(attribute)), byref(target)):
            entry = target
    return _qualified(bytes(entry))


def _path(unit: bytes, raw: bytes | None) -> str | None:
    if not raw:
        return None
    path, directory = decode(raw[:_LONGEST]), _text(_Record.from_buffer_copy(unit), _COMP_DIR) or ""
    return os.path.normpath(os.path.join(directory, path) if directory.startswith("/") else path)


def _call_file(unit: bytes, call: _Record) -> str | None:
    files, index = c_void_p(), _number(call, _CALL_FILE)
    if index is None or _files(unit, byref(files), None) != 0:
        return None
    return _path(unit, _file_name(files, index, None, None))


def answer(question: tuple[int, int | None, int]) -> list[tuple[str | None, str | None, int | None]]:
    """The name, file and line of each function at an address, innermost first."""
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
    outermost = _Record.from_buffer_copy(found)
    places = []
    for call in reversed(list(_inlined_calls(outermost, address))):
        places.append((_name(call), file, line))
        file, line = _call_file(unit, call), _number(call, _CALL_LINE) or None
    return [*places, (_name(outermost), file, line)]
