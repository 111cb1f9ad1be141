"""Gathers the runs of chunks in which glibc's malloc keeps its blocks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.heap.allocators.base import Layout, Walked
from tracer.heap.allocators.glibc_state import Malloc, Run
from tracer.heap.errors import HeapUnreadable
from tracer.heap.memory.mappings import anonymous_ranges, is_unnamed
from tracer.heap.native import ONE_PIECE, Area, NativeScan, words
from tracer.heap.ranges import HIGHEST_ADDRESS, Range, merged, whole_pages, within, without
from tracer.target.maps import PAGE
from tracer.text import format_bytes

_HEADER = 16  # from a chunk to its block
_SIZE_FIELD = 8  # the part of a header that the block before cannot use
_GRANULE_BITS = 4
_SMALLEST_RUN = 32
_MOST_GROWTH = 64 << 20  # while a scan runs; it is also the most that a heap of another arena can hold
_ATTEMPTS = 3
_MOST_FOUND = 1 << 22  # runs from one search, whatever a damaged heap claims
_MOST_STRETCHES = 1 << 16  # each is at least 1 MB
PATIENCE_MICROSECONDS = 1000  # the first wait for a thread that is in the middle of malloc


def _search(native: NativeScan, function: str, where: Sequence[Range], most: int, *more: int) -> list[Range]:
    ranges, found = words(each[:2] for each in where), np.zeros((min(most, _MOST_FOUND), 2), np.uint64)
    search = words([ranges.ctypes.data, len(ranges), found.ctypes.data, len(found), 0])
    native.call(function, search, *more)
    return [Range(start, end) for start, end in found[: search[-1]].tolist()]


def _size(runs: Sequence[Run] | Sequence[Range]) -> int:
    return sum(run.end - run.start for run in runs)


def _pages(runs: Sequence[Run]) -> list[Range]:
    return [whole_pages(Range(run.start, run.end)) for run in runs]


class Glibc:
    def __init__(self, malloc: Malloc) -> None:
        self._malloc, self._memory = malloc, malloc.memory
        self._opened = 0
        self._has_gap = False

    def after_walk(self, native: NativeScan) -> Walked:
        if self._has_gap or not native.ask("glibc_met_gap", 1, self._opened)[0]:
            return Walked()
        self._has_gap = True
        return Walked(must_repeat=True)

    def lay_out(self, native: NativeScan, taken: Sequence[Range]) -> Layout:
        spots: list[BlindSpot] = [] if self._malloc.file_list else [causes.FILE_LIST_UNKNOWN()]
        runs = list(self._malloc.other_runs())
        runs += self._main_runs(native, [*taken, *_pages(runs)], spots)
        runs = self._cut_to_fit(runs)
        runs = sorted(runs + self._mapped_chunks(native, [*taken, *_pages(runs)], spots))
        setup = [*native.lend(runs), *native.lend(self._malloc.fastbins()), self._malloc.safe_linking]
        allocator = self._opened = native.ask("glibc_open", 1, words([*setup, PATIENCE_MICROSECONDS]))[0]
        areas = [
            Area(
                run.start + _HEADER,
                run.end,
                run.end + _MOST_GROWTH,
                _GRANULE_BITS,
                _SIZE_FIELD,
                allocator,
                index,
            )
            if run.top_field
            else Area(run.start + _HEADER, run.end, run.end, ONE_PIECE, 0, allocator, index)
            for index, run in enumerate(runs)
        ]
        headers = [Range(run.base or run.start, run.start + _HEADER) for run in runs]
        return Layout(areas, [*self._malloc.private_state(), *headers], spots)

    def _cut_to_fit(self, runs: list[Run]) -> list[Run]:
        """To what is mapped and to one another, whatever a damaged arena claims."""
        runs = sorted(runs)
        # The program may have protected pages of its blocks, such as a coroutine's guard page.
        mapped = merged(Range(each.start, each.end) for each in self._memory.mappings() if is_unnamed(each))
        bounds = {piece.start: piece.end for piece in within([Range(*run[:2]) for run in runs], mapped)}
        limits = [run.base or run.start for run in runs[1:]] + [HIGHEST_ADDRESS]
        ends = [min(bounds.get(run.start, 0), run.end, limit) // 16 * 16 for run, limit in zip(runs, limits)]
        return [run._replace(end=end) for run, end in zip(runs, ends) if end - run.start >= _SMALLEST_RUN]

    def _is_in_one_stretch(self) -> bool:
        """If so, the top chunk ends where the heap's start and size say."""
        for _ in range(_ATTEMPTS):
            if not (main := self._malloc.main_run()):
                return True
            top = self._memory.word(main.top_field)
            if top + (self._memory.word(top + 8) & ~7) == main.end:
                return True
        return False

    def _main_runs(self, native: NativeScan, taken: Sequence[Range], spots: list[BlindSpot]) -> list[Run]:
        """malloc notes only where the main heap begins and how large it is, so a gap in it takes a search.

        The heap has one if brk has failed, if the program has moved the break itself, or on huge pages.
        """
        if not (main := self._malloc.main_run()):
            return []
        # Should there be a gap all the same, the walk meets it and has this done again.
        if not self._has_gap and main.start <= self._memory.word(main.top_field) < main.end:
            return [main]
        is_whole = self._is_in_one_stretch()  # so it seems if the program has moved the break
        self._has_gap = True
        for _ in range(_ATTEMPTS):
            # The heap may gain a stretch at any moment. The mappings are read last, so that they hold all
            # that malloc has spoken of.
            main = self._malloc.main_run() or main
            top = self._memory.word(main.top_field)
            where = without(anonymous_ranges(self._memory.mappings()), taken)
            where = within(where, [Range(main.start, main.end)]) if is_whole else where
            found = _search(native, "glibc_find_stretches", where, _MOST_STRETCHES, top)
            missed = main.end - main.start - _size(found)
            # Less than a page is no stretch, but what malloc has rounded off one.
            if any(start <= top < end for start, end, _ in found) and (is_whole or missed < PAGE):
                break
        else:
            spots.append(causes.MAIN_HEAP_LEFT_OUT(size=format_bytes(max(missed, 0))))
        if not any(each.start == main.start for each in found):
            raise HeapUnreadable(causes.HEAP_INCONSISTENT(address=main.start))
        return [Run(each.start, each.end, top_field=main.top_field) for each in found]

    def _mapped_chunks(self, native: NativeScan, taken: Sequence[Range], spots: list[BlindSpot]) -> list[Run]:
        """malloc keeps only their totals. If the headers that are found exceed those, one is not real.

        If they fall short, a chunk may have been moved or extended during the search.
        """
        for attempts_left in reversed(range(_ATTEMPTS)):
            count, size = self._malloc.mapped()
            if not count:
                return []
            where = without(anonymous_ranges(self._memory.mappings()), taken)
            found = _search(native, "glibc_find_mapped", where, 2 * count + 64)
            least, most = sorted((size, self._malloc.mapped()[1]))
            if (least if attempts_left else 0) <= _size(found) <= most:
                return [Run(start, end) for start, end, _ in found]
        spots.append(causes.MAPPED_BLOCKS_LEFT_OUT(size=format_bytes(size)))
        return []
