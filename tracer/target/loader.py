"""Reads the dynamic loader's own list of modules, from outside."""

from __future__ import annotations

import struct
from typing import NamedTuple

from tracer.target.modules import Module, Modules
from tracer.target.process import Process

_DT_DEBUG = 21
_AT_ENTRY = 9
_STATE_OFFSET = 24
_MOST_ENTRIES = 10_000


class LinkMap(NamedTuple):
    modules: list[Module]  # in the order in which symbols are looked up, the program first
    loader: Module | None
    state_address: int  # of r_state: 0 while no library is being added or removed
    consistent: bool


def entry_module(process: Process, modules: Modules) -> Module | None:
    """What the kernel executed."""
    vector = process.read_file("auxv")
    entries = dict(struct.iter_unpack("<QQ", vector[: len(vector) // 16 * 16]))
    return modules.at(entries.get(_AT_ENTRY, 0))


def _debug_address(process: Process, module: Module) -> int:
    if segment := module.elf.segment("PT_DYNAMIC"):
        table = process.read(module.bias + segment.address, min(segment.memory_size, 4096))
        for tag, value in struct.iter_unpack("<QQ", table[: len(table) // 16 * 16]):
            if tag in (0, _DT_DEBUG):
                return int(value) if tag else 0
    return 0


def read_link_map(process: Process, modules: Modules) -> LinkMap | None:
    """None for a static program, and before the loader has started."""
    address = next(filter(None, (_debug_address(process, module) for module in modules.loaded)), 0)
    debug = process.read(address, 40)
    if len(debug) < 40:
        return None
    entry, state, loader_base = struct.unpack("<8xQ8xI4xQ", debug)
    ordered = []
    for _ in range(_MOST_ENTRIES):
        if len(link := process.read(entry, 32)) < 32:
            break
        dynamic, entry = struct.unpack("<16xQQ", link)
        if (module := modules.at(dynamic)) and module not in ordered:
            ordered.append(module)
    loader = modules.at(loader_base) if loader_base else None
    return LinkMap(ordered, loader, address + _STATE_OFFSET, state == 0) if ordered else None
