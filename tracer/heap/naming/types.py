"""Names the types of blocks."""

from __future__ import annotations

import re
from typing import Any

from numpy.typing import NDArray

from tracer.heap.memory.base import Memory
from tracer.heap.naming.symbols import readable, symbols_at
from tracer.heap.native import IS_PYTHON, TYPE_FILE
from tracer.heap.python.heap import PythonHeap

_VTABLE_HEADER = 16  # the offset to the whole object, and its type_info
_LONGEST_NAME = 2048
_TYPE_NAME = re.compile(rb"\*?([\w.$]+)\0")
_PREFIX = re.compile("^(typeinfo name|vtable) for ")


def _rtti_name(memory: Memory, vtable: int) -> str | None:
    type_info = memory.word(vtable - 8)
    name = type_info and memory.word(type_info + 8)
    found = _TYPE_NAME.match(memory.read(name, _LONGEST_NAME)) if memory.module_at(name) else None
    return found[1].decode() if found else None


def _class_symbol(memory: Memory, vtable: int) -> str | None:
    """From RTTI, which stripping leaves in place. A real type_info is itself of a known class."""
    type_info = memory.word(vtable - 8)
    own_vtable = type_info and memory.word(type_info)
    if memory.module_at(own_vtable) and (_rtti_name(memory, own_vtable) or "").endswith("class_type_infoE"):
        name = _rtti_name(memory, vtable)
        return name and f"_ZTS{name}"
    return None


def name_types(memory: Memory, types: NDArray[Any], python: PythonHeap | None) -> tuple[str | None, ...]:
    """By the tags of native/heap/types.h. None for a type that has no name."""
    tags = types["tag"].tolist()
    of_objects = set(types["tag"][types["flags"] & IS_PYTHON > 0].tolist())
    vtables = [tag for tag in tags if tag and tag not in of_objects]
    symbols = {tag: symbol for tag in vtables if (symbol := _class_symbol(memory, tag))}
    without_rtti = [tag for tag in vtables if not memory.word(tag - 8)]
    for tag, (symbol, offset) in symbols_at(memory, without_rtti).items():
        if symbol.startswith("_ZTV") and offset >= _VTABLE_HEADER:
            symbols[tag] = symbol
    readable_symbols = readable(symbols.values())
    names: dict[int, str | None] = {
        tag: _PREFIX.sub("", readable_symbols[symbol]) for tag, symbol in symbols.items()
    }
    if python:
        names |= {tag: python.objects.type_name(tag) for tag in of_objects}
    return tuple("FILE" if index == TYPE_FILE else names.get(tag) for index, tag in enumerate(tags))
