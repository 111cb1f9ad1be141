"""What each module defines and imports of the functions that leaktop hooks."""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import re
from typing import Literal, NamedTuple

from tracer.engine.image import gate_image
from tracer.errors import MalformedFile
from tracer.target.elf import Elf, Relocation, Version
from tracer.target.module_files import MOST_SHARED_FILES
from tracer.target.modules import Module
from tracer.target.symbol_table import Symbol, SymbolTable

_log = logging.getLogger(__name__)

# The libraries that leaktop knows. Each is recognised by a symbol that only it exports.
Library = Literal["glibc", "musl", "jemalloc", "tcmalloc", "mimalloc", "c++"]
_MARKS: dict[str, Library] = {
    "gnu_get_libc_version": "glibc",
    "_dl_debug_addr": "musl",
    "mallctl": "jemalloc",
    "tc_malloc": "tcmalloc",
    "mi_malloc": "mimalloc",
}
# These only pass their call on to another hooked function, which would record it a second time.
_WRAPPERS: dict[Library | None, tuple[str, ...]] = {
    "glibc": ("reallocarray",),
    "musl": ("reallocarray", "memalign", "valloc"),
}
_ALLOCATORS = ("jemalloc", "tcmalloc", "mimalloc")
_CXX_RUNTIMES = ("libstdc++.so", "libc++.so", "libc++abi.so")
_PREFIXES = ("", "je_", "_rjem_")  # jemalloc, as C and Rust programs link it in
FOR_TRIMS = ("malloc_trim", "clock_gettime", "__errno_location")
_OTHERS = ("strdup", "_exit", "_dl_debug_state", "la_version", "Py_Initialize", *FOR_TRIMS)
# The known allocators' functions that make, resize or free blocks, whether leaktop hooks them or not.
_ENTRY_POINT = re.compile(
    r"xallocx|mi_(?:heap_)?(?:\w*alloc(?:[fn]|arr|array)?(?:_small|_aligned|_aligned_at|_new|_new_n)?"
    r"|strn?dup|realpath|expand)|mi_new_\w+|mi_heap_destroy"
)
# From the messages of each, which stripping leaves.
_SIGNATURES = {b"<jemalloc>: ": "jemalloc", b"TCMALLOC_": "tcmalloc", b"mimalloc: ": "mimalloc"}
_MOST_SEARCHED = 64 << 20  # bytes of read-only data, which is searched at the attach
_MOST_NAMED = 5  # functions in one sentence


class Entry(NamedTuple):
    """What the loader asks of an entry in a dynamic symbol table, be it a definition or a reference."""

    function: str
    address: int | None  # None for a reference
    version: Version
    is_ordinary: bool
    is_weak: bool


@functools.lru_cache(16)  # a suite runs the same few programs again and again
def _linked_in(elf: Elf) -> dict[str, Symbol]:
    names = {prefix + name: name for prefix in _PREFIXES for name in (*gate_image().shapes, *_OTHERS)}
    try:
        return {names[name]: symbol for name, symbol in elf.static_symbols().defined(names).items()}
    except MalformedFile as error:
        _log.warning("no allocator can be looked for in a symbol table: %s", error)
        return {}


