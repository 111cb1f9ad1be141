"""Follows the gate's buckets: how busy each is, and how many of its blocks survive."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.layout import BUCKETS
from tracer.engine.recording.gaps import Gaps
from tracer.engine.recording.recorder import Recorder

Floats = NDArray[np.float64]

# Rates are kept over two spans: a few steers, to follow a change, and long enough to remember a burst.
_RECENT_SECONDS = 3.0
_LASTING_SECONDS = 30.0
MOSTLY_SURVIVING = 0.5  # the share of a bucket's blocks above which it is suspect
_LEARNING_GROWTH = 1.02  # of the number of buckets, from one steer to the next
_TAG_TO_FILTER = 32 - layout.FILTER_BITS + int(math.log2(layout.SET_LINES))  # see address_set.h


class Observation(NamedTuple):
    """A row for each bucket that has ever got a block."""

    buckets: NDArray[np.int64]
    plans: NDArray[Any]
    until_pick: NDArray[np.int32]  # calls
    until_due: NDArray[np.int32]
    recent_rates: Floats  # calls a second
    lasting_rates: Floats
    held_blocks: Floats  # as the recorder estimates them
    # Sums that fade with time.
    calls: Floats
    followed: Floats  # samples and scouts
    survivors: Floats  # among those


class Buckets:
    def __init__(self) -> None:
        self.thinned = np.zeros(BUCKETS, bool)  # has ever let a call go unrecorded
        self.gaps = Gaps()
        self.is_learning = False  # buckets are still appearing
        self._seen = 0
        self._counts = np.zeros((BUCKETS, 3), np.uint32)  # calls, blocks followed, and survivors
        # Sums that fade with time.
        self._recent_seconds = self._lasting_seconds = 0.0
        self._recent_calls = np.zeros(BUCKETS)
        self._lasting = np.zeros((BUCKETS, 3))

    def new_calls(self, counters: NDArray[Any]) -> int:
        """How many have passed the gate since the last observation."""
        return int((counters["calls"] - self._counts[:, 0]).astype(np.int32).sum())  # some are taken back

    def observe(self, elapsed: float, tables: Any, recorder: Recorder) -> Observation:
        """`tables` is a copy of the gate's, at least up to the filter.

        A survivor is a sample that is still live, a scout that grew old, or the present scout if its bit in
        the filter is still set.
        """
        # Until its first call has returned, a bucket has no plan and no size, and must not be thinned.
        buckets = np.flatnonzero(tables["plans"]["run_end"] != 0)
        self._seen, self.is_learning = len(buckets), len(buckets) > self._seen * _LEARNING_GROWTH
        plans, counters = tables["plans"].take(buckets), tables["counters"].take(buckets)
        calls, tags = counters["calls"], plans["scout_tag"]
        bits = (tags >> _TAG_TO_FILTER) * layout.SET_LINES + plans["scout_low"] % layout.SET_LINES
        scout_lives = tables["filter"][bits // 32] >> bits % 32 & (tags != 0)
        live_samples, live_blocks = recorder.survivors(buckets)
        survivors = live_samples + plans["scouts_survived"] + scout_lives
        counts = np.stack([calls, plans["recorded"] + plans["scouts"], survivors], axis=1).astype(np.uint32)
        new = (counts - self._counts.take(buckets, axis=0)).astype(np.int32)
        self._counts[buckets] = counts

        fade, slow_fade = math.exp(-elapsed / _RECENT_SECONDS), math.exp(-elapsed / _LASTING_SECONDS)
        self._recent_seconds = self._recent_seconds * fade + elapsed
        self._lasting_seconds = self._lasting_seconds * slow_fade + elapsed
        recent = self._recent_calls[buckets] = self._recent_calls[buckets] * fade + new[:, 0]
        lasting = self._lasting[buckets] = self._lasting.take(buckets, axis=0) * slow_fade + new
        # A call that is under way has been counted but not yet recorded.
        self.thinned[buckets] = (calls - plans["recorded"]).astype(np.int32) > (new[:, 0] > 0)
        held_blocks = np.maximum(live_blocks, 0.0)
        # By the latest blocks too, since a leak may begin where there was churn.
        churns = (lasting[:, 2] < MOSTLY_SURVIVING * lasting[:, 1]) & (
            new[:, 2] < MOSTLY_SURVIVING * new[:, 1]
        )
        self.gaps.count(buckets, calls, recorder.sampled_calls(buckets), churns)
        self.gaps.weigh(buckets, held_blocks * self.thinned[buckets], plans["size_class"])
        return Observation(
            buckets,
            plans,
            (plans["pick"] - calls).astype(np.int32),
            (counters["due"] - calls).astype(np.int32),
            np.maximum(recent / self._recent_seconds, new[:, 0] / elapsed / 2),
            lasting[:, 0] / self._lasting_seconds,
            held_blocks,
            *lasting.T,
        )
