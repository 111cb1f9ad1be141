"""Gives every block an owner or calls it lost, and tries to disprove each loss until the answer settles."""

from __future__ import annotations

import time
from collections.abc import Callable

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import scan as causes
from tracer.heap.errors import HeapUnreadable
from tracer.heap.frames import is_sole_chain
from tracer.heap.memory.base import Memory
from tracer.heap.native import Pass, RootFlags, Roots
from tracer.heap.ranges import Range
from tracer.heap.roots import RootFinder, RootSet
from tracer.heap.walk import WalkedHeap
from tracer.target.maps import PAGE
from tracer.text import format_bytes

# A live block has a pointer somewhere at every moment. A pass looks at each place once, so it misses a
# pointer that moves at random with a chance of at most 1/e, and 16 passes do so once in nine million.
_QUIET_PASSES = 16
_MOST_PASSES = 4 * _QUIET_PASSES
_SMALL_HEAP = 16 << 20  # it is read in a few milliseconds, so every pass may as well be a full one
_MOST_BROKEN_PASSES = 4
_IDLE_SHARE = 0.02  # of a core: a target that used less has only been woken by leaktop's own stops
# Beside a large leak, some passing value always looks like a pointer into it. If the last passes have cleared
# a larger share of the suspects than this, live blocks are still among them.
_SHARE_CLEARED_BY_CHANCE = 0.01
_MOST_UNWOUND = 64  # threads; the unused stack of any others is believed


class Marking:
    def __init__(
        self, memory: Memory, heap: WalkedHeap, roots: RootFinder, check: Callable[[], None]
    ) -> None:
        """`check` raises if the scan is to end."""
        self._memory, self._native, self._roots, self._check = memory, heap.native, roots, check
        self._python = heap.python
        self.passes = 0
        self.unread: list[BlindSpot] = []  # why the losses are only probable

    def run(self, wide_labels: bool) -> None:
        native, roots = self._native, self._roots.gather(thorough=True)
        native.read_roots(roots.all)
        self._note_unread_pages()
        native.learn(wide_labels)
        native.claim_anchored(roots.stacks)
        if self._python:
            for slots in self._python.variables.in_order:
                native.search_variables(slots)
            native.search(Roots())
        for each in (roots.variables, roots.others, roots.stacks):
            native.search(each)
        if native.find_suspects(roots.ownerless) and not self._memory.is_still:
            self._confirm()
        self._search_suspended_frames()
        native.settle()
        self.unread += self._roots.unread

    def _note_unread_pages(self) -> None:
        unread = self._native.take_unread()
        if unread.swapped_pages:
            self.unread.append(causes.PAGES_IN_SWAP(size=format_bytes(PAGE * unread.swapped_pages)))
        if unread.failed_pages:
            size = format_bytes(PAGE * unread.failed_pages)
            self.unread.append(causes.PAGES_UNREADABLE(size=size, address=unread.failed_at))

    def _pass(self, is_full: bool) -> tuple[Pass, bool]:
        """Also says whether the target has stood still, so that the picture is an exact one."""
        self._check()
        threads = self._roots.capture.threads
        roots: RootSet = self._roots.gather(is_full)
        began, cpu_seconds = time.monotonic(), self._memory.cpu_seconds()
        result = self._native.confirm(roots.all, is_full)
        is_idle = self._memory.cpu_seconds() - cpu_seconds < _IDLE_SHARE * (time.monotonic() - began)
        self.passes += 1
        return (
            result,
            is_full and is_idle and not result.changed_pages and threads == self._roots.capture.threads,
        )

    def _confirm(self) -> None:
        """The first pass is short, since that clears the few suspects of a healthy program.

        The second is full, to learn which pages change, and so is the last.
        """
        quiet = broken = 0
        acquitted: list[int] = []
        is_small = self._memory.private_bytes < _SMALL_HEAP
        while quiet < _QUIET_PASSES and len(acquitted) < _MOST_PASSES:
            is_last = quiet == _QUIET_PASSES - 1 or len(acquitted) == _MOST_PASSES - 1
            result, stood_still = self._pass(is_small or is_last or len(acquitted) == 1)
            if not result.suspects or (stood_still and not result.broken_at and not result.acquitted):
                return
            if result.broken_at:
                if (broken := broken + 1) == _MOST_BROKEN_PASSES:
                    raise HeapUnreadable(causes.HEAP_INCONSISTENT(address=result.broken_at))
                continue
            quiet = 0 if result.acquitted else quiet + 1
            acquitted.append(result.acquitted)
        if sum(acquitted[-_QUIET_PASSES:]) > max(_QUIET_PASSES, _SHARE_CLEARED_BY_CHANCE * result.suspects):
            raise HeapUnreadable(causes.SCAN_UNSETTLED())

    def _search_suspended_frames(self) -> None:
        """Unwinding is slow, so it is done only where the unused stack would make a difference."""
        stacks = [stack for stack in self._roots.stacks if stack.thread]
        unused = [Range(stack.start, stack.live, RootFlags.STACK) for stack in stacks]
        telling = [
            pair for pair, leads in zip(zip(stacks, unused), self._native.lead_to_unowned(unused)) if leads
        ]
        in_use = [
            part
            for count, (stack, part) in enumerate(telling)
            if count >= _MOST_UNWOUND or not is_sole_chain(self._memory, stack)
        ]
        if in_use:
            self._native.search(Roots(in_use))
