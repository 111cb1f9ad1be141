"""Finds recorded blocks that were freed unseen, by the newer blocks that lie in their place.

The gate notices such a free only if the very same address is handed out again, which merging can prevent.
"""

from __future__ import annotations

import time

import numpy as np
from numpy.typing import NDArray

from tracer.blind_spots import BlindSpot
from tracer.blind_spots import gate as causes
from tracer.engine.recording.recorder import Recorder
from tracer.engine.recording.totals import BIRTH_SECONDS, NO_BLOCKS, SAMPLES_A_MISSED_FREE, Blocks, Totals
from tracer.model import ON_HEAP
from tracer.pace import Pace

_SHARE_OF_A_CORE = 0.0005


def overlapped(blocks: Blocks) -> NDArray[np.int64]:
    """The rows that a newer block overlaps. Live blocks never do.

    In the order of addresses, each block is compared with two: the one just before it, and the earlier one
    that reaches furthest. Of a pair that overlaps, the older must have been freed.
    """
    order = np.argsort(blocks.address)
    start, age, site = blocks.address[order], blocks.age[order], blocks.site[order]
    end, rows = start + blocks.size[order], np.arange(len(order))
    furthest = np.maximum.accumulate(np.where(end == np.maximum.accumulate(end), rows, 0))
    this, before = np.tile(rows[1:], 2), np.append(rows[:-1], furthest[:-1])
    older = np.where(age[before] >= age[this], before, this)
    # Ages are in milliseconds. Within one site, a tie may go either way.
    known = (age[before] != age[this]) | (site[before] == site[this])
    return np.unique(order[older[known & (start[this] < end[before])]]).astype(np.int64)


class Overlaps:
    def __init__(self, recorder: Recorder) -> None:
        self.blind_spots: list[BlindSpot] = []
        self._recorder = recorder
        self._stale = NO_BLOCKS
        self._looking = Pace(_SHARE_OF_A_CORE)

    def forget(self) -> None:
        """The recorder has given up its samples."""
        self._stale = NO_BLOCKS

    def _look(self) -> None:
        began = time.monotonic()
        blocks = self._recorder.blocks()
        on_heap = np.array([stack.kind in ON_HEAP for stack in self._recorder.stacks])
        # The table changes while it is read. Only blocks from before were surely in it together.
        settled = on_heap[blocks.site] & (blocks.age > time.monotonic() - began + BIRTH_SECONDS)
        rows = np.flatnonzero(settled)[overlapped(blocks.only(settled))]
        self._stale = blocks.only(rows)
        if len(rows):
            self.blind_spots = [causes.BLOCKS_OVERLAP(count=len(rows))]

    def without_stale(self, totals: Totals) -> Totals:
        if self._looking.due:
            with self._looking.working():
                self._look()
        stale, count = self._stale, len(totals.exact)
        if not len(stale.site):
            return totals

        def by_site(column: NDArray[np.uint64] | None) -> NDArray[np.float64]:
            return np.bincount(stale.site, column, count)[:count].astype(np.float64)

        samples, blocks = by_site(None), np.minimum(by_site(stale.weight), totals.live_blocks)
        return totals._replace(
            live_bytes=np.maximum(totals.live_bytes - by_site(stale.weight * stale.size), 0),
            live_blocks=totals.live_blocks - blocks,
            freed_blocks=totals.freed_blocks + blocks,
            exact=totals.exact & (samples == 0),
            frees_missed=totals.frees_missed | (samples * SAMPLES_A_MISSED_FREE > totals.live_samples),
        )
