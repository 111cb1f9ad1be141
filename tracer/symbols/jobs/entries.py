"""What the jobs that read DWARF share: libdw's entries, their attributes, and the list of units."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from tracer.symbols.jobs.elfutils import function
from tracer.text import decode

NAME, SPECIFICATION = 0x03, 0x47  # DW_AT_*
NAMESPACE = 0x39  # DW_TAG_*
LONGEST = 4096  # of a name or a path: PATH_MAX


class Record(ctypes.Structure):
    """Room for a Dwarf_Die or a Dwarf_Attribute."""

    _fields_ = [("opaque", c_void_p * 4)]


_P = c_void_p
_begin = function("dwarf_begin", _P, c_int, c_int)
_set_supplement = function("dwarf_setalt", None, _P, _P)
_next_unit = function("dwarf_nextcu", c_int, _P, c_uint64, _P, _P, _P, _P, _P)
_at_offset = function("dwarf_offdie", _P, _P, c_uint64, _P)
_child = function("dwarf_child", c_int, _P, _P)
_sibling = function("dwarf_siblingof", c_int, _P, _P)
_tag = function("dwarf_tag", c_int, _P)
_attribute = function("dwarf_attr_integrate", _P, _P, c_int, _P)
_as_text = function("dwarf_formstring", c_char_p, _P)
_as_number = function("dwarf_formudata", c_int, _P, _P)
_as_entry = function("dwarf_formref_die", _P, _P, _P)


def tag(entry: Record) -> int:
    return int(_tag(byref(entry)))


def attribute(entry: Record, name: int) -> Record | None:
    found = Record()
    return found if _attribute(byref(entry), name, byref(found)) else None


def text(entry: Record, name: int) -> str | None:
    raw = (found := attribute(entry, name)) and _as_text(byref(found))
    return decode(raw[:LONGEST]) if raw else None


def number(entry: Record, name: int) -> int | None:
    found, value = attribute(entry, name), c_uint64()
    return value.value if found and _as_number(byref(found), byref(value)) == 0 else None


def reference(entry: Record, name: int) -> Record | None:
    found, target = attribute(entry, name), Record()
    return target if found and _as_entry(byref(found), byref(target)) else None


def children(parent: Record) -> Iterator[Record]:
    status = _child(byref(parent), byref(entry := Record()))
    while status == 0:
        yield entry
        status = _sibling(byref(entry), byref(entry := Record()))


def units(descriptor: int, supplement: int | None) -> Iterator[Record]:
    """The top entry of each compilation unit. `supplement` is the file that dwz has split off."""
    dwarf = _begin(descriptor, 0)
    if supplement is not None:
        _set_supplement(dwarf, _begin(supplement, 0))
    offset, following, header = 0, c_uint64(), c_size_t()
    while (status := _next_unit(dwarf, offset, byref(following), byref(header), None, None, None)) == 0:
        if not _at_offset(dwarf, offset + header.value, byref(unit := Record())) or tag(unit) <= 0:
            raise ValueError("a unit is damaged")
        yield unit
        offset = following.value
    if status < 0 or not offset:
        raise ValueError("the list of units is damaged")
