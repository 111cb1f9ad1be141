"""Gathers malloc's runs of chunks and walks them. The target is not paused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.analysis.heap.glibc import (
    HeapUnreadable,
    Malloc,
    Run,
    find_malloc,
    foreign_malloc,
    inconsistent,
    other_allocators,
)
from tracer.analysis.heap.mappings import anonymous_ranges, is_unnamed
from tracer.analysis.heap.native import NativeHeap
from tracer.analysis.heap.ranges import Range, merged, within, without
from tracer.errors import EngineUnavailable
from tracer.target.maps import PAGE
from tracer.target.memory import read_memory
from tracer.target.modules import Module
from tracer.target.process import Process
from tracer.text import format_bytes

MOST_SWAP = 64 << 20
_ATTEMPTS = 3
_MOST_MAPPED_CHUNKS = 1 << 22


class WalkedHeap(NamedTuple):
    malloc: Malloc
    native: NativeHeap
    blind_spots: tuple[str, ...]


def pages_of(runs: Sequence[Run]) -> list[Range]:
    return [Range(run.start // PAGE * PAGE, -(-run.end // PAGE) * PAGE) for run in runs]


def _arena_runs(malloc: Malloc) -> list[Run]:
    """Cut to what is mapped and to one another, whatever a damaged arena claims."""
    runs = sorted(malloc.runs())
    # The program may have protected pages of its blocks, such as a coroutine's guard page.
    anonymous = merged(Range(each.start, each.end) for each in malloc.process.maps() if is_unnamed(each))
    bounds = {piece.start: piece.end for piece in within([Range(*run[:2]) for run in runs], anonymous)}
    limits = [run.base for run in runs[1:]] + [1 << 47]
    cut = (
        run._replace(end=min(bounds.get(run.start, 0), run.end, limit)) for run, limit in zip(runs, limits)
    )
    return [run._replace(end=run.end // 16 * 16) for run in cut if run.end - run.start >= 32]


def _mapped_chunks(
    malloc: Malloc, runs: Sequence[Run], keep_going: Callable[[int], bool]
) -> list[Run] | None:
    """malloc keeps no list of them, only totals. None if the headers found exceed those: one is not real."""
    for _ in range(_ATTEMPTS):
        count, size = malloc.mapped()
        if not count:
            return []
        where = without(anonymous_ranges(malloc.process.maps()), pages_of(runs))
        searcher = NativeHeap(malloc, (), (), lambda _: keep_going(0))
        found = searcher.find_mapped(where, min(2 * count + 64, _MOST_MAPPED_CHUNKS))
        if sum(run.end - run.start for run in found) <= max(size, malloc.mapped()[1]):
            return found
    return None


def _find(process: Process, modules: Sequence[Module]) -> tuple[Malloc, list[str]]:
    try:
        process.require_memory()
    except EngineUnavailable as error:
        raise HeapUnreadable(f"{error} {error.remedy}".rstrip(".")) from None
    malloc = find_malloc(process, modules)
    others = " and ".join(other_allocators(modules, malloc))
    if not process.alive():
        raise process.gone()
    if not malloc or not (malloc.arena_bytes() or malloc.mapped()[0]):
        if others:
            raise foreign_malloc(others)
        raise HeapUnreadable("no heap of glibc's malloc was found, and no other allocator's can be read")
    unchecked = f"Reachability was not checked for the blocks of {others}, which has a malloc of its own."
    return malloc, [unchecked] if others else []


def walk_heap(
    process: Process,
    modules: Sequence[Module],
    keep_going: Callable[[int], bool] = lambda _: True,
    swap_in: bool = False,
) -> WalkedHeap:
    malloc, blind_spots = _find(process, modules)
    if not swap_in and (swapped := read_memory(process).swap_bytes) > MOST_SWAP:
        raise HeapUnreadable(
            f"{format_bytes(swapped)} of the target is in swap, and reading it would bring that back "
            "(`leaktop scan --swap-in` does so)"
        )
    constants = merged(Range(*span) for module in modules for span in module.spans)
    for attempts_left in reversed(range(_ATTEMPTS)):
        arena_bytes = malloc.arena_bytes()
        try:
            runs = _arena_runs(malloc)
        except HeapUnreadable:  # an arena may have just given a heap back
            if attempts_left:
                continue
            raise
        mapped = _mapped_chunks(malloc, runs, keep_going)
        native = NativeHeap(malloc, runs + (mapped or []), constants, keep_going)
        if not (broken_at := native.walk()):
            break
    else:
        raise inconsistent(broken_at)

    if mapped is None:
        size = format_bytes(malloc.mapped()[1])
        blind_spots.append(
            f"{size} of mmapped blocks could not be told from other mappings, and was left out."
        )
    walked = sum(run.end - run.base for run in native.runs if run.size_field)
    missed = min(arena_bytes, malloc.arena_bytes()) - walked
    if missed > 0 and _closed_early(malloc, native.runs):
        blind_spots.append(
            f"{format_bytes(missed)} of the main heap lies beyond a gap (the program called sbrk, or brk "
            "failed), and was left out."
        )
    return WalkedHeap(malloc, native, tuple(blind_spots))


def _closed_early(malloc: Malloc, runs: Sequence[Run]) -> bool:
    """Whether the main arena's run ends in a fencepost instead of the top chunk."""
    main = [run for run in runs if run.size_field and not run.arena_flag]
    return not main or (malloc.process.read_word(main[0].end - 8) or 0) | 1 == 17
