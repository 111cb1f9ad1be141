"""The unwind tables of a check. A file's rows are compiled once, for all the processes that load it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot, stacks
from tracer.engine import layout
from tracer.engine.tap.spans import Spans
from tracer.errors import MalformedFile
from tracer.libbpf import BpfObject
from tracer.target.elf import Elf
from tracer.target.module_files import MOST_SHARED_FILES
from tracer.target.modules import Module
from tracer.unwind.rows import ROW, compile_table

# Both are for the processes that run at one time. The C library has 30,000 rows, and LLVM about a million.
CAPACITIES = {"rows": 1 << 22, "modules": 1 << 16}
_WORD_MASK = (1 << 64) - 1


class SharedTables:
    def __init__(self, bpf: BpfObject) -> None:
        self.blind_spots: dict[BlindSpot, None] = {}
        self._rows = bpf.view("rows", ROW, CAPACITIES["rows"])
        self._modules = bpf.view("modules", layout.MODULE, CAPACITIES["modules"])
        self._row_spans, self._module_spans = Spans(len(self._rows)), Spans(len(self._modules))
        self._placed: dict[Elf, tuple[int, int]] = {}  # the first row and their number
        self._published: dict[ProcessTable, tuple[int, Sequence[Module]]] = {}  # with its first entry
        self._generations = itertools.count(2, 2)

    def _forget_unused_files(self) -> None:
        used = {module.elf for _, modules in self._published.values() for module in modules}
        for elf in self._placed.keys() - used:
            first, count = self._placed.pop(elf)
            if count:
                self._row_spans.give_back(first)

    def _compile(self, module: Module) -> tuple[int, int]:
        try:
            rows, damaged = compile_table(module.elf)
        except MalformedFile as error:
            self.blind_spots[stacks.UNWIND_TABLE_UNREADABLE(reason=error)] = None
            return 0, 0
        if damaged:
            self.blind_spots[stacks.UNWIND_TABLE_DAMAGED(path=module.path)] = None
        if (first := self._row_spans.take(len(rows))) is None:
            self._forget_unused_files()
            first = self._row_spans.take(len(rows))
        if first is None:
            self.blind_spots[stacks.UNWIND_TABLE_FULL(path=module.path)] = None
            return 0, 0
        self._rows[first : first + len(rows)] = rows
        return first, len(rows)

    def _place(self, module: Module) -> tuple[int, int]:
        if module.elf not in self._placed:
            if len(self._placed) > 2 * MOST_SHARED_FILES:  # each keeps its file open
                self._forget_unused_files()
            self._placed[module.elf] = self._compile(module)
        return self._placed[module.elf]

    def publish(self, table: ProcessTable, settings: NDArray[Any], modules: Sequence[Module]) -> None:
        """Gives a process a new list of modules, while its other threads may be unwinding.

        Its settings have room for two lists, and the generation's lowest bit says which is in use. So the
        other is filled in first. The generation is one that no process has had, as cached recipes and digests
        go by it.
        """
        spans = sorted((*span, index) for index, module in enumerate(modules) for span in module.code_spans)
        del spans[layout.MAX_MODULES :]
        if (first := self._module_spans.take(len(spans))) is None:
            self.blind_spots[stacks.UNWIND_TABLE_FULL(path=modules[0].path)] = None
            return
        self.withdraw(table)
        self._published[table] = first, modules
        entries = []
        for start, end, index in spans:
            module = modules[index]
            addresses = (each & _WORD_MASK for each in (start, end, module.bias))
            entries.append((*addresses, *self._place(module), table.id_of(module), 0, 0, 0))
        self._modules[first : first + len(entries)] = np.array(entries, layout.MODULE)
        half = ~int(settings["generation"][0]) & 1
        settings["first_module"][0, half], settings["module_count"][0, half] = first, len(entries)
        settings["generation"] = next(self._generations) + half

    def withdraw(self, table: ProcessTable) -> None:
        if table in self._published:
            self._module_spans.give_back(self._published.pop(table)[0])


class ProcessTable:
    """The ids by which one process's frames name its modules. A child keeps its parent's."""

    def __init__(self, parent: ProcessTable | None = None) -> None:
        self.by_id: dict[int, Module] = dict(parent.by_id) if parent else {}
        self.by_fingerprint: dict[int, Module] = {}  # none, as a process is held whenever its modules change
        self._ids = {(module.elf, module.bias): number for number, module in self.by_id.items()}

    def id_of(self, module: Module) -> int:
        """0, which stands for unknown code, once the ids are used up."""
        key, number = (module.elf, module.bias), len(self._ids) + 1
        if key not in self._ids and number < layout.MODULE_UNLOADABLE:
            self._ids[key], self.by_id[number] = number, module
        return self._ids.get(key, 0)
