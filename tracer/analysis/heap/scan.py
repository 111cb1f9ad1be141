"""Marks the heap from its roots, then tries to disprove every loss until the answer stays the same."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from tracer.analysis.heap.glibc import HeapUnreadable, inconsistent
from tracer.analysis.heap.names import Names
from tracer.analysis.heap.native import Cancelled, Pass
from tracer.analysis.heap.result import HeapScan, Marked, take_census
from tracer.analysis.heap.roots import RootSet, gather_roots, kept_by_kernel
from tracer.analysis.heap.walk import WalkedHeap, walk_heap
from tracer.target.memory import read_memory
from tracer.target.modules import Module
from tracer.target.process import Process
from tracer.target.ptrace import CannotStop, Thread, capture_threads

# A live block has a pointer somewhere at every moment. A pass samples each place once, so it misses a
# pointer that moves at random with a chance of at most 1/e, and 16 passes do so once in nine million.
QUIET_PASSES = 16
# A pass during which the target did not run is an exact picture.
STILL_PASSES = 2
MOST_PASSES = 64
# After this many, passes read only the pages that were seen to change, unless the heap is small.
FULL_PASSES = 2
SMALL_HEAP = 64 << 20
_DOUBT_AFTER = 4  # quiet passes: by then, hardly any live block is among the suspects
_MOST_DOUBTS = 4  # each goes one pointer further, and costs a full pass
_MOST_BROKEN_PASSES = 4
_CAPTURE_ATTEMPTS = 3
_LEAST_FOR_HOLDERS = 256 << 20
_EXPECTED_READINGS = 6  # of the whole memory: the walk, the marking, the full passes


class _Scan:
    def __init__(self, heap: WalkedHeap, modules: Sequence[Module], cancelled: Callable[[], bool]) -> None:
        self._heap = heap
        self._process = heap.malloc.process
        self._modules = modules
        self._cancelled = cancelled
        self._threads: Sequence[Thread] = ()
        self._in_kernel: list[int] = []
        self.passes = 0
        self.longest_pause = 0.0

    def _capture(self) -> Sequence[Thread]:
        for attempt in range(_CAPTURE_ATTEMPTS):
            time.sleep(0.05 * attempt)  # leaktop's own engine may hold the target for a moment
            try:
                capture = capture_threads(self._process)
            except CannotStop as error:
                reason = str(error).rstrip(".")
            else:
                self.longest_pause = max(self.longest_pause, capture.pause_seconds)
                return capture.threads
        raise HeapUnreadable(
            f"a register can hold the only pointer to a block, and they cannot be read. {reason}"
        )

    def roots(self, thorough: bool = True) -> RootSet:
        if self._cancelled():
            raise Cancelled
        if thorough:
            self._in_kernel = kept_by_kernel(self._process)
        self._threads = self._capture()
        return gather_roots(self._heap, self._modules, self._threads, self._in_kernel)

    def _pass(self, full: bool) -> tuple[Pass, bool]:
        """Also says whether the target stood still."""
        threads = self._threads
        roots = self.roots(full).all
        began, cpu_seconds = time.monotonic(), self._process.cpu_seconds()
        result = self._heap.native.confirm(roots, changed_only=not full)
        idle = self._process.cpu_seconds() - cpu_seconds < 0.02 * (time.monotonic() - began)
        self.passes += 1
        return result, full and idle and not result.changed_pages and threads == self._threads

    def confirm(self) -> None:
        quiet = still = broken = doubts = 0
        rescued: list[int] = []
        small = fresh_doubts = False
        while quiet < QUIET_PASSES and still < STILL_PASSES and len(rescued) < MOST_PASSES:
            last = quiet == QUIET_PASSES - 1 or len(rescued) == MOST_PASSES - 1
            full = small or last or fresh_doubts or still > 0 or len(rescued) < FULL_PASSES
            result, stood_still = self._pass(full)
            if not result.suspects:
                return
            if result.broken_at:
                if (broken := broken + 1) == _MOST_BROKEN_PASSES:
                    raise inconsistent(result.broken_at)
                continue
            small = result.bytes_read < SMALL_HEAP if full else small
            quiet = 0 if result.rescued else quiet + 1
            still = still + 1 if stood_still and not result.rescued else 0
            rescued.append(result.rescued)
            settled = quiet == _DOUBT_AFTER or still == STILL_PASSES or len(rescued) == QUIET_PASSES
            due = (fresh_doubts and doubts < _MOST_DOUBTS) if doubts else settled
            doubts += due
            if fresh_doubts := due and self._heap.native.doubt():
                quiet = still = 0
        # Beside a large leak, some passing value always looks like a pointer into it. More than that
        # means that live blocks are still among the suspects.
        if len(rescued) == MOST_PASSES and sum(rescued[-QUIET_PASSES:]) > max(
            QUIET_PASSES, result.suspects / 100
        ):
            raise HeapUnreadable("the target moves its pointers too fast for the answer to settle")


def _not_checked(reason: HeapUnreadable) -> str:
    return f"Reachability was not checked: {reason}."


def scan_heap(
    process: Process,
    modules: Sequence[Module],
    progress: Callable[[float], None] = lambda _: None,
    cancelled: Callable[[], bool] = lambda: False,
    swap_in: bool = False,
    holders: bool = False,
) -> HeapScan:
    """`holders` notes who holds each block, which takes more memory. Raises only TargetGone."""
    memory = read_memory(process)
    expected = _EXPECTED_READINGS * (memory.anonymous_bytes + memory.swap_bytes) + 1

    def keep_going(bytes_read: int) -> bool:
        share = bytes_read / expected
        progress(share if share < 0.8 else 1 - 0.16 / share)  # it slows down if the estimate was low
        return not cancelled()

    try:
        heap = walk_heap(process, modules, keep_going, swap_in)
    except HeapUnreadable as reason:
        return HeapScan((_not_checked(reason),))
    scan, names = _Scan(heap, modules, cancelled), Names(process, modules)
    blind_spots, marked = heap.blind_spots, None
    try:
        roots = None
        try:
            roots = scan.roots()
            room = max(memory.anonymous_bytes // 16, _LEAST_FOR_HOLDERS) if holders else 0
            if not heap.native.mark(roots.classes, room) and holders:
                blind_spots += ("The heap has too many blocks to note who holds each.",)
            scan.confirm()
            heap.native.settle_doubts()
            marked = Marked(heap.native, names, roots)
        except Cancelled:
            raise
        except HeapUnreadable as reason:  # the census is still good
            blind_spots = (_not_checked(reason), *blind_spots)
            if not roots:
                heap.native.mark([])
            heap.native.acquit()
        census = take_census(heap.native.classify(), names)
    except HeapUnreadable as reason:
        return HeapScan((_not_checked(reason),))
    if marked and not heap.malloc.file_list:
        blind_spots += ("glibc's list of FILEs was not found, so the newest lost FILE counts as held.",)
    progress(1.0)
    return HeapScan(blind_spots, census, marked, scan.passes, scan.longest_pause)
