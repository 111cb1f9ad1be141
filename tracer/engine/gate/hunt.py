"""Hunts for the stack of blocks that scans see piling up, and that no sample has caught.

While there is a quarry, the policy gives half of the samples to the buckets of its sizes. Now and then comes
a round, in which those buckets are split by their callers (see native/gate/split.h) for long enough to meet
several of the blocks. That finds a leak behind a wrapper. A spot check runs too, which finds calls that
bypass the gate.

One leak escapes even that: a rare error path, whose stack is the churn's own. But after a round every stack
that makes blocks of that size has been sampled. If there is just one, it is the culprit.
"""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.engine import layout
from tracer.engine.budget import Budget
from tracer.engine.gate.buckets import Floats, Observation
from tracer.engine.recording.callers import Location, RawStack
from tracer.engine.recording.totals import Quarry
from tracer.growth import ratio

_log = logging.getLogger(__name__)

_BLOCKS_AWAITED, _BLOCKS_NEEDED = 8, 4  # in a round. With the latter, one in fifty rounds meets none.
_SHORTEST_ROUND, _LONGEST_ROUND = 4.0, 120.0  # seconds; a spot check takes three steers
_REST_SECONDS = 60.0  # between rounds, at least
_CALL_SECONDS = 15e-9  # a split adds twice this to a call, but the timers see half
_MOST_CALLS = 2_000_000  # of a round, which so costs the target at most 60 ms
_SHARE_OF_THE_CAP = 0.5  # of what is left of it, that a round may cost
_NEAR_FRAMES = 4  # of a stack, in whose modules a split looks for return addresses
# The most that an allocator adds to a size: to a small one, and to one that gets a mapping of its own.
_SMALL_PADDING, _MAPPED_PADDING, _MAPPED_BYTES = 24, 4096 + 24, 128 << 10
_CLASS_ALIGNMENT = 32  # no usable size of glibc's is a multiple of this


class Allocated(NamedTuple):
    """By site, ever."""

    blocks: Floats
    bytes: Floats

    def since(self, earlier: Allocated) -> Allocated:
        return Allocated._make(
            now - np.pad(then, (0, len(now) - len(then))) for now, then in zip(self, earlier)
        )


class _Round(NamedTuple):
    quarry: Quarry
    ends_at: float
    is_thorough: bool  # the calls that it splits last for enough of the quarry's blocks
    allocated: Allocated  # at its start
    buckets: NDArray[np.int64]  # likewise


def _asked_for(usable: int) -> range:
    padding = _MAPPED_PADDING if usable >= _MAPPED_BYTES else _SMALL_PADDING
    if usable and usable % _CLASS_ALIGNMENT == 0:  # jemalloc has four size classes for each doubling
        padding = max(padding, 1 << (usable - 1).bit_length() - 3)
    return range(max(usable - padding, 0), usable + 1)


