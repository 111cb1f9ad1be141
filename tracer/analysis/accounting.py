"""Sets the growth of resident memory since the attach against what the traced sites hold."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tracer.analysis.accounting_python import python_arena_bytes, runs_python
from tracer.analysis.heap.glibc import Malloc, find_malloc
from tracer.analysis.heap.ranges import Range, without
from tracer.analysis.heap.walk import anonymous_ranges
from tracer.errors import LeaktopError
from tracer.model import LEAKING, Growth, Memory, Site
from tracer.target.maps import PAGE
from tracer.target.memory import read_memory
from tracer.target.modules import Modules
from tracer.target.pagemap import Pagemap
from tracer.target.process import Process
from tracer.text import format_bytes

_SHARE_OF_A_CORE = 0.002  # for looking into the target
_LARGEST_EXAMINED = 1 << 30
_NOTABLE_PYTHON_GROWTH = 256 << 10
_NOTABLE_GROWTH = 16 << 20

PYTHON_ARENAS = "Python's object arenas"
_HEAP = "malloc's heap beyond the sites"
_ANONYMOUS = "other anonymous memory"
_ADVICE = {
    PYTHON_ARENAS: "{} of the growth is in Python's object arenas, not in malloc. Use tracemalloc, or "
    "memray with --trace-python-allocators, to find the line that makes the objects.",
    _HEAP: "{} of the growth is in malloc's heap but in no listed site. `leaktop mem {pid}` shows whether "
    "it is free space that malloc keeps.",
    _ANONYMOUS: "{} of the growth is outside malloc's heap, or in memory that was reserved before the "
    "attach and is only now being touched. `leaktop mem {pid}` shows where.",
}


def _between(value: int, most: int) -> int:
    return max(0, min(value, most))


def _module_of(site: Site) -> str:
    """For a Python frame, its file."""
    lead = site.stack.frames[site.stack.lead :]
    return (lead[0].module or lead[0].file if lead else None) or "[unknown]"


class Accountant:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._first = read_memory(process)
        self._malloc: Malloc | None = None
        self._first_heap_bytes = 0
        self._old_pages: list[Range] = []
        self._heap_growth = self._python_growth = 0
        self._examined_at = self._first.anonymous_bytes
        self._due = 0.0
        with contextlib.suppress(LeaktopError):
            self._first_heap_bytes = self._heap_bytes()
            if runs_python(process.maps()):
                self._old_pages = self._resident_ranges()

    def _heap_bytes(self) -> int:
        if not self._malloc:  # a command that has only just started has no heap yet
            modules = Modules(self._process).loaded
            self._malloc = find_malloc(self._process, modules)
            for module in modules:
                module.elf.stream.close()
        return self._malloc.arena_bytes() + self._malloc.mapped()[1] if self._malloc else 0

    def _resident_ranges(self) -> list[Range]:
        ranges = []
        with Pagemap(self._process) as pagemap:
            for whole in anonymous_ranges(self._process.maps()):
                if whole.end - whole.start > _LARGEST_EXAMINED:
                    ranges.append(whole)
                    continue
                for pages in filter(len, pagemap.anonymous_pages(whole.start, whole.end)):
                    runs = np.split(pages, np.flatnonzero(np.diff(pages) > 1) + 1)
                    ranges += [Range(int(run[0]) * PAGE, (int(run[-1]) + 1) * PAGE) for run in runs]
        return ranges

    def _examine(self, memory: Memory) -> None:
        began = time.thread_time()
        self._heap_growth = self._heap_bytes() - self._first_heap_bytes
        if runs_python(mappings := self._process.maps()):
            new = without(
                anonymous_ranges([each for each in mappings if each.path != "[heap]"]), self._old_pages
            )
            with Pagemap(self._process) as pagemap:
                self._python_growth = python_arena_bytes(pagemap, new)
        self._examined_at = memory.anonymous_bytes
        self._due = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_A_CORE

    def update(self, memory: Memory, sites: Iterable[Site]) -> Growth:
        if memory.anonymous_bytes != self._examined_at and time.monotonic() >= self._due:
            with contextlib.suppress(LeaktopError):  # the last update comes after the target's exit
                self._examine(memory)
        allocated = mapped = 0
        by_module: defaultdict[str, float] = defaultdict(float)
        for site in sites:
            if site.stack.kind == "mmap":
                mapped += site.live_bytes
            else:
                allocated += site.live_bytes
            if site.verdict in LEAKING and site.bytes_per_second:
                by_module[_module_of(site)] += site.bytes_per_second

        # Sites count the bytes asked for, which may be untouched or may replace older blocks. So each
        # part explains no more than the growth that is left.
        resident = memory.resident_bytes - self._first.resident_bytes
        anonymous = memory.anonymous_bytes - self._first.anonymous_bytes
        swapped = memory.swap_bytes - self._first.swap_bytes
        left = anonymous + swapped
        left -= (in_python := _between(self._python_growth, left))
        left -= (in_blocks := _between(allocated, left))
        left -= (in_heap := _between(self._heap_growth - in_blocks, left))
        arenas_listed = min(mapped, in_python)  # an arena is a mapping, and may have a site
        left -= (in_mappings := _between(mapped - arenas_listed, left))
        files = resident - anonymous
        files -= (in_files := _between(mapped - arenas_listed - in_mappings, files))
        rest = {
            PYTHON_ARENAS: in_python - arenas_listed,
            _HEAP: in_heap,
            _ANONYMOUS: left,
            "mapped files and shared memory": files,
            "swapped out" if swapped > 0 else "swapped in": -swapped,
        }
        return Growth(
            resident,
            in_blocks + arenas_listed + in_mappings + in_files,
            tuple((name, size) for name, size in rest.items() if size),
            tuple(sorted(by_module.items(), key=lambda item: -item[1])),
            self._advice(rest | {PYTHON_ARENAS: in_python}, anonymous + swapped),
        )

    def _advice(self, parts: dict[str, int], growth: int) -> str | None:
        for name, advice in _ADVICE.items():
            notable = _NOTABLE_PYTHON_GROWTH if name == PYTHON_ARENAS else _NOTABLE_GROWTH
            if parts[name] >= max(notable, growth / 2):
                return advice.format(format_bytes(parts[name]), pid=self._process.pid)
        return None
