"""Follows a buffer that realloc extends again and again.

Only its latest call is outstanding, and that is seldom a sampled one: the estimate swings between nothing
and many times the buffer. But each sample gives its size, so samples that only ever grow are one such buffer.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tracer.engine.recording.callers import RawStack
from tracer.engine.recording.totals import Totals

_IDLE_SECONDS = 5.0  # without a sample, after which the buffer may have been freed unseen
_MOST_LIVE_SAMPLES = 2  # with more, the site keeps many blocks, and the usual estimate is right
_RULED_OUT = np.inf  # as a site's size: no later sample is larger, so the site stays ruled out


class GrowingBuffers:
    def __init__(self) -> None:
        self._sites = np.zeros(0, np.int64)  # those that resize
        self._grew = np.zeros(0, bool)
        self._known = 0
        self._state = np.zeros((4, 0))  # bytes and blocks allocated; the latest samples' size, and time

    def corrected(
        self, totals: Totals, allocated_bytes: NDArray[np.float64], stacks: Sequence[RawStack], now: float
    ) -> Totals:
        """Gives each site that is one growing buffer that buffer's last known size, in place of the estimate.

        What a site has allocated since the last call, divided by its calls, is the size of its new samples. A
        site is ruled out for good once that fails to rise, or once it holds several samples at a time.
        """
        count = len(allocated_bytes)
        if new := [site for site in range(self._known, count) if "realloc" in stacks[site].allocator]:
            self._sites = np.append(self._sites, new)
            self._grew = np.pad(self._grew, (0, len(new)))
            self._state = np.pad(self._state, ((0, 0), (0, len(new))))
        self._known, sites = count, self._sites
        if not len(sites):
            return totals
        old_bytes, old_blocks, size, seen = self._state
        gained, calls = allocated_bytes[sites] - old_bytes, totals.allocated_blocks[sites] - old_blocks
        sampled, latest = calls > 0, gained / np.maximum(calls, 1)
        self._grew |= sampled & (size > 0)
        size[sampled], seen[sampled] = np.where(latest > size, latest, _RULED_OUT)[sampled], now
        size[totals.live_samples[sites] > _MOST_LIVE_SAMPLES] = _RULED_OUT
        old_bytes[:], old_blocks[:] = allocated_bytes[sites], totals.allocated_blocks[sites]

        extended = (size < _RULED_OUT) & (now - seen < _IDLE_SECONDS) & (totals.freed_blocks[sites] > 0)
        extended &= ~totals.exact[sites] & (self._grew | (totals.live_blocks[sites] > 0))
        totals.live_bytes[sites[extended]], totals.live_blocks[sites[extended]] = size[extended], 1
        return totals
