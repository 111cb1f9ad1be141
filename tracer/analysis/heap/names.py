"""Names the types of blocks, and the roots that hold them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Sequence

from tracer.analysis.heap.native import OUTSIDE_MEMORY, TAG_FILE
from tracer.analysis.heap.roots import RootSet
from tracer.errors import MalformedFile
from tracer.symbols.demangle import demangle
from tracer.symbols.tables import data_symbols
from tracer.target.modules import Module
from tracer.target.process import Process

_FILE_MAGIC = 0xFBAD
_VTABLE_HEADER = 16  # the offset to the whole object, and its type_info
_TYPE_NAME = re.compile(rb"\*?([\w.$]+)\0")
_PREFIX = re.compile("^(typeinfo name|vtable) for ")


class Names:
    def __init__(self, process: Process, modules: Sequence[Module]) -> None:
        self._process = process
        self._modules = modules
        self._types: dict[int, str | None] = {0: None, TAG_FILE: "FILE"}

    def _module_at(self, address: int) -> Module | None:
        return next((module for module in self._modules if module.holds(address)), None)

    def _symbols(self, addresses: Collection[int]) -> dict[int, tuple[str, int]]:
        found: dict[int, tuple[str, int]] = {}
        for module in self._modules:
            if inside := [address - module.bias for address in addresses if module.holds(address)]:
                with contextlib.suppress(MalformedFile, OSError):
                    found |= {module.bias + at: name for at, name in data_symbols(module, inside).items()}
        return found

    def _rtti_name(self, vtable: int) -> str | None:
        type_info = self._process.read_word(vtable - 8)
        name = type_info and self._process.read_word(type_info + 8)
        found = _TYPE_NAME.match(self._process.read(name, 2048)) if name else None
        return found[1].decode() if found else None

    def _class_symbol(self, vtable: int) -> str | None:
        """From RTTI, which stripping leaves in place. A real type_info is itself of a known class."""
        type_info = self._process.read_word(vtable - 8)
        own_vtable = type_info and self._process.read_word(type_info)
        if own_vtable and (self._rtti_name(own_vtable) or "").endswith("class_type_infoE"):
            name = self._rtti_name(vtable)
            return name and f"_ZTS{name}"
        return None

    def tag_of(self, block: int) -> int:
        """What the census would have noted for the block at this address."""
        word = self._process.read_word(block) or 0
        if word >> 16 & 0xFFFF == _FILE_MAGIC:
            return TAG_FILE
        return word if self._module_at(word) else 0

    def types(self, tags: Collection[int]) -> dict[int, str | None]:
        new = {tag for tag in tags if tag not in self._types}
        vtables = [tag for tag in new if self._process.read_word(tag - _VTABLE_HEADER) == 0]
        symbols = {tag: symbol for tag in vtables if (symbol := self._class_symbol(tag))}
        without_rtti = [tag for tag in vtables if self._process.read_word(tag - 8) == 0]
        for tag, (symbol, offset) in self._symbols(without_rtti).items():
            if symbol.startswith("_ZTV") and offset >= _VTABLE_HEADER:
                symbols[tag] = symbol
        readable = demangle(symbols.values()) if symbols else {}
        for tag in new:
            self._types[tag] = _PREFIX.sub("", readable[symbols[tag]]) if tag in symbols else None
        return self._types

    def roots(self, addresses: Collection[int], roots: RootSet) -> dict[int, str]:
        symbols = self._symbols(addresses)
        readable = demangle(name for name, _ in symbols.values()) if symbols else {}
        named = {
            at: readable[name] + (f"+{offset}" if offset else "") for at, (name, offset) in symbols.items()
        }
        return {address: named.get(address) or self._place(address, roots) for address in addresses}

    def _place(self, address: int, roots: RootSet) -> str:
        if address == OUTSIDE_MEMORY:
            return "a register or the kernel"
        if module := self._module_at(address):
            return f"a global at {module.name}+{address - module.bias:#x}"
        for stack in roots.stacks:
            if stack.start <= address < stack.end:
                return f"the stack or TLS of {f'thread {stack.tid}' if stack.tid else 'an exited thread'}"
        path = next((each.path for each in roots.mappings if each.start <= address < each.end), "")
        return f"{path or 'anonymous memory'} at {address:#x}"
