"""Looks up the variables and vtables of the loaded modules."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from tracer.errors import MalformedFile
from tracer.heap.memory.base import Memory
from tracer.symbols.demangle import demangle
from tracer.symbols.tables import data_symbols
from tracer.target.modules import Module

_ABI_TAG = re.compile(
    r"\[abi:\w+\]"
)  # the compiler adds it to any variable whose type has a std::string in it
_MOST_REMEMBERED = 100_000
_readable: dict[str, str] = {}  # demangling starts a process, and each scan of a run meets the same names


def symbols_at(memory: Memory, addresses: Iterable[int]) -> dict[int, tuple[str, int]]:
    """The symbol that each address lies inside, still mangled, and how far in."""
    by_module: dict[Module, list[int]] = defaultdict(list)
    for address in addresses:
        if module := memory.module_at(address):
            by_module[module].append(address - module.bias)
    found: dict[int, tuple[str, int]] = {}
    for module, inside in by_module.items():
        with contextlib.suppress(MalformedFile, OSError):
            found |= {module.bias + at: symbol for at, symbol in data_symbols(module, inside).items()}
    return found


def readable(symbols: Collection[str]) -> dict[str, str]:
    if len(_readable) > _MOST_REMEMBERED:
        _readable.clear()
    known = {symbol: name for symbol in symbols if (name := _readable.get(symbol))}
    if new := set(symbols) - set(known):
        known |= {symbol: _ABI_TAG.sub("", name) for symbol, name in demangle(new).items()}
        _readable.update(known)
    return known
