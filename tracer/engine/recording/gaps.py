"""Corrects the samples of a bucket by the gate's count of its calls.

A sample stands for a whole run of calls. A run that is cut short leaves either no sample or too heavy a one,
and in a burst that can be a seventh of a leak. But the gate counts every call. A bucket's gap is its calls,
less those that its samples stand for. Where most blocks survive, the gap is blocks that the estimate lacks
or, if it is negative, has too many of. A gap that opens while most blocks die says little, and is forgotten.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tracer.engine.layout import BUCKETS

_Floats = NDArray[np.float64]
_Whole = NDArray[np.int64]


class Gaps:
    def __init__(self) -> None:
        # The gate's calls, and those that samples stand for.
        self._counters = np.zeros((BUCKETS, 2), np.uint32)  # as last read; they wrap around
        self._since_churn = np.zeros((BUCKETS, 2))
        self._blocks, self._held, self._largest_bytes = np.zeros((3, BUCKETS))

    def count(
        self,
        buckets: _Whole,
        calls: NDArray[np.uint32],
        sampled: NDArray[np.uint32],
        churns: NDArray[np.bool_],
    ) -> None:
        counters = np.stack([calls, sampled], axis=1)
        new = (counters - self._counters.take(buckets, axis=0)).astype(np.int32)
        self._counters[buckets] = counters
        self._since_churn[buckets] = (self._since_churn.take(buckets, axis=0) + new) * ~churns[:, None]

    def weigh(self, buckets: _Whole, held_blocks: _Floats, size_classes: NDArray[np.uint8]) -> None:
        """The calls of a gap have left blocks as often as the sampled ones have.

        That is believed of no more calls than were sampled: a larger gap may be churn that has just begun.
        """
        calls, sampled = self._since_churn.take(buckets, axis=0).T
        gaps = np.minimum(calls - sampled, sampled)
        self._blocks[buckets] = gaps * np.minimum(held_blocks / np.maximum(sampled, 1), 1)
        self._held[buckets], self._largest_bytes[buckets] = held_blocks, np.exp2(size_classes + 1.0)

    def bytes_of_stacks(self, buckets: _Whole, live_blocks: _Whole, live_bytes: _Whole) -> _Floats:
        """Shares out each gap among the stacks whose latest sample was in that bucket, by their blocks.

        A stack may have blocks in other buckets too, and larger ones. Neither must add to the gap.
        """
        blocks = np.maximum(np.bincount(buckets, live_blocks, BUCKETS)[buckets], self._held[buckets])
        sizes = np.minimum(live_bytes / np.maximum(live_blocks, 1), self._largest_bytes[buckets])
        shares: _Floats = self._blocks[buckets] * live_blocks / np.maximum(blocks, 1) * sizes
        return shares
