"""Reads from DWARF the names of the members that lie on the way from a variable to a container.

A way is a row of hops. Each is an offset within an object, at which lies either the pointer to the next
object or, at the end, the container. The variable's type gives the first object's layout, and the type of
each pointer gives the next one's, unless a vtable has told its real class.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from typing import NamedTuple

from tracer.symbols.jobs.elfutils import function
from tracer.symbols.jobs.entries import (
    NAME,
    NAMESPACE,
    Record,
    attribute,
    children,
    number,
    reference,
    tag,
    text,
    units,
)

# The numbers of attributes, DW_AT_*, and then those of tags, DW_TAG_*.
_LOCATION, _MEMBER_OFFSET, _DECLARATION, _TYPE = 0x02, 0x38, 0x3C, 0x49
_ARRAY, _MEMBER, _BASE, _TYPE_PARAMETER, _FUNCTION, _VARIABLE = 0x01, 0x0D, 0x1C, 0x2F, 0x2E, 0x34
_CLASSES = (0x02, 0x13)  # also structures. Which member of a union is in use is not known.
_POINTERS = (0x0F, 0x10, 0x42)  # also references
_OP_ADDRESS = 0x03  # DW_OP_addr
# These are most of any unit, and hold none of the program's classes.
_LIBRARY_NAMESPACES = ("std", "__gnu_cxx")
_SMART_POINTERS = ("unique_ptr<", "shared_ptr<")
_DEEPEST = 64  # scopes or members within one another; a damaged file could nest them without end

_P = c_void_p
_peel = function("dwarf_peel_type", c_int, _P, _P)
_size = function("dwarf_aggregate_size", c_int, _P, _P)
_location = function("dwarf_getlocation", c_int, _P, _P, _P)


class _Catalogue:
    """A file's variables and classes. Units are read only as far as it takes to find what is asked for."""

    def __init__(self, descriptor: int, supplement: int | None) -> None:
        self._units = units(descriptor, supplement)
        self._known: dict[int | str, Record] = {}  # by address, and by qualified name

    def _add(self, scope: Record, prefix: str, depth: int) -> None:
        for entry in children(scope) if depth < _DEEPEST else ():
            kind = tag(entry)
            if kind == _VARIABLE and (address := _address_of(entry)):
                self._known.setdefault(address, entry)
            elif kind in _CLASSES and not attribute(entry, _DECLARATION) and (name := text(entry, NAME)):
                self._known.setdefault(prefix + name, entry)
                self._known.setdefault(name, entry)  # a declaration tells only this much
            elif kind == NAMESPACE and (name := text(entry, NAME)) not in _LIBRARY_NAMESPACES:
                self._add(entry, f"{prefix}{name or '(anonymous namespace)'}::", depth + 1)
            elif kind == _FUNCTION and not attribute(entry, _DECLARATION):  # for its static variables
                self._add(entry, prefix, depth + 1)

    def find(self, key: int | str) -> Record | None:
        while key not in self._known and (unit := next(self._units, None)):
            self._add(unit, "", 0)
        return self._known.get(key)

    def type_of(self, entry: Record | None) -> Record | None:
        """Without its typedefs and qualifiers, and defined in full."""
        named, bare = entry and reference(entry, _TYPE), Record()
        if not named or _peel(byref(named), byref(bare)) != 0:
            return None
        is_declared = tag(bare) in _CLASSES and not any(children(bare)) and attribute(bare, _DECLARATION)
        return self.find(text(bare, NAME) or "") if is_declared else bare


_catalogue = functools.cache(_Catalogue)


def _address_of(variable: Record) -> int | None:
    operations, count = POINTER(c_uint64)(), c_size_t()
    where = attribute(variable, _LOCATION)
    if not where or _location(byref(where), byref(operations), byref(count)) != 0 or count.value != 1:
        return None
    return int(operations[1]) if c_uint8(operations[0]).value == _OP_ADDRESS else None


def _size_of(entry: Record | None) -> int:
    size = c_uint64()
    return size.value if entry and _size(byref(entry), byref(size)) == 0 else 0


def _is_a_standard_class(entry: Record) -> bool:
    """libstdc++ gives all its members and bases names that begin so. Users know its classes as wholes."""
    parts = (
        text(each if tag(each) == _MEMBER else reference(each, _TYPE) or each, NAME) for each in _parts(entry)
    )
    return any(
        name and name.startswith(("_M_", "__", "_Vector_base", "_List_base", "_Deque_base")) for name in parts
    )


def _parts(entry: Record) -> Iterator[Record]:
    return (
        each
        for each in children(entry)
        if tag(each) in (_MEMBER, _BASE) and number(each, _MEMBER_OFFSET) is not None
    )


def _first_parameter(catalogue: _Catalogue, entry: Record) -> Record | None:
    return catalogue.type_of(next((each for each in children(entry) if tag(each) == _TYPE_PARAMETER), None))


class _Member(NamedTuple):
    names: list[str]
    type: Record | None


def _member_at(catalogue: _Catalogue, whole: Record, offset: int, depth: int = 0) -> _Member | None:
    """The innermost one that the program has named, with the members that it lies in."""
    if depth == _DEEPEST or offset >= (_size_of(whole) or math.inf):
        return None
    if tag(whole) == _ARRAY and (size := _size_of(element := catalogue.type_of(whole))) and element:
        inner = _member_at(catalogue, element, offset % size, depth + 1)
        return inner and inner._replace(names=[f"[{offset // size}]", *inner.names])
    if tag(whole) not in _CLASSES or _is_a_standard_class(whole):
        return _Member([], whole)
    for part in _parts(whole):
        start, part_type = number(part, _MEMBER_OFFSET) or 0, catalogue.type_of(part)
        if (
            start <= offset
            and part_type
            and (inner := _member_at(catalogue, part_type, offset - start, depth + 1))
        ):
            name = text(part, NAME) if tag(part) == _MEMBER else None
            return inner._replace(names=[name, *inner.names]) if name else inner
    return None


def _pointed_to(catalogue: _Catalogue, pointer: Record) -> Record | None:
    if tag(pointer) in _POINTERS:
        return catalogue.type_of(pointer)
    return (
        _first_parameter(catalogue, pointer)
        if (text(pointer, NAME) or "").startswith(_SMART_POINTERS)
        else None
    )


# The object's class if it is known, and the offset, which is None for any element.
Hop = tuple["str | None", "int | None"]


def answer(question: tuple[int, int | None, int, Sequence[Hop]]) -> tuple[list[list[str] | None], int | None]:
    """The members at each hop, or None. Also the size of an element, if the last is a vector or a deque."""
    descriptor, supplement, address, hops = question
    catalogue = _catalogue(descriptor, supplement)
    whole, member = catalogue.type_of(catalogue.find(address)), None
    names: list[list[str] | None] = []
    for class_name, offset in hops:
        whole = (class_name and catalogue.find(class_name)) or whole
        member = _member_at(catalogue, whole, offset) if whole and offset is not None else None
        names.append(member.names if member else None)
        whole = _pointed_to(catalogue, member.type) if member and member.type else None
    is_sequence = member and member.type and (text(member.type, NAME) or "").startswith(("vector<", "deque<"))
    size = _size_of(_first_parameter(catalogue, member.type)) if is_sequence and member and member.type else 0
    return names, size or None
