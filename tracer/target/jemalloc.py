"""Tells from a file whether it has jemalloc 5 in it, and finds its functions under whatever prefix."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection

from tracer.errors import MalformedFile
from tracer.target.elf import Elf
from tracer.target.symbol_table import Symbol, SymbolTable
from tracer.text import decode

_SIGNATURE = b"<jemalloc>: "  # begins its messages, which stripping leaves
# The root of its radix tree is a global of at least this size, so most files need not be searched.
_SMALLEST_ROOT = 256 << 10
_MOST_SEARCHED = 256 << 20  # of a file's constants
_LONGEST_PREFIX, _MOST_PREFIXES = (
    64,
    8,
)  # real ones are like `_rjem_`; these bound the work for a damaged file

# Where malloc and operator new go when the thread's cache has no block for them, from 5.2 on.
SLOW_PATH = "malloc_default"


def has_jemalloc(elf: Elf) -> bool:
    with contextlib.suppress(MalformedFile):
        if any(load.memory_size - load.file_size >= _SMALLEST_ROOT for load in elf.loads):
            section = elf.section(".rodata")
            parts = [section] if section else [load for load in elf.loads if not load.writable]
            return any(
                _SIGNATURE in elf.read_at(each.offset, min(each.file_size, _MOST_SEARCHED)) for each in parts
            )
    return False


def _prefixes(table: SymbolTable, ending: str) -> set[str]:
    """A linker may store one name as the tail of another, so the usual prefixes are always tried."""
    found = {"", "je_"}
    for match in re.finditer(re.escape(ending.encode() + b"\0"), table.strings):
        if len(found) < _MOST_PREFIXES:
            before = table.strings[max(match.start() - _LONGEST_PREFIX, 0) : match.start()]
            found.add(decode(before.rpartition(b"\0")[2]))
    return found


def jemalloc_functions(elf: Elf, names: Collection[str]) -> list[tuple[str, Symbol]]:
    """Those of these that the file defines, and SLOW_PATH, by their plain names. Raises MalformedFile."""
    found: dict[int, tuple[str, Symbol]] = {}
    for table in (elf.dynamic_symbols(), elf.static_symbols()):
        # Every build has this variable, whichever functions the linker has dropped.
        public = [
            prefix for prefix in _prefixes(table, "malloc_conf") if table.defined([prefix + "malloc_conf"])
        ]
        plain = {prefix + name: name for prefix in public for name in names}
        plain |= {name: name for name in names if name.startswith("_Z") and public}
        plain |= {prefix + SLOW_PATH: SLOW_PATH for prefix in _prefixes(table, SLOW_PATH)}
        found |= {symbol.address: (plain[name], symbol) for name, symbol in table.defined(plain).items()}
    return list(found.values())
