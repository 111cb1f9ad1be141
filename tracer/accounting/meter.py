"""Sets the growth of resident memory since the attach against what the traced sites hold."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from tracer.accounting.arenas import LARGEST_WALKED, python_arena_bytes, runs_python
from tracer.analysis.findings import rates_by_module
from tracer.analysis.heap.glibc import Malloc, find_malloc
from tracer.analysis.heap.mappings import anonymous_ranges, gate_ranges
from tracer.analysis.heap.ranges import Range, without
from tracer.blind_spots import BlindSpot, session
from tracer.errors import LeaktopError
from tracer.model import LEAKING, Growth, Memory, Site
from tracer.pace import Pace
from tracer.target.maps import PAGE, TABLES_PATH, Mapping
from tracer.target.memory import read_memory
from tracer.target.modules import Modules
from tracer.target.pagemap import Pagemap
from tracer.target.process import Process
from tracer.text import format_bytes

_log = logging.getLogger(__name__)

_SHARE_OF_A_CORE = 0.0004
_SHARE_WHEN_STALE = 0.02
_NOTABLE_IN_PYTHON = 64 << 10
_NOTABLE_GROWTH = 4 << 20

_PYTHON = "Python's object arenas"
_HEAP = "malloc's heap beyond the sites"
_ANONYMOUS = "other anonymous memory"
_ADVICE = {
    _PYTHON: "{} of the growth is in Python's object arenas, not in malloc. Use tracemalloc, or "
    "memray with --trace-python-allocators, to find the line that makes the objects.",
    _HEAP: "{} of the growth is in malloc's heap but in no listed site. `leaktop mem {pid}` shows whether "
    "it is free space that malloc keeps.",
    _ANONYMOUS: "{} of the growth is outside malloc's heap, or in memory that was reserved before the "
    "attach and is only now being touched. `leaktop mem {pid}` shows where.",
}


def _between(value: int, most: int) -> int:
    return max(0, min(value, most))


def _resident_ranges(pagemap: Pagemap, mappings: Sequence[Mapping]) -> list[Range]:
    ranges = []
    for whole in anonymous_ranges(mappings):
        if whole.end - whole.start > LARGEST_WALKED:
            ranges.append(whole)
            continue
        for pages in filter(len, pagemap.anonymous_pages(whole.start, whole.end)):
            runs = np.split(pages, np.flatnonzero(np.diff(pages) > 1) + 1)
            ranges += [Range(int(run[0]) * PAGE, (int(run[-1]) + 1) * PAGE) for run in runs]
    return ranges


def _gate_bytes(pagemap: Pagemap, mappings: Sequence[Mapping]) -> int:
    """The gate's state is in the target, and is no growth of the target's."""
    return sum(pagemap.anonymous_bytes(start, end) for start, end, _ in gate_ranges(mappings))


def _table_bytes(process: Process) -> int:
    """The gate's tables are shared memory, and wholly resident from the attach to the detach."""
    return sum(mapping.end - mapping.start for mapping in process.maps() if mapping.path == TABLES_PATH)


