"""Runs one scan of the heap beside the loop, and ties its result to the traced sites."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tracer.analysis import fates, objects
from tracer.blind_spots import BlindSpot, session
from tracer.engine.base import Engine, Subject
from tracer.engine.handover import NO_HOLDER, NOT_IN_USE, Holders
from tracer.engine.recording.totals import BIRTH_SECONDS, Blocks
from tracer.errors import TargetGone
from tracer.model import ON_HEAP, BlockGroup, Heap, Owner, Reachability
from tracer.scan_result import Effort, Fate, Fates
from tracer.session import unwalked

_log = logging.getLogger(__name__)


class ScanResult(NamedTuple):
    by_site: Mapping[int, Reachability] = {}
    lost_earlier: tuple[BlockGroup, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()
    checked_at: float | None = None  # time.monotonic(); None if reachability was not checked
    heap: Heap | None = None  # dated by the same clock
    effort: Effort = Effort()
    small_object_bytes: int | None = None  # in use in Python's arenas
    python_types: frozenset[str] = frozenset()
    saw_most: bool = False  # it walked the heap, and left nothing out that could hide a leak


def can_walk(subject: Subject) -> bool:
    """Whether scans can read every malloc that the target has."""
    from tracer.heap import LiveMemory
    from tracer.heap.allocators.finding import find_allocators
    from tracer.heap.errors import HeapUnreadable

    with contextlib.suppress(HeapUnreadable), LiveMemory(subject.process, subject.modules.loaded) as memory:
        memory.source()
        return not find_allocators(memory, only_malloc=True).foreign
    return False


def holder_of(owner: Owner) -> int:
    """A number for it that is the same in every scan."""
    return hash(owner.path)


def _holders(traced: Fates, owners: Sequence[Owner]) -> Holders:
    numbers = np.array([*map(holder_of, owners), NOT_IN_USE], np.int64)  # the last is for the index -1
    holders = np.where(traced.fate == Fate.HELD, numbers[traced.owner], NO_HOLDER)
    return np.where(traced.fate == Fate.UNKNOWN, NOT_IN_USE, holders)


class Scan:
    def __init__(self, engine: Engine, is_automatic: bool) -> None:
        """One that nobody asked for never brings a page back from swap."""
        self.progress, self.is_automatic = 0.0, is_automatic
        self._engine = engine
        self._cancelled = threading.Event()
        self._result = ScanResult(blind_spots=(session.SCAN_FAILED(),))
        self._thread = threading.Thread(target=self._run, name="scan", daemon=True)
        self._thread.start()

    def _heap_blocks(self) -> Blocks:
        blocks = self._engine.handover.blocks()
        stacks = self._engine.recorder.stacks
        on_heap = [site for site, stack in enumerate(stacks) if stack.kind in ON_HEAP]
        return blocks.only(np.isin(blocks.site, on_heap))

    def _if_lasting(self, blocks: Blocks, since: float) -> Blocks:
        """Only those that lasted throughout keep their weight: other addresses may have changed hands."""
        elapsed, now = time.monotonic() - since, self._engine.handover.blocks()
        lasting = now.address[now.age >= elapsed - BIRTH_SECONDS]
        return blocks._replace(weight=blocks.weight * np.isin(blocks.address, lasting))

    def _keep_going(self, share: float) -> bool:
        self.progress = share
        return not self._cancelled.is_set()

    def _run(self) -> None:
        from tracer.heap import LiveMemory, scan_heap
        from tracer.session.inspection import swap_allowance

        engine, began_cpu = self._engine, time.thread_time()
        try:
            blocks, began = self._heap_blocks(), time.monotonic()
            most_swap = 0 if self.is_automatic else swap_allowance(engine.process)
            with LiveMemory(engine.process, engine.modules.loaded, most_swap) as memory:
                scan = scan_heap(memory, blocks.address, self._keep_going)
                # An allocator that cannot be walked takes a scan of its own, with other roots.
                others, second = unwalked.left_unjudged(scan, blocks), None
                if len(others.address):
                    second = scan_heap(
                        memory, others.address, self._keep_going, name_owners=False, sizes=others.size
                    )
                    scan = scan._replace(effort=scan.effort.plus(second.effort))
        except TargetGone:
            self._result = ScanResult(blind_spots=(session.SCAN_TOO_LATE(reason="the target ended first"),))
            return
        engine.budget.bill_stop(engine.budget.scans, scan.effort.paused_seconds)
        of_objects = [site for site, stack in enumerate(engine.recorder.stacks) if stack.kind == "object"]
        scan = objects.as_if_pooled(scan, blocks.size, np.isin(blocks.site, of_objects))
        blocks = self._if_lasting(blocks, began)
        if scan.traced and scan.owners is not None:
            blocks = engine.handover.note_scan(blocks, _holders(scan.traced, scan.owners), began)
        by_site = fates.by_site(scan, blocks)
        spots, is_checked, lost_earlier = scan.blind_spots, scan.checked, fates.lost_earlier(scan, by_site)
        if second and second.checked:
            by_site = unwalked.losers(second, self._if_lasting(others, began)) | by_site
            doubts = (spot for spot in second.blind_spots if not spot.could_hide_leak and spot not in spots)
            spots, is_checked = (*map(unwalked.reworded, spots), *doubts), True
        effort = scan.effort._replace(cpu_seconds=time.thread_time() - began_cpu)
        _log.info("scanned process %d: %s", engine.process.pid, effort)
        self._result = ScanResult(
            by_site,
            lost_earlier,
            spots,
            began if is_checked else None,
            scan.as_heap(scan.walked_at),
            effort,
            scan.small_object_bytes,
            scan.python_types,
            saw_most=scan.checked and not any(spot.could_hide_leak for spot in spots),
        )

    def result(self, wait: float = 0) -> ScanResult | None:
        self._thread.join(wait)
        return None if self._thread.is_alive() else self._result

    def cancel(self) -> None:
        self._cancelled.set()
        self._thread.join()
