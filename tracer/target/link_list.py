"""Reads the dynamic loader's own list of what it has loaded: `r_debug` and its `link_map` records."""

from __future__ import annotations

import struct
from typing import NamedTuple

from tracer.target.process import Process

_DT_DEBUG = 21
_LARGEST_DYNAMIC_SECTION = 4096  # 256 entries; a program has some dozens
_DEBUG = struct.Struct("<8xQ8xI4xQ")  # r_map, r_state and r_ldbase
_STATE_OFFSET = 24
_RECORD = struct.Struct("<Q8xQQ")  # l_addr, l_ld and l_next
_NEXT_OFFSET = 24
_MOST_ENTRIES = 10_000  # the list is the target's to corrupt


class Link(NamedTuple):
    bias: int
    dynamic_section: int  # its address
    next_at: int  # where the pointer to the next record is


class LinkList(NamedTuple):
    links: list[Link]  # in the order in which symbols are looked up, the program first
    loader_bias: int
    state_address: int  # of r_state: 0 while no library is being added or removed
    consistent: bool

    @property
    def lasting(self) -> list[Link]:
        """Some that can never be unloaded. The loader is there from the start, and dlopen only appends."""
        biases = [link.bias for link in self.links]
        return self.links[: biases.index(self.loader_bias) + 1 if self.loader_bias in biases else 1]


def debug_address(process: Process, dynamic_section: int, size: int) -> int:
    """Where the list is, which the loader writes into the program's dynamic section. 0 if it has not."""
    table = process.read(dynamic_section, min(size, _LARGEST_DYNAMIC_SECTION))
    for tag, value in struct.iter_unpack("<QQ", table[: len(table) // 16 * 16]):
        if tag in (0, _DT_DEBUG):
            return int(value) if tag else 0
    return 0


def read_link_list(process: Process, address: int) -> LinkList | None:
    if len(debug := process.read(address, _DEBUG.size)) < _DEBUG.size:
        return None
    record, state, loader_bias = _DEBUG.unpack(debug)
    links: list[Link] = []
    while len(links) < _MOST_ENTRIES and len(data := process.read(record, _RECORD.size)) == _RECORD.size:
        next_at = record + _NEXT_OFFSET
        bias, dynamic_section, record = _RECORD.unpack(data)
        links.append(Link(bias, dynamic_section, next_at))
    return LinkList(links, loader_bias, address + _STATE_OFFSET, state == 0)
