"""Shows the tap's ledger as an engine, so that a process which lasts and grows can be judged like any other.

The recorder that comes with an engine records no heap here. It serves the descriptors and mappings.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.engine.base import ALL_SIZES, ALLOCATOR_PROGRAMS, GATE_PROGRAMS, Engine, Subject
from tracer.engine.recording.recorder import Capacity
from tracer.engine.recording.totals import Totals
from tracer.engine.tap.tapped import Tapped

# A stack that holds fewer blocks and fewer bytes is not worth decoding. It is taken in once it has more.
_LEAST_BLOCKS, _LEAST_BYTES = 4, 64 << 10


class TapEngine(Engine):
    name = "tap"
    capacity = Capacity(blocks=1, stacks=1 << 14)
    unused_programs = (*GATE_PROGRAMS, *ALLOCATOR_PROGRAMS)

    def __init__(self, subject: Subject, tapped: Tapped) -> None:
        super().__init__(subject, None, ALL_SIZES)
        self._tapped = tapped
        self._sites: dict[int, int] = {}  # by digest

    def start(self) -> None:
        """The tap has run since the process began."""

    def steer(self) -> None:
        self.budget.settle()

    def _follow_modules(self, changed: bool) -> None:
        """The loader binds new libraries to the tap."""

    def heaviest_sample(self) -> tuple[int, int]:
        return self._tapped.weight, 0

    def totals(self) -> Totals:
        blocks, weight = self._tapped.blocks(), self._tapped.weight
        digests, rows, counts = np.unique(blocks.stack, return_inverse=True, return_counts=True)
        sizes = blocks.size.astype(np.float64)
        is_notable = (counts >= _LEAST_BLOCKS) | (np.bincount(rows, sizes, len(digests)) >= _LEAST_BYTES)
        for digest in digests[is_notable].tolist():
            if digest not in self._sites:
                self._sites[digest] = self.recorder.site_of(self._tapped.stack_of(digest))
        count = len(self.recorder.totals(None).exact)
        # The others are summed in one more row, which is cut off.
        sites = np.array([self._sites.get(digest, count) for digest in digests.tolist()], np.int64)[rows]

        def by_site(column: NDArray[Any] | None = None) -> NDArray[np.float64]:
            return np.bincount(sites, column, count + 1)[:count].astype(np.float64)

        samples = by_site()
        allocations, allocated = self._tapped.allocations(), np.zeros(count)
        np.add.at(
            allocated,
            np.array(list(self._sites.values()), np.int64),
            [allocations[each] for each in self._sites],
        )
        allocated = np.maximum(allocated, weight * samples)  # a forked child has blocks that it did not make
        return Totals(
            live_bytes=weight * by_site(sizes),
            live_blocks=weight * samples,
            allocated_blocks=allocated,
            freed_blocks=allocated - weight * samples,
            variance_added=weight * (weight - 1) * by_site(sizes**2),
            variance_removed=np.zeros(count),
            live_samples=samples,
            mean_age=by_site(time.monotonic() - blocks.born) / np.where(samples > 0, samples, np.nan),
            exact=np.full(count, weight == 1),
            frees_missed=np.zeros(count, bool),
            unsampled_bytes=np.zeros(count),
        )
