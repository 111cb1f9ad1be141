"""Reads a traced process's memory and limits, and where its growth since the attach lies."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence

from tracer.accounting.arenas import python_arenas, runs_python
from tracer.analysis.placement import Placement
from tracer.blind_spots import BlindSpot, session
from tracer.errors import LeaktopError
from tracer.heap import LiveMemory
from tracer.heap.allocators.glibc_state import Malloc, find_malloc
from tracer.heap.memory.mappings import gate_ranges
from tracer.model import LimitName
from tracer.pace import Pace
from tracer.target.limits import growth_rooms, most_mappings
from tracer.target.maps import TABLES_PATH, Mapping
from tracer.target.memory import read_memory
from tracer.target.modules import Modules
from tracer.target.pagemap import Pagemap
from tracer.target.process import Process

_log = logging.getLogger(__name__)

# Shares of a core for finding where the growth lies: as a rule, and once it has changed by a tenth since.
_SHARE_OF_A_CORE, _SHARE_WHEN_STALE, _STALE_CHANGE = 0.0004, 0.02, 0.1
# Counting the mappings is dear if there are many, but the test of growth needs about so many counts in a run.
_FEWEST_COUNTS = 30
# The code of runtimes whose garbage collectors map a heap of their own: Java, Node.js, .NET and Erlang.
_COLLECTOR = re.compile(rb"/lib(?:jvm|node|coreclr)\.so|/(?:node|beam\.smp)\s")


def _gate_bytes(pagemap: Pagemap, mappings: Sequence[Mapping]) -> int:
    """The gate's state is in the target, and is no growth of the target's."""
    return sum(pagemap.anonymous_bytes(start, end) for start, end, _ in gate_ranges(mappings))


def _table_bytes(mappings: Sequence[Mapping]) -> int:
    """The gate's tables are shared memory, and wholly resident from the attach to the detach."""
    return sum(mapping.end - mapping.start for mapping in mappings if mapping.path == TABLES_PATH)


class Meter:
    def __init__(self, process: Process) -> None:
        self._process = process
        first = read_memory(process)
        self._placement = Placement(process.pid, first, first)
        self._malloc: Malloc | None = None
        self._first_heap_bytes = self._first_gate_bytes = self._first_table_bytes = 0
        self._first_arena_bytes = 0
        self._examined_at = first.resident_bytes
        self._pace, self._pace_when_stale = Pace(_SHARE_OF_A_CORE), Pace(_SHARE_WHEN_STALE)
        self._counting = Pace(_SHARE_OF_A_CORE, longest=lambda age: age / _FEWEST_COUNTS)
        self._mappings, self._has_collector = 0, False
        self._rooms: tuple[tuple[LimitName, int], ...] = ()
        self.blind_spots: list[BlindSpot] = []
        try:
            self._take_baseline()
        except LeaktopError as error:
            self.blind_spots.append(session.GROWTH_NOT_BROKEN_DOWN(reason=error))

    def _take_baseline(self) -> None:
        with Pagemap(self._process) as pagemap:
            self._first_heap_bytes = self._heap_bytes()
            self._first_gate_bytes = _gate_bytes(pagemap, mappings := self._process.maps())
            self._first_table_bytes = _table_bytes(mappings)
            self._first_arena_bytes = self._arena_bytes(mappings)

    def _arena_bytes(self, mappings: Sequence[Mapping]) -> int:
        if not runs_python(mappings):
            return 0
        with LiveMemory(self._process, []) as memory:
            return sum(end - start for start, end, _ in python_arenas(memory))

    def _heap_bytes(self) -> int:
        # A command that has only just started has no C library yet.
        modules = [] if self._malloc else Modules(self._process).loaded
        with LiveMemory(self._process, modules) as memory:
            malloc = self._malloc._replace(memory=memory) if self._malloc else find_malloc(memory)
            self._malloc = malloc
            for module in modules:
                module.elf.stream.close()
            return malloc.arena_bytes() + malloc.mapped()[1] if malloc else 0

    def _examined(self, placement: Placement) -> Placement:
        mappings = self._process.maps()
        with Pagemap(self._process) as pagemap:
            return placement._replace(
                heap_growth=self._heap_bytes() - self._first_heap_bytes,
                python_growth=self._arena_bytes(mappings) - self._first_arena_bytes,
                gate_growth=_gate_bytes(pagemap, mappings) - self._first_gate_bytes,
                table_growth=_table_bytes(mappings) - self._first_table_bytes,
            )

    def read(self, last: bool) -> Placement:
        """The totals are always new. Unless `last`, what is dear to find out may be repeated from before."""
        memory = read_memory(self._process)
        if last or self._counting.due:
            with self._counting.working():
                maps = self._process.read_file("maps")
                self._mappings, self._has_collector = maps.count(b"\n"), bool(_COLLECTOR.search(maps))
                self._rooms = (*growth_rooms(self._process), ("mappings", most_mappings() - self._mappings))
        self._placement = self._placement._replace(
            now=memory._replace(mappings=self._mappings, rooms=self._rooms, has_collector=self._has_collector)
        )

        moved = abs(memory.resident_bytes - self._examined_at)
        is_stale = moved > _STALE_CHANGE * abs(self._examined_at - self._placement.first.resident_bytes)
        is_due = last or self._pace.due or (is_stale and self._pace_when_stale.due)
        has_baseline = not self.blind_spots  # without one, the whole heap would pass for growth
        if moved and is_due and has_baseline:
            self._examined_at = memory.resident_bytes
            try:
                with self._pace.working(), self._pace_when_stale.working():
                    self._placement = self._examined(self._placement)
            except LeaktopError as error:  # it may have exited just now
                _log.info("the last breakdown of growth stands: %s", error)
        return self._placement
