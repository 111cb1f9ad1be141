"""Keeps the recorder's unwind tables in step with the target's modules."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot, stacks
from tracer.engine import layout
from tracer.errors import MalformedFile
from tracer.libbpf import BpfObject
from tracer.target.elf import Elf
from tracer.target.modules import Module, Modules
from tracer.unwind.rows import ROW, compile_table

# A BPF array cannot grow, so room is set aside for libraries that are loaded later. A row takes 8 bytes of
# the kernel's memory, so these are 8 and 128 MiB.
_ROOM_FOR_LATER_MODULES = 1 << 20
_MOST_ROWS = 1 << 24
_WORD = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, which spreads bits well in a product


def fingerprint_of(module: Module) -> int:
    """As bpf/identity.h computes it from memory. 0 unless the file's start is mapped, and never changes."""
    first = min(module.elf.loads, key=lambda load: load.address)
    if not module.whole or first.offset or first.writable:
        return 0
    digest, size = 0, layout.FINGERPRINTED_BYTES
    for (word,) in struct.iter_unpack("<Q", module.elf.head[:size].ljust(size, b"\0")):
        digest = (digest ^ digest >> 29 ^ word) * _GOLDEN & _WORD
    return digest | 1


class UnwindTables:
    def __init__(self, modules: Sequence[Module]) -> None:
        self.blind_spots: list[BlindSpot] = []
        self.by_id: dict[int, Module] = {}  # 0 is for code outside every module
        self.by_fingerprint: dict[int, Module] = {}  # those that can be unloaded
        self._entries: dict[Module, tuple[int, ...]] = {}
        self._placed: dict[Elf, tuple[int, int]] = {}
        self._unsent: list[tuple[int, NDArray[Any]]] = []
        self._used, self.capacity = 0, _MOST_ROWS
        for module in modules:
            self._place(module)
        self.capacity = min(self._used + _ROOM_FOR_LATER_MODULES, _MOST_ROWS)

    def _place(self, module: Module) -> tuple[int, int]:
        """The module's first row and number of rows."""
        key = module.elf
        if key not in self._placed:
            self._placed[key] = (0, 0)
            try:
                rows, damaged = compile_table(module.elf)
            except MalformedFile as error:
                self.blind_spots.append(stacks.UNWIND_TABLE_UNREADABLE(reason=error))
                return 0, 0
            if damaged:
                self.blind_spots.append(stacks.UNWIND_TABLE_DAMAGED(path=module.path))
            if self._used + len(rows) > self.capacity:
                self.blind_spots.append(stacks.UNWIND_TABLE_FULL(path=module.path))
                return 0, 0
            self._placed[key] = (self._used, len(rows))
            self._unsent.append((self._used, rows))
            self._used += len(rows)
        return self._placed[key]

    def _entry(self, module: Module, is_lasting: bool) -> tuple[int, ...] | None:
        """What follows the addresses in the table of modules. None if there is no id left for it.

        A library that returns to the same address keeps its id, and so its stacks keep their keys.
        """
        if module not in self._entries:
            if len(self.by_id) + 1 >= layout.MODULE_UNLOADABLE:
                return None  # its frames are then known by their fingerprint, and end their stacks
            fingerprint = 0 if is_lasting else fingerprint_of(module)
            identity = len(self.by_id) + 1 | (layout.MODULE_UNLOADABLE if fingerprint else 0)
            self.by_id[identity] = module
            if fingerprint:
                self.by_fingerprint[fingerprint] = module
            placed = self._place(module)
            self._entries[module] = (
                module.bias & _WORD,
                *placed,
                identity,
                0,  # unused
                module.start & _WORD,
                fingerprint,
            )
        return self._entries[module]

    def publish(self, bpf: BpfObject, settings: NDArray[Any], modules: Modules) -> None:
        """Sends the new rows, and then the sorted list of modules that leads to them.

        The probes run meanwhile and take no lock. So the map has room for two lists: the one that is not in
        use is written, and a new generation number switches over to it.
        """
        entries = sorted(
            (start & _WORD, end & _WORD, *entry)
            for module in modules.loaded
            if (entry := self._entry(module, module in modules.lasting))
            for start, end in module.code_spans
        )[: layout.MAX_MODULES]
        settings["later_links"] = modules.later_links & _WORD
        if self._unsent:
            shared = bpf.view("rows", ROW, self._used)
            while self._unsent:
                first, rows = self._unsent.pop()
                shared[first : first + len(rows)] = rows
        generation = int(settings["generation"][0]) + 1
        half = bpf.view("modules", layout.MODULE, 2 * layout.MAX_MODULES).reshape(2, -1)[generation % 2]
        half[: len(entries)] = np.array(entries, layout.MODULE)
        settings["first_module"][0, generation % 2] = generation % 2 * layout.MAX_MODULES
        settings["module_count"][0, generation % 2] = len(entries)
        settings["generation"] = generation