class Hunt:
    def __init__(self, budget: Budget, stacks: Sequence[RawStack]) -> None:
        self.quarry: Quarry | None = None
        self.allocated = Allocated(np.zeros(0), np.zeros(0))  # the engine keeps this up to date
        # All the sites that make blocks of a usable size, where that is known.
        self.makers: dict[int, tuple[int, ...]] = {}
        self.parts = np.zeros(layout.BUCKETS, bool)  # buckets that saw calls only during a split
        self._cap, self._account, self._stacks = budget.cap, budget.spot_checks, stacks
        self._calls_left = 0  # of the round, when they were last billed
        self._round: _Round | None = None
        self._rested_at = -math.inf

    @property
    def size_classes(self) -> list[int]:
        """As the gate reckons them."""
        asked = map(_asked_for, self.quarry.sizes if self.quarry else ())
        return sorted({(size | 1).bit_length() - 1 for sizes in asked for size in (sizes[0], sizes[-1])})

    @property
    def seconds_to_meet(self) -> float:
        """In which the target is all but sure to make some of the quarry's blocks."""
        return _BLOCKS_NEEDED / self.quarry.blocks_per_second if self.quarry else math.inf

    @property
    def is_splitting(self) -> bool:
        return self._round is not None

    def hunted(self, seen: Observation) -> NDArray[np.bool_]:
        return np.isin(seen.plans["size_class"], self.size_classes)

    def begin_round(self, seen: Observation) -> bytes | None:
        """If it is time for one, the order for the gate. The hunted buckets must then be made due."""
        now = time.monotonic()
        if self._round or not self.quarry or now < self._rested_at or not self._account.in_credit:
            return None
        quarry, call_rate = self.quarry, float(seen.recent_rates[self.hunted(seen)].sum())
        seconds = min(_BLOCKS_AWAITED / quarry.blocks_per_second, _LONGEST_ROUND)
        # Where calls are few, splitting them all costs next to nothing.
        wanted = min(max(call_rate * seconds, _MOST_CALLS / 100), _MOST_CALLS)
        calls = self._calls_left = int(min(wanted, _SHARE_OF_THE_CAP * self._cap.left / _CALL_SECONDS))
        if calls <= 0:
            return None
        is_thorough = quarry.blocks_per_second * min(seconds, calls / max(call_rate, 1)) >= _BLOCKS_NEEDED
        ends_at = now + max(seconds, _SHORTEST_ROUND)
        self._round = _Round(quarry, ends_at, is_thorough, self.allocated, seen.buckets)
        _log.info("hunting for %s: splitting %d calls", quarry, calls)
        order: Any = np.zeros(1, layout.SPLIT_ORDER)
        order["calls_left"], order["size_classes"] = calls, sum(1 << each for each in self.size_classes)
        for index, code in enumerate(self._nearby_code(quarry)):
            order["code"][0, index] = code
        return bytes(order.tobytes())

    def _nearby_code(self, quarry: Quarry) -> list[tuple[int, int]]:
        """The start and size of the modules that call most often for blocks of about those sizes."""
        mean = ratio(self.allocated.bytes, self.allocated.blocks)
        sites = np.flatnonzero((mean >= min(quarry.sizes) / 2) & (mean <= 2 * max(quarry.sizes)))
        calls: Counter[tuple[int, int]] = Counter()
        for site in sites.tolist():
            for frame in self._stacks[site].frames[:_NEAR_FRAMES]:
                if isinstance(frame, Location) and frame.module:
                    code = frame.module.code
                    calls[code.start, code.end - code.start] += int(self.allocated.blocks[site])
        return [code for code, _ in calls.most_common(layout.SPLIT_RANGES)]

    def end_round(self, seen: Observation, calls_left: int, is_cut_short: bool = False) -> bool:
        """Whether one has just ended, so that the gate's order must be withdrawn."""
        if not (ending := self._round):
            return False
        self.parts[np.setdiff1d(seen.buckets[self.hunted(seen)], ending.buckets)] = True
        before, self._calls_left = self._calls_left, min(max(calls_left, 0), self._calls_left)
        self._account.spend((before - self._calls_left) * _CALL_SECONDS)
        is_over = time.monotonic() >= ending.ends_at
        if not is_over and not is_cut_short:
            return False
        self._round, self._rested_at = None, time.monotonic() + _REST_SECONDS
        if ending.is_thorough and (is_over or not self._calls_left):
            made = self.allocated.since(ending.allocated)
            self.makers = {**self.makers, **{size: _makers(made, size) for size in ending.quarry.sizes}}
        return True


def _makers(made: Allocated, usable: int) -> tuple[int, ...]:
    """None, unless some ask for just that size. Others of about that mean size may sometimes do so too."""
    mean, asked = ratio(made.bytes, made.blocks), _asked_for(usable)
    near = np.flatnonzero((made.blocks >= _BLOCKS_NEEDED) & (mean >= usable / 2) & (mean <= 2 * usable))
    fits = (mean[near] >= asked[0]) & (mean[near] <= asked[-1])
    return tuple(near.tolist()) if fits.any() else ()