class Meter:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._first = read_memory(process)
        self._malloc: Malloc | None = None
        self._first_heap_bytes = self._first_gate_bytes = 0
        self._first_table_bytes = _table_bytes(process)
        self._old_pages: list[Range] = []
        self._heap_growth = self._python_growth = self._gate_growth = 0
        self._examined_at = self._first.anonymous_bytes
        self._growth = Growth(0, 0, ())
        self._pace, self._pace_when_stale = Pace(_SHARE_OF_A_CORE), Pace(_SHARE_WHEN_STALE)
        self.blind_spots: list[BlindSpot] = []
        try:
            self._take_baseline()
        except LeaktopError as error:
            self.blind_spots.append(session.GROWTH_NOT_BROKEN_DOWN(reason=error))

    def _take_baseline(self) -> None:
        with Pagemap(self._process) as pagemap:
            self._first_heap_bytes = self._heap_bytes()
            self._first_gate_bytes = _gate_bytes(pagemap, mappings := self._process.maps())
            if runs_python(mappings):
                self._old_pages = _resident_ranges(pagemap, mappings)

    def _heap_bytes(self) -> int:
        if not self._malloc:  # a command that has only just started has no heap yet
            modules = Modules(self._process).loaded
            self._malloc = find_malloc(self._process, modules)
            for module in modules:
                module.elf.stream.close()
        return self._malloc.arena_bytes() + self._malloc.mapped()[1] if self._malloc else 0

    def _examine(self) -> None:
        self._heap_growth = self._heap_bytes() - self._first_heap_bytes
        mappings = self._process.maps()
        with Pagemap(self._process) as pagemap:
            self._gate_growth = _gate_bytes(pagemap, mappings) - self._first_gate_bytes
            if runs_python(mappings):
                mapped = anonymous_ranges([each for each in mappings if each.path != "[heap]"])
                self._python_growth = python_arena_bytes(pagemap, without(mapped, self._old_pages))

    def update(
        self, memory: Memory, sites: Sequence[Site], live_bytes: tuple[int, int], last: bool
    ) -> Growth:
        """`live_bytes` are the sites' allocated and mapped. Unless `last`, an answer may be repeated."""
        moved = memory.resident_bytes - self._first.resident_bytes - self._growth.resident_bytes
        is_stale = 10 * abs(moved) > abs(self._growth.resident_bytes)
        if last or self._pace.due or (is_stale and self._pace_when_stale.due):
            with self._pace.working(), self._pace_when_stale.working():
                # Without a baseline, the whole heap would pass for growth.
                if memory.anonymous_bytes != self._examined_at and not self.blind_spots:
                    self._examined_at = memory.anonymous_bytes
                    try:
                        self._examine()
                    except LeaktopError as error:  # it may have exited just now
                        _log.info("the last breakdown of growth stands: %s", error)
                self._growth = self._apportion(memory, sites, *live_bytes)
        return self._growth

    def _apportion(self, memory: Memory, sites: Sequence[Site], allocated: int, mapped: int) -> Growth:
        # Sites count the bytes asked for, which may be untouched or may replace older blocks. So each
        # part explains no more than the growth that is left.
        resident = memory.resident_bytes - self._first.resident_bytes
        anonymous = memory.anonymous_bytes - self._first.anonymous_bytes
        swapped = memory.swap_bytes - self._first.swap_bytes
        left = own = anonymous + swapped - self._gate_growth
        left -= (in_python := _between(self._python_growth, left))
        left -= (in_blocks := _between(allocated, left))
        left -= (in_heap := _between(self._heap_growth - in_blocks, left))
        arenas_listed = min(mapped, in_python)  # an arena is a mapping, and may have a site
        left -= (in_mappings := _between(mapped - arenas_listed, left))
        files = resident - anonymous - (tables := _table_bytes(self._process) - self._first_table_bytes)
        files -= (in_files := _between(mapped - arenas_listed - in_mappings, files))
        rest = {
            _PYTHON: in_python - arenas_listed,
            _HEAP: in_heap,
            _ANONYMOUS: left,
            "mapped files and shared memory": files,
            "leaktop's gate": self._gate_growth + tables,
            "swapped out" if swapped > 0 else "swapped in": -swapped,
        }
        return Growth(
            resident,
            in_blocks + arenas_listed + in_mappings + in_files,
            tuple((name, size) for name, size in rest.items() if size),
            rates_by_module(takewhile(lambda site: site.verdict in LEAKING, sites)),
            self._advice(rest | {_PYTHON: in_python}, own),
        )

    def _advice(self, parts: dict[str, int], growth: int) -> str | None:
        for name, advice in _ADVICE.items():
            notable = _NOTABLE_IN_PYTHON if name == _PYTHON else _NOTABLE_GROWTH
            if parts[name] >= max(notable, growth / 2):
                return advice.format(format_bytes(parts[name]), pid=self._process.pid)
        return None
