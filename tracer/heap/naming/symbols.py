"""Looks up the variables and vtables of the loaded modules."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from tracer.errors import MalformedFile
from tracer.heap.caching import per_file
from tracer.heap.memory.base import Memory
from tracer.symbols.demangle import demangle
from tracer.symbols.files import debug_file_of
from tracer.symbols.tables import data_symbols
from tracer.target.elf import Elf
from tracer.target.modules import Module

# The compiler adds it to any variable whose type has a std::string in it.
_ABI_TAG = re.compile(r"\[abi:\w+\]")
_MOST_REMEMBERED = 100_000
_readable: dict[str, str] = {}  # demangling starts a process, and each scan of a run meets the same names


@per_file
def _symbols_by_address(_: Elf) -> dict[int, tuple[str, int] | None]:
    return {}


def _symbols_in(
    memory: Memory, module: Module, addresses: Collection[int]
) -> dict[int, tuple[str, int] | None]:
    """By the addresses in its file. What the module itself lacks may be in its separate debug file."""
    known = _symbols_by_address(module.elf)
    if new := [address for address in addresses if address not in known]:
        found: dict[int, tuple[str, int]] = {}
        with contextlib.suppress(MalformedFile, OSError):
            found = data_symbols(module.elf, new)
            for elf in memory.debug_files.find(debug_file_of(module.elf)) if len(found) < len(new) else ():
                found = data_symbols(elf, new) | found
        known.update({address: found.get(address) for address in new})
    return known


def symbols_at(memory: Memory, addresses: Iterable[int]) -> dict[int, tuple[str, int]]:
    """The symbol that each address lies inside, still mangled, and how far in."""
    by_module: dict[Module, list[int]] = defaultdict(list)
    for address in addresses:
        if module := memory.module_at(address):
            by_module[module].append(address - module.bias)
    found: dict[int, tuple[str, int]] = {}
    for module, inside in by_module.items():
        symbols = _symbols_in(memory, module, inside)
        found |= {module.bias + at: symbol for at in inside if (symbol := symbols[at])}
    return found


def readable(symbols: Collection[str]) -> dict[str, str]:
    if len(_readable) > _MOST_REMEMBERED:
        _readable.clear()
    known = {symbol: name for symbol in symbols if (name := _readable.get(symbol))}
    if new := set(symbols) - set(known):
        known |= {symbol: _ABI_TAG.sub("", name) for symbol, name in demangle(new).items()}
        _readable.update(known)
    return known