class Exports:
    """Addresses are the file's own."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.problem: str | None = None
        self.dynamic: dict[str, Symbol] = {}
        self.entries: dict[int, Entry] = {}  # of the hooked functions, by their place in the table
        self.relocations: list[Relocation] = []
        self.library: Library | None = None
        self.indirect: list[str] = []  # their symbols are not the functions, but code that picks them
        if not module.whole:
            return
        functions = gate_image().shapes
        try:
            table = module.elf.dynamic_symbols()
            self.dynamic = table.defined([*functions, *_MARKS, *_OTHERS])
            self.indirect = sorted(
                name for name in functions if name in self.dynamic and self.dynamic[name].indirect
            )
            names = table.indices(functions)
            self.entries = {index: self._entry(table, index, name) for index, name in names.items()}
            self.relocations = module.elf.relocations(names)
            self.library = self._library()
            self.problem = (
                self._indirect_functions()
                or self._bundled_allocator()
                or self._untraced_import(table)
                or self._hidden_allocator()
            )
        except MalformedFile as error:
            self.problem = str(error)

    def _entry(self, table: SymbolTable, index: int, function: str) -> Entry:
        address = int(table.entries["value"][index]) if table.entries["section"][index] else None
        version = self.module.elf.version_of(index)
        return Entry(function, address, version, table.is_ordinary(index), table.is_weak(index))

    def _library(self) -> Library | None:
        if self.module.name.startswith(_CXX_RUNTIMES):
            return "c++"
        return next((_MARKS[mark] for mark in _MARKS if mark in self.dynamic), None)

    @property
    def is_c_library(self) -> bool:
        return self.library in ("glibc", "musl")

    @property
    def only_allocates(self) -> bool:
        """Whether this is an allocator's own library, rather than one that has it linked in."""
        return self.library in _ALLOCATORS and self.module.name.startswith(f"lib{self.library}")

    def can_trace(self, function: str) -> bool:
        """Not an ifunc, nor what the C library only passes on to another hooked function, maybe by a jump."""
        symbol = self.dynamic.get(function) or self.defined[function]
        return not symbol.indirect and function not in _WRAPPERS.get(self.library, ())

    def _indirect_functions(self) -> str | None:
        names = ", ".join(self.indirect)
        return f"{self.module.name} picks its {names} by an ifunc, which is not traced." if names else None

    def _bundled_allocator(self) -> str | None:
        is_library = not self.module.elf.segment("PT_INTERP")
        if self.library in _ALLOCATORS and is_library and not self.only_allocates:
            return f"{self.module.name} has {self.library} linked in, and can call it directly."
        return None

    def _untraced_import(self, table: SymbolTable) -> str | None:
        names = {
            name
            for index, name in table.beginning([b"mi_", b"xal"]).items()
            if not table.entries["section"][index] and _ENTRY_POINT.fullmatch(name)
        }
        untraced = ", ".join(sorted(names - gate_image().shapes.keys())[:_MOST_NAMED])
        return f"{self.module.name} uses {untraced}, which leaktop does not trace." if untraced else None

    def _hidden_allocator(self) -> str | None:
        elf, name = self.module.elf, self.module.name
        if self.library or not elf.segment("PT_INTERP") or "Py_Initialize" in self.dynamic:
            return None
        if elf.section(".go.buildinfo"):
            return f"{name} is written in Go, which has an allocator of its own."
        text = elf.section(".rodata")
        if not text or elf.section(".symtab") or "malloc" in self.dynamic:
            return None
        content = elf.read_at(text.offset, min(text.file_size, _MOST_SEARCHED))
        found = next((allocator for mark, allocator in _SIGNATURES.items() if mark in content), None)
        return found and f"{name} seems to have {found} linked in, with no symbols to find it by."

    @functools.cached_property
    def defined(self) -> dict[str, Symbol]:
        """Also what is linked in and not exported, unless the file is stripped."""
        private = _linked_in(self.module.elf)
        # Since 3.13, Python carries a mimalloc beside the malloc that it uses.
        if "Py_Initialize" in self.dynamic:
            private = {name: symbol for name, symbol in private.items() if not name.startswith("mi_")}
        return private | self.dynamic

    def span(self, function: str) -> tuple[int, int]:
        """Where an exported function lies in the process, and its size."""
        symbol = self.dynamic[function]
        return self.module.bias + symbol.address, symbol.size


class ExportsCache(dict[Module, Exports]):
    def __missing__(self, module: Module) -> Exports:
        exports = self[module] = Exports(module)
        return exports


class SharedExports(ExportsCache):
    """For one of many processes that load the same files. Each file is read once for them all."""

    def __missing__(self, module: Module) -> Exports:
        exports = self[module] = copy.copy(_exports_of_file(_SameFile(module.elf, module.whole, module)))
        exports.module = module
        return exports


@dataclasses.dataclass(frozen=True)
class _SameFile:
    elf: Elf
    whole: bool
    module: Module = dataclasses.field(compare=False)


@functools.lru_cache(MOST_SHARED_FILES)
def _exports_of_file(file: _SameFile) -> Exports:
    return Exports(file.module)


def is_operator(function: str) -> bool:
    return function.startswith("_Z")
