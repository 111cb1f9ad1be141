"""Names addresses from ELF symbol tables: .dynsym, .symtab and MiniDebugInfo."""

from __future__ import annotations

import contextlib
import io
import lzma
from collections.abc import Callable, Collection, Iterator

import numpy as np

from tracer.errors import MalformedFile
from tracer.target.elf import Elf
from tracer.target.symbol_table import TYPE_MASK, SymbolTable

# Types of symbols.
CODE = (0, 2, 10)  # STT_NOTYPE, as assembly leaves it, STT_FUNC and STT_GNU_IFUNC
_DATA = (1,)  # STT_OBJECT
THREAD_LOCAL = (6,)  # STT_TLS
_LARGEST_MINI_DEBUG_INFO = 64 << 20  # unpacked; a few bytes of xz can expand to gigabytes
_MOST_OVERLAPPING = 64  # symbols that are tried for one address; a damaged table could make that all of them


def _mini_debug_info(elf: Elf) -> SymbolTable | None:
    section = elf.section(".gnu_debugdata")
    if not section:
        return None
    unpacker = lzma.LZMADecompressor(memlimit=2 * _LARGEST_MINI_DEBUG_INFO)
    try:
        image = unpacker.decompress(elf.read_at(section.offset, section.file_size), _LARGEST_MINI_DEBUG_INFO)
    except lzma.LZMAError:
        image = b""
    if not unpacker.eof:
        raise MalformedFile(f"The MiniDebugInfo of {elf.name} is damaged or too large.")
    return Elf(io.BytesIO(image), elf.name).static_symbols()


def _exported(elf: Elf) -> SymbolTable | None:
    """A debug file keeps the headers that lead to .dynsym, but not the table."""
    with contextlib.suppress(MalformedFile):  # the table is found without sections
        if elf.section(".symtab") and not elf.section(".dynsym"):
            return None
    return elf.dynamic_symbols()


def symbol_tables(elf: Elf, complain: Callable[[str], None]) -> Iterator[SymbolTable]:
    """Exported names come first, so that a function has the same name with and without debug files."""
    for read in (_exported, Elf.static_symbols, _mini_debug_info):
        try:
            if table := read(elf):
                yield table
        except MalformedFile as error:
            complain(str(error))


def _plainest(symbol: str) -> tuple[int, int, bool, str]:
    """Orders the aliases of one function as a programmer knows them: `malloc` before `__libc_malloc`."""
    name, _, version = symbol.partition("@")
    return len(name) - len(name.lstrip("_")), len(name), not version, name


def covering(
    table: SymbolTable, kinds: Collection[int], addresses: Collection[int]
) -> dict[int, tuple[str, int]]:
    """The symbol that each address lies inside, and how far in. A nearby symbol is no answer.

    Symbols can nest and overlap. They are sorted by their starts, beside the furthest end so far, so two
    binary searches bound those that may cover an address. The one that starts last is the innermost.
    """
    entries = table.entries
    usable = (
        np.isin(entries["info"] & TYPE_MASK, list(kinds)) & (entries["section"] != 0) & (entries["size"] != 0)
    )
    indices = np.flatnonzero(usable)
    indices = indices[np.argsort(entries["value"][indices], kind="stable")]
    starts = entries["value"][indices]
    ends = starts + entries["size"][indices]
    furthest = np.maximum.accumulate(ends)
    wanted = np.array([address for address in addresses if 0 <= address < 1 << 64], np.uint64)
    firsts, lasts = furthest.searchsorted(wanted, "right"), starts.searchsorted(wanted, "right")
    found = {}
    for address, first, last in zip(wanted.tolist(), firsts.tolist(), lasts.tolist()):
        inside = [i for i in range(max(first, last - _MOST_OVERLAPPING), last) if address < int(ends[i])]
        aliases = [
            name for i in inside if starts[i] == starts[inside[-1]] and (name := table.name(indices[i]))
        ]
        if aliases:
            found[address] = min(aliases, key=_plainest), address - int(starts[inside[-1]])
    return found


def data_symbols(elf: Elf, addresses: Collection[int]) -> dict[int, tuple[str, int]]:
    """The global or vtable that each ELF address lies inside, still mangled, and how far in."""
    found: dict[int, tuple[str, int]] = {}
    for table in symbol_tables(elf, lambda _: None):
        found = covering(table, _DATA, addresses) | found
    return found
