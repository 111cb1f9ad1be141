"""What each module defines and imports of the functions that leaktop hooks."""

from __future__ import annotations

import functools
from typing import Literal

from tracer.engine.image import gate_image
from tracer.errors import MalformedFile
from tracer.target.elf import Relocation, Symbol
from tracer.target.modules import Module

Family = Literal["glibc", "musl", "jemalloc", "tcmalloc", "mimalloc", "c++"]
_MARKS: dict[str, Family] = {
    "gnu_get_libc_version": "glibc",
    "_dl_debug_addr": "musl",
    "mallctl": "jemalloc",
    "tc_malloc": "tcmalloc",
    "mi_malloc": "mimalloc",
}
_CXX_RUNTIMES = ("libstdc++.so", "libc++.so", "libc++abi.so")
_PREFIXES = ("", "je_", "_rjem_")  # jemalloc, as C and Rust programs link it in
_OTHERS = ("strdup", "_exit", "_dl_debug_state")


class Exports:
    """Addresses are the file's own."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.problem: str | None = None
        self.dynamic: dict[str, Symbol] = {}
        self.relocations: list[Relocation] = []
        functions = gate_image().shapes
        try:
            table = module.elf.dynamic_symbols()
            self.dynamic = table.defined([*functions, *_MARKS, *_OTHERS])
            self.relocations = module.elf.relocations(table.indices(functions))
        except MalformedFile as error:
            self.problem = str(error)
        self.family: Family | None = next((_MARKS[mark] for mark in _MARKS if mark in self.dynamic), None)
        if module.name.startswith(_CXX_RUNTIMES):
            self.family = "c++"

    @functools.cached_property
    def defined(self) -> dict[str, Symbol]:
        """Also what is linked in and not exported, unless the file is stripped."""
        names = {prefix + name: name for prefix in _PREFIXES for name in (*gate_image().shapes, *_OTHERS)}
        try:
            private = self.module.elf.static_symbols().defined(names)
        except MalformedFile:
            private = {}
        return {names[name]: symbol for name, symbol in private.items()} | self.dynamic

    def span(self, function: str) -> tuple[int, int]:
        """Where an exported function lies in the process, and its size."""
        symbol = self.dynamic[function]
        return self.module.bias + symbol.address, symbol.size


class ExportsCache(dict[Module, Exports]):
    def __missing__(self, module: Module) -> Exports:
        exports = self[module] = Exports(module)
        return exports


def is_operator(function: str) -> bool:
    return function.startswith("_Z")


def is_wrapper(function: str, exports: Exports) -> bool:
    """Whether the C library only passes this call on to another hooked function, perhaps by a tail jump."""
    if exports.family == "musl":
        return function in ("reallocarray", "memalign", "valloc", "posix_memalign")
    return exports.family == "glibc" and function == "reallocarray"
