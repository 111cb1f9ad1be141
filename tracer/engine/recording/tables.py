"""Keeps the recorder's unwind tables in step with the target's modules."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot, stacks
from tracer.engine import layout
from tracer.engine.libbpf import BpfObject
from tracer.errors import MalformedFile
from tracer.target.modules import Module
from tracer.unwind.rows import ROW, compile_table

_ROOM_FOR_LATER_MODULES = 1 << 20  # rows
_MOST_ROWS = 1 << 24
_MOST_IDS = 1 << 16


def _identity(module: Module) -> Hashable:
    return module.build_id, module.code.device, module.code.inode


class UnwindTables:
    def __init__(self, modules: Sequence[Module]) -> None:
        self.blind_spots: list[BlindSpot] = []
        self.by_id: list[Module | None] = [None]  # 0 is for code outside every module
        self._ids: dict[Hashable, int] = {}
        self._placed: dict[Hashable, tuple[int, int]] = {}
        self._unsent: list[tuple[int, NDArray[Any]]] = []
        self._used, self.capacity = 0, _MOST_ROWS
        for module in modules:
            self._place(module)
        self.capacity = min(self._used + _ROOM_FOR_LATER_MODULES, _MOST_ROWS)

    def _place(self, module: Module) -> tuple[int, int]:
        """The module's first row and number of rows."""
        key = _identity(module)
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

    def _id(self, module: Module) -> int:
        """A library that returns to the same address keeps its id, and so its stacks keep their keys."""
        key = (_identity(module), module.bias)
        if key not in self._ids and len(self.by_id) < _MOST_IDS:
            self._ids[key] = len(self.by_id)
            self.by_id.append(module)
        return self._ids.get(key, 0)

    def publish(self, bpf: BpfObject, settings: NDArray[Any], modules: Sequence[Module]) -> None:
        word = (1 << 64) - 1
        entries = sorted(
            (start & word, end & word, module.bias & word, *self._place(module), self._id(module), 0)
            for module in modules
            for start, end in module.code_spans
        )[: layout.MAX_MODULES]
        if self._unsent:
            shared = bpf.view("rows", ROW, self._used)
            while self._unsent:
                first, rows = self._unsent.pop()
                shared[first : first + len(rows)] = rows
        # The recorder goes on reading the other half until the generation changes.
        generation = int(settings["generation"][0]) + 1
        half = bpf.view("modules", layout.MODULE, 2 * layout.MAX_MODULES).reshape(2, -1)[generation % 2]
        half[: len(entries)] = np.array(entries, layout.MODULE)
        settings["first_module"][0, generation % 2] = generation % 2 * layout.MAX_MODULES
        settings["module_count"][0, generation % 2] = len(entries)
        settings["generation"] = generation
